"""Splits a run's plan by object, and picks the objects that can rest."""

from collections.abc import Iterator, Mapping

from exporter.model.claims import Claim
from exporter.plan.planner import Decided
from exporter.plan.result import Status, WriteBack
from exporter.plan.routing.balancing import groups_of
from exporter.plan.routing.stored import StoredRoute
from exporter.plan.tracking.reads import NarrowScope
from exporter.plan.tracking.resting import Unit


def settled_units(decided: Decided, scope: NarrowScope, ties: Mapping[str, set[Claim]]) -> Iterator[Unit]:
    plan, context = decided.plan, decided.context
    units = {owner: Unit(owner) for owner in context.objects.keys() - scope.unsettled - _restless(decided)}
    for key, entry in plan.entries.items():
        if unit := units.get(entry.owner):
            unit.keys.append(key)
            unit.entries[key] = entry
    for instance in plan.instances.values():
        if unit := units.get(instance.owner):
            unit.instances[instance.id] = instance
    for route in plan.routes:
        if unit := units.get(route.owner):
            unit.routes.append(route)
    feedback: list[Status | WriteBack] = [*plan.statuses, *plan.write_backs]
    for written in feedback:
        if unit := units.get(written.target.owner):
            unit.feedback.append(written)
    for finding in plan.findings:
        if unit := units.get(finding.object):
            unit.findings.append(finding)
    for owner, unit in units.items():
        unit.ties, unit.reads = tuple(ties.get(owner, ())), tuple(scope.reads.get(owner, ()))
        unit.expires = decided.balancing.expiries.get(owner)
        yield unit
    contesting = {stored.key: stored for stored in context.foreign_routes}
    for key, place in context.stored_keys.items():
        is_foreign = place.part == "routes" and place.cluster != plan.settings.cluster_id
        if is_foreign and not (key in contesting and _has_stray_lease(contesting[key], decided)):
            yield Unit(key, [key], foreign=contesting.get(key), ties=tuple(ties.get(key, ())))


def _restless(decided: Decided) -> set[str]:
    """The owners that have something left to write, or whose plan may change without a change to what they read."""
    plan, context, published = decided.plan, decided.context, decided.context.published
    keys = [*(change.key for change in plan.changes), *plan.orphans]
    owners = {entry.owner for key in keys for entry in (decided.before.get(key), plan.entries.get(key)) if entry}
    for name in plan.instances.keys() | published.instances.keys():
        if (old := published.instances.get(name)) != (new := plan.instances.get(name)):
            owners.update(each.owner for each in (old, new) if each)
    # A broken Service may be given a key that has no flags, or be broken only by what Consul refused in this run.
    if published.refused_keys or plan.leftovers or not all(entry.flags for entry in decided.before.values()):
        owners |= decided.exports.held
    for owner, routes in context.own_routes.items():
        if any(each.outline or not each.route or _has_stray_lease(each, decided) for each in routes):
            owners.add(owner)
    places = (place for place in context.stored_keys.values() if place.cluster == plan.settings.cluster_id)
    groups = {(place.balancer, place.name) for place in places if place.part == "groups"}
    return owners | {each.owner for each in plan.routes if not groups_of(each.balancer, each.route) <= groups}


def _has_stray_lease(stored: StoredRoute, decided: Decided) -> bool:
    """Every run must see those, since no pod backend may be at one."""
    strays = decided.context.own_addresses.stray_leases
    return bool(strays and stored.occupant and strays.intersection(stored.occupant.leases))
