name: service-exporter
description: Publishes each cluster's Services and Nodes to Consul, and declares its load balancers
runtime:
  name: python
  options:
    virtualenv: .venv
stackConfigDir: stacks
options:
  # Lets a plain `pulumi up` repair keys that were edited or deleted by hand.
  refresh: always
# Defaults for every stack. A mapping, such as exporter:balancers, goes under `value:` here.
config:
  exporter:kvPrefix: kube-service-exporter
