"""Declares a plan as Pulumi resources."""
