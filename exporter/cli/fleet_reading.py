"""Reads every cluster's routes for `routes` and `explain`, which need neither a cluster nor a project."""

from collections.abc import Sequence
from pathlib import Path

from exporter.agent.live_health import fetch_health
from exporter.cli.request import Request
from exporter.config.load import Config, load_config
from exporter.config.project import find_project
from exporter.consul.client import ConsulClient
from exporter.errors import ExporterError
from exporter.model.balancer_keys import balancer_prefix
from exporter.model.keys import belongs_to_cluster
from exporter.report.served import Served, served_balancers


def published_fleet(
    stack: str | None, overrides: Sequence[str], balancer: str | None, agents: Sequence[str]
) -> list[Served]:
    config = _config(stack, overrides)
    client, kv_prefix = ConsulClient(config.consul), config.settings.kv_prefix
    prefix = balancer_prefix(kv_prefix, balancer) if balancer else f"{kv_prefix}/balancers/"
    client.get(prefix)  # An old Consul answers a list that the token may not read with an empty one, but refuses this.
    values = {each.key: each.value.decode(errors="replace") for each in client.list(prefix).entries}
    if balancer and not values:
        raise ExporterError(f"--balancer: nothing is published under {prefix}; check the name and kvPrefix")
    live = list(map(fetch_health, agents))
    fleet = served_balancers(kv_prefix, values, live)
    for agent, health in zip(agents, live, strict=True):
        if health.balancer not in {each.balancer for each in fleet}:
            raise ExporterError(f"the agent at {agent} serves balancer {health.balancer}, which is not under {prefix}")
    return fleet


def planned_fleet(request: Request, stack: str | None, balancer: str | None) -> list[Served]:
    """As it would be after this stack's next run."""
    run = request.run(stack)
    prefix, cluster_id = run.plan.settings.kv_prefix, run.plan.settings.cluster_id
    published = run.inputs.published.entries.items()
    others = {key: entry.value for key, entry in published if not belongs_to_cluster(prefix, cluster_id, key)}
    return [each for each in served_balancers(prefix, others | run.plan.values) if balancer in (None, each.balancer)]


def _config(stack: str | None, overrides: Sequence[str]) -> Config:
    """Any of the project's stacks will do, if they all publish to the same place."""
    project = None if stack else find_project(Path())
    names = project.stack_names() if project else []
    # Settings are valid only with a cluster's id, although none is read.
    stacks: Sequence[str | None] = names or (stack,)
    configs = [load_config(name, ["clusterId=any", *overrides]) for name in stacks]
    if len({(each.settings.kv_prefix, *sorted(each.consul_config.items())) for each in configs}) > 1:
        raise ExporterError(f"the stacks publish to different places; pass --stack with one of {', '.join(names)}")
    return configs[0]
