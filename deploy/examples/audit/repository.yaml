# A repository that ClusterWatchRules may commit to. Set repoUrl to your repository, and create the
# Secret from a deploy key with push access:
#
#   kubectl create secret generic audit-git --namespace palisade-system \
#     --from-file=ssh-privatekey=deploy-key --from-file=known_hosts
apiVersion: configbutler.ai/v1alpha1
kind: GitRepoConfig
metadata:
  name: audit
  namespace: palisade-system
spec:
  repoUrl: git@git.example.com:platform/audit.git
  branch: main
  secretRef:
    name: audit-git
  accessPolicy:
    allowClusterRules: true
