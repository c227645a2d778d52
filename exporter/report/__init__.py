"""Shows a plan to people and to programs."""
