# Values for the test cluster. `cargo xtask cluster up` also sets the images.
agent:
  # Omits SYS_RESOURCE, which a node that runs in a container may lack.
  extraCapabilities: []
controller:
  # The guest node is emulated, and too slow to renew a Lease in time.
  nodeSelector:
    kubernetes.io/hostname: host
audit:
  # The test cluster's Git repository is served by `git daemon`.
  extraSchemes: [git]
gate:
  # The cluster tests create this Secret.
  credentialSecrets: [lab-credentials]
