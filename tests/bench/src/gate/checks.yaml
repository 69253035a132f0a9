# Sixteen common checks, each written as its deny condition. pod.yaml passes all of them.
team-label: {key: "{{ request.object.metadata.labels.team || '' }}", operator: Equals, value: ""}
name-label: {key: "{{ request.object.metadata.labels.\"app.kubernetes.io/name\" || '' }}", operator: Equals, value: ""}
registry: {key: "{{ images.containers.*.registry }}", operator: AnyNotIn, value: [registry.example.com]}
latest-tag: {key: "{{ images.containers.*.tag }}", operator: AnyIn, value: [latest]}
repository: {key: "{{ request.object.spec.containers[].image }}", operator: AnyNotIn, value: ["*/payments/*", "*/platform/*"]}
host-network: {key: "{{ request.object.spec.hostNetwork || `false` }}", operator: Equals, value: true}
host-pid: {key: "{{ request.object.spec.hostPID || `false` }}", operator: Equals, value: true}
host-path: {key: "{{ length(request.object.spec.volumes[?hostPath]) }}", operator: GreaterThan, value: 0}
host-port: {key: "{{ length(request.object.spec.containers[].ports[].hostPort) }}", operator: GreaterThan, value: 0}
privileged: {key: "{{ request.object.spec.containers[].securityContext.privileged }}", operator: AnyIn, value: [true]}
escalation: {key: "{{ length(request.object.spec.containers[?securityContext.allowPrivilegeEscalation != `false`]) }}", operator: GreaterThan, value: 0}
capabilities: {key: "{{ request.object.spec.containers[].securityContext.capabilities.add[] }}", operator: AnyNotIn, value: [NET_BIND_SERVICE]}
non-root: {key: "{{ request.object.spec.securityContext.runAsNonRoot || `false` }}", operator: NotEquals, value: true}
seccomp: {key: "{{ request.object.spec.securityContext.seccompProfile.type || '' }}", operator: AnyNotIn, value: [RuntimeDefault, Localhost]}
memory-limit: {key: "{{ length(request.object.spec.containers[?!(resources.limits.memory)]) }}", operator: GreaterThan, value: 0}
memory-ceiling: {key: "{{ request.object.spec.containers[0].resources.limits.memory || '0' }}", operator: GreaterThan, value: 4Gi}
