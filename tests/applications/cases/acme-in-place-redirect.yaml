# Right: the challenge path on HTTP reaches solver, since the host has no certificate yet.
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
  ports: [{name: http, port: 80, nodePort: 31301}]
---
apiVersion: v1
kind: Service
metadata: {name: solver, namespace: shop}
spec:
  type: NodePort
  ports: [{name: http, port: 80, nodePort: 31303}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: front
  namespace: shop
  annotations:
    service-exporter/ssl-redirect: "true"
    acme.cert-manager.io/http01-edit-in-place: "true"
spec:
  tls: [{hosts: ["new.example.net"]}]
  rules:
  - host: "new.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
