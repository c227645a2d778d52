"""Publishes a Kubernetes cluster to Consul and declares its load balancers."""
