"""Each source turns one kind of Kubernetes object into routes. Nothing here does I/O."""
