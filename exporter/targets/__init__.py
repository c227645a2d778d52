"""Each target turns a balancer's routes into Pulumi resources."""
