"""`pulumi up` for what has changed only."""
