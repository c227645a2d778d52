"""Merges every cluster's routes and renders them as HAProxy and keepalived files."""
