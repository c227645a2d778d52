"""The Kubernetes kinds, each described by one function that both decodes an object and checks a manifest.

Such a function asks a `Part` for each field, with its type and default. `parts.py` explains the two ways to run it.
"""
