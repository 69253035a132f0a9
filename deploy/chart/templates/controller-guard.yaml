{{- if .Values.runtime.enabled -}}
# RBAC cannot limit a permission to one field. This policy limits the controller's permission to
# patch WorkloadPolicies to the annotation that client-side `kubectl apply` reads.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
{{ include "palisade.clusterMetadata" (list "palisade-runtime-writes" "runtime") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [security.rancher.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [workloadpolicies]
  matchConditions:
    - name: the-controller
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:palisade-runtime'
  variables:
    - name: old
      expression: oldObject.metadata.?annotations.orValue({})
    - name: new
      expression: object.metadata.?annotations.orValue({})
  validations:
    - expression: >-
        object.spec == oldObject.spec
        {{- range list "labels" "finalizers" "ownerReferences" }}
        && object.metadata.?{{ . }} == oldObject.metadata.?{{ . }}
        {{- end }}
        && [variables.old, variables.new].all(annotations, annotations.all(key,
        key == 'kubectl.kubernetes.io/last-applied-configuration' || variables.old[?key] == variables.new[?key]))
      reason: Forbidden
      message: the controller may change only the annotation kubectl.kubernetes.io/last-applied-configuration
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
{{ include "palisade.clusterMetadata" (list "palisade-runtime-writes" "runtime") }}
spec:
  policyName: palisade-runtime-writes
  validationActions: [Deny]
{{- end }}
