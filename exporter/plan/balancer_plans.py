"""The part of a plan that each balancer's target sees."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from exporter.model.balancer_keys import parse_key
from exporter.model.routes import BalancerConfig, Group, Route, UnreadableDocument, decode
from exporter.model.targets import BalancerPlan
from exporter.plan.result import Plan


def balancer_plans(plan: Plan, consul: Callable[[], Any]) -> Iterator[BalancerPlan]:
    """Keys that a guard keeps count too, or a held route would lose its listeners."""
    settings = plan.settings
    planned = {each.key: each for each in plan.routes}
    configs: dict[str, BalancerConfig] = {}
    routes: dict[str, list[Route]] = {name: [] for name in settings.balancers}
    groups: dict[str, dict[str, Group]] = {name: {} for name in settings.balancers}
    for key, entry in plan.entries.items() if settings.balancers else ():
        if served := planned.get(key):
            routes[served.balancer].append(served.route)
        elif (place := parse_key(settings.kv_prefix, key)) and place.balancer in settings.balancers:
            with suppress(UnreadableDocument):
                if place.part == "config":
                    configs[place.balancer] = decode(BalancerConfig, entry.value)
                elif place.part == "groups":
                    groups[place.balancer][place.name] = decode(Group, entry.value)
                elif (route := decode(Route, entry.value)).listeners:
                    routes[place.balancer].append(route)
    for name in settings.balancers:
        yield BalancerPlan(name, settings, configs[name], tuple(routes[name]), groups[name], consul, plan.key_pairs)
