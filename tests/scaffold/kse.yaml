apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-service-exporter
  namespace: edge
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: exporter-settings
  namespace: edge
data:
  KSE_CONSUL_KV_PREFIX: edge/kse
  region: east
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kube-service-exporter
  namespace: edge
spec:
  replicas: 2
  selector:
    matchLabels:
      app: kube-service-exporter
  template:
    metadata:
      labels:
        app: kube-service-exporter
    spec:
      containers:
        - name: proxy
          image: proxy:1
          env:
            - name: CONSUL_HTTP_SSL
              value: "true"
        - name: exporter
          image: kube-service-exporter:v0.2.4
          envFrom:
            - configMapRef:
                name: exporter-settings
          env:
            - name: KSE_CLUSTER_ID
              value: prod-$(region)
            - name: KSE_NAMESPACE_LIST
              value: shop  blog
            - name: KSE_NODE_SELECTOR
              value: '["role=edge", "role in (worker, spare)"]'
            - name: KSE_MIN_SELECTOR_NODES
              value: "2"
            - name: KSE_SERVICES_ENABLED
              value: "True"
            - name: KSE_SERVICES_KEY_TEMPLATE
              value: "{{ .LoadBalancerClass }}/{{ id }}"
            - name: KSE_CONSUL_DATACENTER
              value: dc1
            - name: KSE_CONSUL_HOST
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            - name: KSE_POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: KSE_DOGSTATSD_ENABLED
              value: "false"
            - name: CONSUL_HTTP_TOKEN
              value: not-to-be-copied
