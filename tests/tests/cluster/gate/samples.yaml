# Two calls as Kyverno's proposal for service calls writes them.
get:
  - name: allowed
    apiCall:
      service:
        url: https://service.namespace:443/check?sa={{serviceAccountName}}
post:
  - name: failedCount
    apiCall:
      service:
        url: https://service.namespace:443/validateImages
        caBundle: "{{ cert }}"
        requestType: POST
        data:
          - key: images
            value: "{{ images.[containers, initContainers, ephemeralContainers][].*.reference[] }}"
      jmesPath: "items[?status == 'failed'] | length(@)"
