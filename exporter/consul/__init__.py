"""Reading Consul. Only Pulumi writes to it, apart from `prune` and leader election."""
