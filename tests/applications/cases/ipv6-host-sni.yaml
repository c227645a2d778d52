# Right: a request with 'Host: [2001:db8::1]:80' reaches the TLS backend with no SNI.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  addresses: [{type: InternalIP, address: 127.13.1.1}]
  conditions: [{type: Ready, status: "True"}]
---
apiVersion: v1
kind: Service
metadata: {name: web, namespace: shop}
spec:
  type: NodePort
  ports: [{name: http, port: 80, nodePort: 31305, appProtocol: https}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: any
  namespace: shop
spec:
  rules:
  - http:
      paths:
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
