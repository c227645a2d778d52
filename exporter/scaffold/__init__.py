"""What `init` writes: a project, its stacks, their permissions and their pipelines."""
