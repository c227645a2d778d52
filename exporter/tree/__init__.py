"""The rendered tree: a plan as files for Git."""
