"""OpenStack Octavia."""
