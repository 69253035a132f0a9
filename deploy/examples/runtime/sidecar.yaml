# Entries for an injected sidecar, in every bound pod of the selected namespaces.
apiVersion: security.rancher.io/v1alpha1
kind: ContainerPolicy
metadata:
  name: mesh-proxy
spec:
  match:
    names: [mesh-proxy]
    images: ["registry.example.com/mesh/proxy:*"]
  namespaceSelector:
    matchLabels:
      mesh: enabled
  rules:
    executables:
      allowed: [/usr/local/bin/proxy]
