"""Google Compute Engine's external Application Load Balancer."""
