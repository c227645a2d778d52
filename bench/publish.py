"""Writes a stack's planned keys into an empty Consul, with no engine. Run it in the stack's folder and environment."""

from exporter.consul.client import ConsulClient
from exporter.consul.transactions import Write, commit
from exporter.pipeline import read_and_plan
from exporter.stack_config import load_config

config = load_config("prod", [])
plan = read_and_plan(config).plan
assert not plan.errors, plan.errors[:5]  # A very large balancer gets a warning.
writes = [Write(key, 0, entry.value.encode(), entry.flags) for key, entry in plan.entries.items()]
commit(ConsulClient(config.consul), writes)
