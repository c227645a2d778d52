"""Kubernetes objects, routes, claims, keys and settings. Nothing here does I/O."""
