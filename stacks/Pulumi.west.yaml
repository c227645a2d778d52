# An example cluster. Its addresses are on loopback, so it runs as it is in scripts/sandbox.
config:
  exporter:clusterId: west
  kubernetes:context: west
  exporter:balancers:
    edge:
      address: 127.80.0.1
      httpPort: 18080
      httpsPort: 18443
  exporter:pools:
    edge: [127.80.12.0/28]
