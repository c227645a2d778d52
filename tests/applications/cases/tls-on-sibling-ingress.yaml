# Right: https://shop.example.net/api/x reaches api, as over HTTP.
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
metadata: {name: api, namespace: shop}
spec:
  type: NodePort
  ports: [{name: http, port: 80, nodePort: 31302}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: front
  namespace: shop
spec:
  tls: [{hosts: ["shop.example.net"]}]
  rules:
  - host: "shop.example.net"
    http:
      paths:
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: api
  namespace: shop
spec:
  rules:
  - host: "shop.example.net"
    http:
      paths:
      - {path: "/api", pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}
