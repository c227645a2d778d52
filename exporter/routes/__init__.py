"""The load-balancer model that stacks publish and agents read. It does no I/O."""
