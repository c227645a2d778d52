# An example cluster. Its addresses are on loopback, so it runs as it is in scripts/sandbox.
config:
  exporter:clusterId: east
  kubernetes:context: east
  exporter:balancers:
    edge:
      address: 127.80.0.1
      httpPort: 18080
      httpsPort: 18443
  exporter:pools:
    edge: [127.80.11.0/28]
