"""Keeps every released function and class importable from its old path.

`old_names.py` says where each one is now. The other modules here are wrappers for those that were replaced.
"""
