# Rules for one image, which any WorkloadPolicy can refer to.
apiVersion: security.rancher.io/v1alpha1
kind: ImagePolicy
metadata:
  name: otel-collector
spec:
  image:
    registry: registry.example.com
    repository: otel-collector
    tag: v1.0.0
    digest: sha256:1234567890
  rules:
    executables:
      allowed: [/usr/bin/otel-collector]
---
# Exceptions to the policy below. Palisade creates an empty tuning if none exists.
apiVersion: security.rancher.io/v1alpha1
kind: WorkloadPolicyTuning
metadata:
  name: postgres-policy
spec:
  tolerate:
    postgres: [/usr/bin/wget]
---
# Applies to the workloads and pods that are labelled security.rancher.io/policy=postgres-policy in
# this namespace.
apiVersion: security.rancher.io/v1alpha1
kind: WorkloadPolicy
metadata:
  name: postgres-policy
spec:
  mode: monitor
  rulesByContainer:
    db-migration:
      rules:
        executables:
          allowed: [/bin/bash, /usr/bin/psql]
    postgres:
      rules:
        executables:
          allowed: [/usr/bin/psql]
          allowedPrefixes: [/usr/lib/postgresql/]
    otel-collector:
      rules:
        executables:
          imagePolicyRef: otel-collector
