# Right: http://one.apps.example.net/ still reaches web while the solver exists.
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
  name: apps
  namespace: shop
spec:
  rules:
  - host: "*.apps.example.net"
    http:
      paths:
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cm-acme-http-solver-a
  namespace: shop
spec:
  rules:
  - host: "one.apps.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
