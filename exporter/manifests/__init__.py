"""Kubernetes objects from files, as the API server would return them."""
