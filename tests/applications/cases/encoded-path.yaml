# Right: /%7Eann and /caf%c3%a9 reach api: RFC 3986 makes them the same paths as the rules'.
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
  name: web
  namespace: shop
spec:
  rules:
  - host: "web.example.net"
    http:
      paths:
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
      - {path: "/~ann", pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}
      - {path: "/caf%C3%A9", pathType: Prefix, backend: {service: {name: api, port: {number: 80}}}}
