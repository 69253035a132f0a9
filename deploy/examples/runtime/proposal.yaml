# A proposal as learning writes it, without its owner reference and its status.
apiVersion: security.rancher.io/v1alpha1
kind: WorkloadPolicyProposal
metadata:
  name: statefulsets-pgsql
spec:
  rulesByContainer:
    db-migration:
      executables:
        allowed: [/bin/bash, /usr/bin/psql]
    postgres:
      executables:
        allowed: [/usr/bin/psql]
