# Exported to Consul, and served at one host name by every cluster that runs it.
apiVersion: v1
kind: Service
metadata:
  name: web
  namespace: shop
  annotations:
    kube-service-exporter.github.com/exported: "true"
    kube-service-exporter.github.com/load-balancer-class: edge
    kube-service-exporter.github.com/load-balancer-dns-name: shop.example.net
    kube-service-exporter.github.com/load-balancer-service-per-cluster: "false"
spec:
  type: NodePort
  selector: {app: web}
  ports:
    - {name: http, port: 80, targetPort: 8080, nodePort: 30080}
