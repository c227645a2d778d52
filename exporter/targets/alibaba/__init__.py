"""Alibaba Cloud's Network Load Balancer."""
