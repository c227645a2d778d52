"""The guards, which keep a dangerous change waiting until a person approves it."""
