# Right: render this, delete the four solver Ingresses as cert-manager does, render again: they go without an approval.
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
spec:
  rules:
  - host: "h1.example.net"
    http:
      paths:
      - {path: "/", pathType: Prefix, backend: {service: {name: web, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cm-acme-http-solver-1
  namespace: shop
  labels: {acme.cert-manager.io/http01-solver: "true"}
spec:
  rules:
  - host: "h1.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cm-acme-http-solver-2
  namespace: shop
  labels: {acme.cert-manager.io/http01-solver: "true"}
spec:
  rules:
  - host: "h2.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cm-acme-http-solver-3
  namespace: shop
  labels: {acme.cert-manager.io/http01-solver: "true"}
spec:
  rules:
  - host: "h3.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: cm-acme-http-solver-4
  namespace: shop
  labels: {acme.cert-manager.io/http01-solver: "true"}
spec:
  rules:
  - host: "h4.example.net"
    http:
      paths:
      - {path: "/.well-known/acme-challenge/token1", pathType: Exact, backend: {service: {name: solver, port: {number: 80}}}}
