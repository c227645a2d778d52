"""The Pulumi program: one stack for each cluster."""

from exporter.declare.program import main

main()
