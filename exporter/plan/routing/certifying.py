"""Gives the routes the certificates of their Secrets, once it is settled which hosts each has won."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from exporter.model.findings import Findings
from exporter.model.objects import Namespaced
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context
from exporter.sources.registry import SOURCES
from exporter.sources.route_certificates import EXPIRY_NOTICE, Certifier, takes_certificates
from exporter.sources.tls_secrets import TlsSecret, read_tls_secret


def certified(context: Context, routes: Sequence[ServedRoute], findings: Findings) -> list[ServedRoute]:
    result = []
    for name, balancer in context.settings.balancers.items():
        here = [each for each in routes if each.balancer == name]
        ours = (each for found in context.own_routes.values() for each in found)
        published = [each.route for each in ours if each.balancer == name and each.route]
        others = () if balancer.support.one_cluster else context.foreign_routes
        elsewhere = [each.occupant for each in others if each.balancer == name and each.occupant]
        elsewhere += [route for key, route in context.kept.items() if context.stored_keys[key].balancer == name]
        served = [(context.objects.get(each.owner), each.route) for each in here]
        found = Certifier(name, balancer, context.snapshot, context.now, findings).certify(served, published, elsewhere)
        result += [old if old.route is new else replace(old, route=new) for old, new in zip(here, found, strict=True)]
    return result


def expiries(context: Context, routes: Sequence[ServedRoute]) -> dict[str, datetime]:
    """By owner: when one of its certificates next gives a new finding."""
    taking = {name for name, each in context.settings.balancers.items() if takes_certificates(each)}
    found = {}
    for each in routes:
        if each.balancer in taking and (target := context.objects.get(each.owner)):
            context.scope.turn_to(each.owner)
            if moments := [moment for moment in _moments(target, context) if moment >= context.now]:
                found[each.owner] = min(moments)
    context.scope.turn_to(None)
    return found


def _moments(target: Namespaced, context: Context) -> Iterator[datetime]:
    for entry in SOURCES[target.kind].tls_entries(target):
        secret = context.snapshot.secrets.get(f"{target.namespace}/{entry.secret}")
        if secret and isinstance(found := read_tls_secret(secret.chain, secret.key), TlsSecret):
            if found.starts > context.now:
                context.scope.unsettle(target.owner)
            yield from (found.starts, found.expires - min(EXPIRY_NOTICE, (found.expires - found.starts) / 4))
            yield found.expires
