"""Reads a cluster into a Snapshot, from its API or from manifests."""
