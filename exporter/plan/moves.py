"""Whose requests a plan moves from one namespace to another."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from exporter.model.balancer_keys import config_key, parse_key
from exporter.model.published import Entry
from exporter.model.routes import BalancerConfig, Route, UnreadableDocument, decode, decode_claims
from exporter.plan.contest import ForeignOwner, Holder
from exporter.plan.result import Plan
from exporter.plan.routing.hosts import HostRule, HostTable, host_rules
from exporter.plan.routing.stored import route_owner


@dataclass(frozen=True)
class Move:
    balancer: str
    host: str | None  # as a rule names it, so it may be a wildcard. None: any host that no rule names.
    path: str
    before: Holder  # the object that gets these requests now. Its `str` names it, with its cluster if that is another.
    after: Holder


def moved_requests(plan: Plan, published: Mapping[str, Entry], baseline: Plan | None = None) -> list[Move]:
    """`published` is every cluster's keys. With `baseline`, only what the plan moves beyond that one."""
    before = _applied(baseline, published) if baseline else published
    after = _applied(plan, published)
    changed = {key for key, _ in before.items() ^ after.items()}
    places = filter(None, (parse_key(plan.settings.kv_prefix, key) for key in changed))
    moves, read = [], cache(decode_claims)
    for balancer in sorted({place.balancer for place in places if place.part == "routes"}):
        old = list(_rules(plan, balancer, before, read))
        new = list(_rules(plan, balancer, after, read)) if old else []
        then, now = HostTable(old), HostTable(new)
        for slot in {rule.slot for rule in set(old) ^ set(new)}:
            one, other = (table.serving(slot) for table in (then, now))
            if one and other and one.namespace != other.namespace:
                moves.append(Move(balancer, slot.host, slot.path, one.holder, other.holder))
    return sorted(set(moves), key=lambda each: (each.balancer, each.host or "", each.path, str(each)))


def _applied(plan: Plan, published: Mapping[str, Entry]) -> dict[str, Entry]:
    deleted = {change.key for change in plan.changes if change.action == "delete"}
    return {key: entry for key, entry in published.items() if key not in deleted} | dict(plan.entries)


def _rules(
    plan: Plan, balancer: str, entries: Mapping[str, Entry], read: Callable[[str], Route | None]
) -> Iterator[HostRule]:
    prefix, configs = plan.settings.kv_prefix, {}
    for key in sorted(entries):
        place = parse_key(prefix, key)
        if not place or (place.balancer, place.part) != (balancer, "routes"):
            continue
        if place.cluster not in configs:
            configs[place.cluster] = _config(entries.get(config_key(prefix, balancer, place.cluster)))
        if (config := configs[place.cluster]) and (route := read(entries[key].value)):
            is_ours, owner = place.cluster == plan.settings.cluster_id, route_owner(place)
            wanted = plan.settings.balancers.get(balancer)
            if is_ours or not (wanted and wanted.support.one_cluster):
                yield from host_rules(route, owner if is_ours else ForeignOwner(owner, place.cluster), config)


def _config(entry: Entry | None) -> BalancerConfig | None:
    try:
        return decode(BalancerConfig, entry.value) if entry else None
    except UnreadableDocument:
        return None
