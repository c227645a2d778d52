"""The `service-exporter` command. Each command imports what it needs when it runs, so that start-up stays quick."""
