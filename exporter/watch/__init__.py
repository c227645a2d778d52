"""`sync`, whenever the cluster or Consul changes."""
