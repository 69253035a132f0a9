# GKE admits pods of these priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
{{ include "palisade.metadata" (list "palisade-critical-pods" "quota" $) }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-cluster-critical, system-node-critical]
