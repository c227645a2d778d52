"""Plans what kube-service-exporter publishes, and the catalog."""
