"""Runs on a balancer host: follows Consul and keeps HAProxy and keepalived up to date."""
