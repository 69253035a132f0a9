# One object of every built-in kind, each with no side effect. UNIQUE is the test's namespace.
apiVersion: v1
kind: List
items:
  - apiVersion: UNIQUE.test/v1
    kind: Widget
    metadata: {name: a}
    beside: {"on": "no", "": [[], {}, null], "1": "~", "<<": "="}
    spec: {large: 9007199254740993, small: 0.1, negative: -1, text: "1e3", lines: " a\n\nb \n\n"}
  - apiVersion: v1
    kind: ConfigMap
    metadata: {name: a, labels: {"yes": "0123"}, annotations: {note: "a: b # c\r\n\t\u2028é"}}
    data: {"y": "off", time: "12:30:45", date: "2001-01-01", hex: "0x1F", empty: "", dash: "- a\n---\n"}
    binaryData: {bytes: AP8=}
    immutable: true
  - {apiVersion: v1, kind: Endpoints, metadata: {name: a}, subsets: [{addresses: [{ip: 10.244.9.9}], ports: [{port: 80}]}]}
  - {apiVersion: v1, kind: Event, metadata: {name: a}, involvedObject: {kind: Pod, name: a, namespace: UNIQUE}, reason: Made, count: 2}
  - {apiVersion: v1, kind: LimitRange, metadata: {name: a}, spec: {limits: [{type: PersistentVolumeClaim, max: {storage: 2Gi}}]}}
  - {apiVersion: v1, kind: Namespace, metadata: {name: UNIQUE-a}}
  - {apiVersion: v1, kind: Node, metadata: {name: UNIQUE}, spec: {unschedulable: true, providerID: "test://a"}}
  - apiVersion: v1
    kind: PersistentVolume
    metadata: {name: UNIQUE}
    spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, storageClassName: unused, hostPath: {path: /absent}}
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: a}
    spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
  - apiVersion: v1
    kind: Pod
    metadata: {name: a}
    spec: &pod
      nodeSelector: {nowhere: "true"}
      restartPolicy: Always
      volumes: [{name: a, emptyDir: {}}]
      containers: [{name: a, image: a, args: ["", "true"], resources: {limits: {cpu: "1", memory: 1e9}}}]
  - {apiVersion: v1, kind: PodTemplate, metadata: {name: a}, template: &template {metadata: {labels: &labels {app: a}}, spec: *pod}}
  - {apiVersion: v1, kind: ReplicationController, metadata: {name: a}, spec: {replicas: 0, template: *template}}
  - {apiVersion: v1, kind: ResourceQuota, metadata: {name: a}, spec: {hard: {count/gadgets.a.test: "1"}}}
  - {apiVersion: v1, kind: Service, metadata: {name: allocated}, spec: {ports: [{port: 80, targetPort: web}]}}
  - {apiVersion: v1, kind: Service, metadata: {name: headless}, spec: {clusterIP: None}}
  - {apiVersion: v1, kind: ServiceAccount, metadata: {name: a}, automountServiceAccountToken: false}
  - apiVersion: admissionregistration.k8s.io/v1
    kind: MutatingWebhookConfiguration
    metadata: {name: UNIQUE}
    webhooks: &webhooks
      - {name: a.b.test, admissionReviewVersions: [v1], sideEffects: None, clientConfig: {service: {namespace: UNIQUE, name: a, path: /a}}}
  - {apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, metadata: {name: UNIQUE}, webhooks: *webhooks}
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicy
    metadata: {name: UNIQUE}
    spec:
      matchConstraints: {resourceRules: [{apiGroups: [a.test], apiVersions: ["*"], resources: ["*"], operations: [CREATE]}]}
      validations: [{expression: "true"}]
  - apiVersion: admissionregistration.k8s.io/v1
    kind: ValidatingAdmissionPolicyBinding
    metadata: {name: UNIQUE}
    spec: {policyName: UNIQUE, validationActions: [Audit]}
  - apiVersion: apiextensions.k8s.io/v1
    kind: CustomResourceDefinition
    metadata: {name: gadgets.UNIQUE.test}
    spec:
      group: UNIQUE.test
      scope: Cluster
      names: {plural: gadgets, kind: Gadget}
      versions: [{name: v1, served: true, storage: true, subresources: {status: {}}, schema: {openAPIV3Schema: {type: object}}}]
  - apiVersion: apiregistration.k8s.io/v1
    kind: APIService
    metadata: {name: v1.local.UNIQUE.test}
    spec: {group: local.UNIQUE.test, version: v1, groupPriorityMinimum: 1, versionPriority: 1}
  - {apiVersion: apps/v1, kind: ControllerRevision, metadata: {name: a}, revision: 3, data: {status: kept}}
  - {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: a}, spec: {selector: &selector {matchLabels: *labels}, template: *template}}
  - {apiVersion: apps/v1, kind: Deployment, metadata: {name: a}, spec: &idle {replicas: 0, selector: *selector, template: *template}}
  - {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: a}, spec: *idle}
  - {apiVersion: apps/v1, kind: ReplicaSet, metadata: {name: a}, spec: *idle}
  - apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    metadata: {name: a}
    spec: {maxReplicas: 2, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: absent}}
  - apiVersion: batch/v1
    kind: Job
    metadata: {name: a}
    spec: &job {suspend: true, template: {spec: {restartPolicy: Never, containers: [{name: a, image: a}]}}}
  - {apiVersion: batch/v1, kind: CronJob, metadata: {name: a}, spec: {schedule: "* * * * *", suspend: true, jobTemplate: {spec: *job}}}
  - apiVersion: certificates.k8s.io/v1
    kind: CertificateSigningRequest
    metadata: {name: UNIQUE}
    spec:
      signerName: a.test/a
      usages: [client auth]
      request: LS0tLS1CRUdJTiBDRVJUSUZJQ0FURSBSRVFVRVNULS0tLS0KTUlHTE1EOENBUUF3RERFS01BZ0dBMVVFQXd3QllUQXFNQVVHQXl0bGNBTWhBTTY2b1QzMVZ4dmhGT2Nnajc5QQo1TVI5MzlWSC8xY09rZ1l2WWI2S2owNnBvQUF3QlFZREsyVndBMEVBcXZ4RFI5aThrcjVtaUp0RnR6OTFSZFJQCjJ2TlBEajdEL0lDcmltQURLck5LcmRwRktnem05U1dhelNQdEt6Vkp5QXN4ZG1BTmQvbjRPK3VBMkdheUFnPT0KLS0tLS1FTkQgQ0VSVElGSUNBVEUgUkVRVUVTVC0tLS0tCg==
  - {apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: a}, spec: {holderIdentity: a, renewTime: "2001-01-01T00:00:00.000001Z"}}
  - {apiVersion: discovery.k8s.io/v1, kind: EndpointSlice, metadata: {name: a}, addressType: IPv4, endpoints: [{addresses: [10.244.9.9]}]}
  - apiVersion: events.k8s.io/v1
    kind: Event
    metadata: {name: b}
    regarding: {kind: Pod, name: a, namespace: UNIQUE}
    eventTime: "2001-01-01T00:00:00.000001Z"
    type: Normal
    action: Make
    reason: Made
    reportingController: a.test/a
    reportingInstance: a
  - {apiVersion: flowcontrol.apiserver.k8s.io/v1, kind: FlowSchema, metadata: {name: UNIQUE}, spec: {priorityLevelConfiguration: {name: UNIQUE}}}
  - apiVersion: flowcontrol.apiserver.k8s.io/v1
    kind: PriorityLevelConfiguration
    metadata: {name: UNIQUE}
    spec: {type: Limited, limited: {nominalConcurrencyShares: 0, limitResponse: {type: Reject}}}
  - {apiVersion: networking.k8s.io/v1, kind: Ingress, metadata: {name: a}, spec: {defaultBackend: {service: {name: a, port: {number: 80}}}}}
  - {apiVersion: networking.k8s.io/v1, kind: IngressClass, metadata: {name: UNIQUE}, spec: {controller: a.test/a}}
  - {apiVersion: networking.k8s.io/v1, kind: IPAddress, metadata: {name: "2001:db8::1"}, spec: {parentRef: {group: a.test, resource: gadgets, name: a}}}
  - {apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {name: a}, spec: {podSelector: {}, egress: [{}]}}
  - {apiVersion: networking.k8s.io/v1, kind: ServiceCIDR, metadata: {name: UNIQUE}, spec: {cidrs: ["2001:db8:1::/112"]}}
  - {apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: UNIQUE}, handler: a}
  - {apiVersion: policy/v1, kind: PodDisruptionBudget, metadata: {name: a}, spec: {minAvailable: 50%, selector: {}}}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRole, metadata: {name: UNIQUE}, rules: &rules [{apiGroups: [""], resources: [pods], verbs: ["*"]}]}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: Role, metadata: {name: a}, rules: *rules}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: ClusterRoleBinding, metadata: {name: UNIQUE}, roleRef: &role {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: UNIQUE}}
  - {apiVersion: rbac.authorization.k8s.io/v1, kind: RoleBinding, metadata: {name: a}, roleRef: *role, subjects: [{kind: User, name: "null"}]}
  - {apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: UNIQUE}, spec: {}}
  - {apiVersion: resource.k8s.io/v1, kind: ResourceClaim, metadata: {name: a}, spec: &claim {devices: {requests: [{name: a, exactly: {deviceClassName: UNIQUE}}]}}}
  - {apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: a}, spec: {spec: *claim}}
  - {apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: UNIQUE}, spec: {driver: a.test, allNodes: true, pool: {name: a, generation: 7, resourceSliceCount: 1}}}
  - {apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, metadata: {name: UNIQUE}, value: -5, description: low}
  - {apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: UNIQUE}, spec: {attachRequired: false}}
  - {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: UNIQUE}, spec: {drivers: [{name: a.test, nodeID: a}]}}
  - {apiVersion: storage.k8s.io/v1, kind: CSIStorageCapacity, metadata: {name: a}, storageClassName: UNIQUE, capacity: 1Ti}
  - {apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: UNIQUE}, provisioner: a.test/disk, parameters: {encrypted: "true"}}
  - {apiVersion: storage.k8s.io/v1, kind: VolumeAttachment, metadata: {name: UNIQUE}, spec: {attacher: a.test, nodeName: UNIQUE, source: {persistentVolumeName: absent}}}
  - {apiVersion: storage.k8s.io/v1, kind: VolumeAttributesClass, metadata: {name: UNIQUE}, driverName: a.test, parameters: {iops: "500"}}
