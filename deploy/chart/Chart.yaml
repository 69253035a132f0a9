apiVersion: v2
name: palisade
description: Learns which programs each container runs, and blocks all others in the kernel
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [security, ebpf, runtime]
