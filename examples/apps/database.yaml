# Gets an address from its cluster's pool.
apiVersion: v1
kind: Service
metadata:
  name: database
  namespace: shop
spec:
  type: LoadBalancer
  loadBalancerClass: edge
  loadBalancerSourceRanges: [127.0.0.0/8]
  selector: {app: database}
  ports:
    - {name: sql, port: 15432, targetPort: 5432, nodePort: 30432}
