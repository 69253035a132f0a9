# A pod that violates every check in checks.yaml.
apiVersion: v1
kind: Pod
metadata: {name: bad}
spec:
  hostNetwork: true
  hostPID: true
  containers:
    - {name: large, image: large, resources: {limits: {memory: 8Gi}}}
    - name: open
      image: open
      ports: [{hostPort: 1}]
      securityContext: {privileged: true, capabilities: {add: [SYS_ADMIN]}}
  volumes: [{hostPath: {path: /}}]
