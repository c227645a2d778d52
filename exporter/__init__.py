"""Publishes a Kubernetes cluster to Consul and declares its load balancers."""

from exporter.compat import finder as _old_paths

_old_paths.install()
