"""What a plan does to traffic, in words."""

import json
from collections.abc import Iterator
from typing import Any

from exporter.model.balancer_keys import parse_key
from exporter.model.keys import is_service_key, marker_key, node_list_key
from exporter.model.published import json_object
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.result import Change, Plan
from exporter.report.differences import differences, with_newer_fields

# A sentence for when it appears, and one for when it goes.
Facts = dict[tuple[str, str], None]


def traffic_effects(plan: Plan) -> list[str]:
    """Losses come first."""
    before: Facts = {}
    after: Facts = {}
    other: list[str] = []
    for change in plan.changes:
        before |= dict.fromkeys(_facts(change, change.before, plan))
        after |= dict.fromkeys(_facts(change, change.after, plan))
        other += _other_effects(change, plan)
    lost = [gone for new, gone in before if (new, gone) not in after]
    gained = [new for new, gone in after if (new, gone) not in before]
    return list(dict.fromkeys([*lost, *other, *gained]))


def _facts(change: Change, value: str | None, plan: Plan) -> list[tuple[str, str]]:
    settings, document = plan.settings, with_newer_fields(json_object(value or ""))
    place = parse_key(settings.kv_prefix, change.key)
    try:
        if place and place.part == "routes" and document:
            owner = "its default backend" if document.get("kind") == "Default" else change.owner
            return list(_route_facts(document, place.balancer, owner))
        if place and place.part == "config" and (agent := document.get("agent")):
            what = f"The DaemonSet that runs balancer {place.balancer} in {agent['namespace']}"
            return [(f"{what} is created", f"{what} is deleted, and its nodes stop serving")]
    except (KeyError, TypeError, AttributeError):
        return []  # Junk that this plan repairs.
    host = document.get("dns_name") if is_service_key(settings.kv_prefix, settings.cluster_id, change.key) else None
    # A host of our own balancers is told by its route.
    if host and str(document.get("load_balancer_class")) not in settings.balancers:
        return [(f"New host {host} is exported", f"Host {host} is no longer exported")]
    return []


def _route_facts(route: dict[str, Any], balancer: str, owner: str) -> Iterator[tuple[str, str]]:
    for listener in route["listeners"]:
        if (address := listener.get("address")) == CLOUD_ADDRESS:
            yield f"{owner} gets a new address from the cloud", f"{owner} loses the address that the cloud gave it"
        elif address:
            yield f"Address {address} is leased to {owner}", f"Address {address} is released by {owner}"
        for rule in listener["rules"]:
            what = _traffic(listener, rule)
            subject = f"{what[0].upper()}{what[1:]} on {balancer}"
            if rule.get("blocked"):
                yield f"{subject} is refused, for an error in {owner}", f"{subject} is no longer refused"
            elif "canary" in rule:
                share = f"{rule['canary']}% to the canary {owner}"
                yield f"{subject} sends {share}", f"{subject} no longer sends {share}"
            else:
                yield f"New {what} on {balancer} goes to {owner}", f"{subject} no longer goes to {owner}"


def _traffic(listener: dict[str, Any], rule: dict[str, Any]) -> str:
    protocol, path = listener["protocol"], rule.get("path", "/")
    port = f"port {listener['port']}" if "port" in listener else "HTTPS" if protocol == "https" else ""
    if rule.get("match") in ("default", "fallback"):
        what = f"unmatched traffic for {rule.get('host', 'any host')}"
    elif "host" in rule or "port" not in listener:
        what = f"host {rule.get('host', '*')}{'' if path == '/' else path}"
    else:
        address = f" of {listener['address']}" if listener.get("address") not in (None, CLOUD_ADDRESS) else ""
        return f"{'UDP ' if protocol == 'udp' else ''}{port}{address}"
    return f"{what} ({port})" if port else what


def _other_effects(change: Change, plan: Plan) -> Iterator[str]:
    prefix, cluster_id = plan.settings.kv_prefix, plan.settings.cluster_id
    place = parse_key(prefix, change.key)
    if change.action == "delete" and is_service_key(prefix, cluster_id, change.key):
        name = change.key.removeprefix(f"{prefix}/services/").removesuffix(f"/clusters/{cluster_id}")
        yield f"{name} is removed from the exported Services"
    for each in differences(change) if change.action == "update" else ():
        if each.field.startswith("node ") and (change.key == node_list_key(prefix, cluster_id) or place):
            where = f"group {place.name} of {place.balancer}" if place else "the node list"
            how = "removed from" if each.after is None else "added to" if each.before is None else "readdressed in"
            yield f"Node {each.field.removeprefix('node ')} is {how} {where}"
        elif each.field == "weight" and change.key == marker_key(prefix, cluster_id):
            drained = ", which drains it" if each.after == "0" else ""
            yield f"The weight of {cluster_id} goes from {each.before} to {each.after}{drained}"
        elif each.field == "sourceRanges":
            allowed = ", ".join(json.loads(each.after or "[]")) or "anywhere"
            yield f"{change.owner} accepts clients from {allowed}"
        elif each.field == "deniedRanges":
            denied = ", ".join(json.loads(each.after or "[]"))
            yield f"{change.owner} refuses clients from {denied}" if denied else f"{change.owner} drops its deny list"
        elif each.field.startswith("certificate ") and each.field.count(" ") == 1:
            how = "is no longer served" if each.after is None else "is replaced" if each.before else "is served"
            yield f"The {each.field} of {change.owner} {how}"
        elif each.field == "address" and place:
            yield f"Balancer {place.balancer} moves from {each.before} to {each.after}"
        elif each.field in ("httpPort", "httpsPort") and place:
            protocol = each.field.removesuffix("Port").upper()
            yield f"{protocol} on balancer {place.balancer} moves from port {each.before} to {each.after}"
        elif each.field == "agent.digest" and place and each.before and each.after:
            yield f"The pods of balancer {place.balancer} are replaced"
