# Checks a pod's images with a scanner, in each namespace labelled security.rancher.io/scan=true.
#
# The scanner is the Service scanner/scanner, and the ConfigMap scanner/scanner-ca contains its CA
# certificate. The scanner receives {"images": [...]}, and returns
# {"items": [{"image": ..., "status": ...}]}.
apiVersion: security.rancher.io/v1alpha1
kind: ClusterPolicy
metadata:
  name: scan-images
spec:
  validationFailureAction: Enforce
  rules:
    - name: ask-the-scanner
      match:
        any:
          - resources:
              kinds: [Pod]
              namespaceSelector:
                matchLabels: {security.rancher.io/scan: "true"}
      context:
        - name: scannerCA
          apiCall:
            urlPath: /api/v1/namespaces/scanner/configmaps/scanner-ca
            jmesPath: data."ca.crt"
            cacheTTL: 1m
        - name: references
          variable:
            jmesPath: images.[containers, initContainers, ephemeralContainers][].*.reference[]
        - name: passed
          apiCall:
            method: POST
            data:
              - {key: images, value: "{{ references }}"}
            service:
              url: https://scanner.scanner/validateImages
              caBundle: "{{ scannerCA }}"
            jmesPath: items[?status == 'passed'].image
            # The pods of one workload make identical calls.
            cacheTTL: 30s
      validate:
        message: "the scanner has not passed every one of {{ join(', ', references) }}"
        deny:
          conditions:
            # An image that is absent from the scanner's response counts as not passed.
            - {key: "{{ references }}", operator: AnyNotIn, value: "{{ passed }}"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: scan-images
  labels:
    security.rancher.io/aggregate-to-gate: "true"
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [scanner-ca]
    verbs: [get]
