# Requires an approved ticket to switch a WorkloadPolicy out of protect mode, in each namespace
# labelled security.rancher.io/tickets=true. Put the ticket's ID in the annotation
# security.rancher.io/ticket.
#
# The Service tickets/tickets returns {"status": "approved"} if the ticket covers that policy. The
# call sets no caBundle, so the Service's certificate must be signed by the cluster's CA, a public CA
# or a CA in gate.caBundle.
apiVersion: security.rancher.io/v1alpha1
kind: ClusterPolicy
metadata:
  name: approved-ticket
spec:
  validationFailureAction: Enforce
  rules:
    - name: leaving-protect
      match:
        any:
          - resources:
              kinds: [WorkloadPolicy, WorkloadPolicyTuning]
              operations: [CREATE, UPDATE]
              namespaceSelector:
                matchLabels: {security.rancher.io/tickets: "true"}
      preconditions:
        any:
          - key: "{{ request.oldObject.spec.mode == 'protect' && request.object.spec.mode != 'protect' }}"
            operator: Equals
            value: true
          # A tuning's monitorUntil suspends protect mode too.
          - key: "{{ request.object.spec.monitorUntil != `null` && request.object.spec.monitorUntil != request.oldObject.spec.monitorUntil }}"
            operator: Equals
            value: true
      context:
        - name: ticket
          variable:
            jmesPath: request.object.metadata.annotations."security.rancher.io/ticket"
            default: ""
        - name: status
          apiCall:
            service:
              url: https://tickets.tickets/tickets/{{ ticket }}
              query:
                - {key: namespace, value: "{{ request.namespace }}"}
                - {key: policy, value: "{{ request.name }}"}
              retries: 1
            jmesPath: status
      validate:
        message: leaving protect mode requires an approved ticket in the annotation security.rancher.io/ticket
        deny:
          conditions:
            any:
              - {key: "{{ ticket }}", operator: Equals, value: ""}
              - {key: "{{ status }}", operator: NotEquals, value: approved}
