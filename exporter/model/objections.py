"""The one check of a route against what its balancer's target supports."""

from collections.abc import Iterator

from exporter.model.features import Effect, Feature, Objection, features_of
from exporter.model.routes import Route, without_servers
from exporter.model.settings import Balancer
from exporter.model.targets import CLOUD_ADDRESS, Support, target_named

_OUTCOMES = {
    Effect.WARN: "it is served without that",
    Effect.HOLD: "remove that, or use a balancer of another target",
    Effect.CLOSE: "it is not served, since it would be open without that; use a balancer of another target",
}


def objections_to(route: Route, balancer: Balancer) -> list[Objection]:
    """A listener on an address of its own must have one, if only CLOUD_ADDRESS."""
    target = target_named(balancer.target)
    return [
        *_lacking(route, target.support, target.name),
        *_too_many(route, target.support, target.name),
        *target.objections(route, balancer),
    ]


def closed(route: Route) -> Route:
    """It keeps its hosts, ports and addresses, so no broader rule takes its requests, but nothing answers them."""
    return route.model_copy(update={"backends": {name: without_servers(b) for name, b in route.backends.items()}})


def _lacking(route: Route, support: Support, target: str) -> Iterator[Objection]:
    if len(support.features) == len(Feature):
        return
    lacking = features_of(route, CLOUD_ADDRESS if support.allocates_addresses else None) - support.features
    for feature in (each for each in Feature if each in lacking):
        message = f"it asks for {feature.words}, which the target {target} does not support"
        yield Objection(f"{message}; {_OUTCOMES[feature.effect]}", feature.effect)


def _too_many(route: Route, support: Support, target: str) -> Iterator[Objection]:
    if not (support.most_ports or support.most_rules or support.most_source_ranges):
        return
    for what, count, most, effect in (
        ("ports", len({(each.protocol, each.port) for each in route.listeners}), support.most_ports, Effect.HOLD),
        ("rules", max((len(each.rules) for each in route.listeners), default=0), support.most_rules, Effect.HOLD),
        ("source ranges", len(route.source_ranges), support.most_source_ranges, Effect.CLOSE),
    ):
        if most and count > most:
            outcome = ", so it is not served" if effect is Effect.CLOSE else ""
            yield Objection(f"it has {count} {what}, and the target {target} takes {most}{outcome}; use fewer", effect)
