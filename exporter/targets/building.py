"""Has each balancer's target build its resources, from the keys that a plan publishes."""

from collections.abc import Iterator
from contextlib import suppress

from exporter.config.load import Config
from exporter.model.balancer_keys import parse_key
from exporter.model.routes import BalancerConfig, Group, Route, UnreadableDocument, decode
from exporter.model.targets import BalancerPlan, Built, target_named
from exporter.plan.result import Plan


def build_targets(plan: Plan, config: Config) -> dict[str, Built]:
    """By balancer."""
    return {each.name: target_named(each.balancer.target).build(each) for each in balancer_plans(plan, config)}


def balancer_plans(plan: Plan, config: Config) -> Iterator[BalancerPlan]:
    """Keys that a guard keeps count too, or a held route would lose its listeners."""
    settings = plan.settings
    planned = {each.key: each.route for each in plan.routes}
    configs: dict[str, BalancerConfig] = {}
    routes: dict[str, list[Route]] = {name: [] for name in settings.balancers}
    groups: dict[str, dict[str, Group]] = {name: {} for name in settings.balancers}
    for key, entry in plan.entries.items():
        place = parse_key(settings.kv_prefix, key)
        if not place or place.balancer not in settings.balancers:
            continue
        with suppress(UnreadableDocument):
            if place.part == "config":
                configs[place.balancer] = decode(BalancerConfig, entry.value)
            elif place.part == "groups":
                groups[place.balancer][place.name] = decode(Group, entry.value)
            else:
                routes[place.balancer].append(planned.get(key) or decode(Route, entry.value))
    for name in settings.balancers:
        yield BalancerPlan(name, settings, configs[name], tuple(routes[name]), groups[name], lambda: config.consul)
