# Right: with pools.edge=[127.13.8.0/28], a gets 127.13.8.9.
apiVersion: v1
kind: Node
metadata: {name: n1}
status:
  addresses: [{type: InternalIP, address: 127.13.1.1}]
  conditions: [{type: Ready, status: "True"}]
---
apiVersion: v1
kind: Service
metadata:
  name: a
  namespace: shop
  annotations: {metallb.universe.tf/loadBalancerIPs: 127.13.8.9}
spec:
  type: LoadBalancer
  ports: [{name: http, port: 80, nodePort: 31301}]
