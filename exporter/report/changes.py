"""What a plan changes: which changes are an overlay's own, the fields of each key, and the effects on traffic."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from exporter.frozen import frozen
from exporter.haproxy.backends import digest
from exporter.haproxy.lookup import merged_routes, served_rules
from exporter.model.codec import UnreadableDocument, decode, unpacked
from exporter.model.features import AnyFilter, Closed, Filter, RedirectToHttps, StripPrefix
from exporter.model.keys import balancer_prefix, is_service_key, marker_key, node_list_key, parse_key
from exporter.model.match import is_challenge
from exporter.model.published import Change, Entry, changes, json_object
from exporter.model.route import BalancerConfig
from exporter.model.targets import CLOUD_ADDRESS
from exporter.pipeline import Run
from exporter.planner.hosts import applied, moved_requests
from exporter.planner.result import Plan

# Implied by the key, or by the other fields.
_NOISE = ("hash", "ClusterName", "version", "kind", "namespace", "name")
_FILTER: TypeAdapter[Filter] = TypeAdapter(AnyFilter, config=ConfigDict(defer_build=True))
_DESTINATION = ("service", "servicePort", "group", "nodePort", "pods")


def own_plan(run: Run) -> Plan:
    """The plan with only the overlay's changes, each counted from what the cluster would publish without it."""
    if not run.baseline:
        return run.plan
    pending = set(run.baseline.instance_changes)
    cancelled = _cancelled(run.baseline, run.plan)
    return replace(
        run.plan,
        changes=tuple(
            change for change in changes(run.baseline.entries, run.plan.entries) if change.key not in cancelled
        ),
        instance_changes=tuple(change for change in run.plan.instance_changes if change not in pending),
    )


def pending_changes(run: Run) -> tuple[Change, ...]:
    if not run.baseline:
        return ()
    cancelled = _cancelled(run.baseline, run.plan)
    return (*(change for change in run.baseline.changes if change.key not in cancelled), *run.baseline.instance_changes)


def _cancelled(baseline: Plan, plan: Plan) -> set[str]:
    """Keys that were about to be created and now never will be, so that Consul sees no change at all."""
    return {change.key for change in baseline.changes if change.action == "create" and change.key not in plan.entries}


@frozen
class Difference:
    field: str
    before: str | None
    after: str | None


def differences(change: Change) -> list[Difference]:
    before, after = _fields(change.before), _fields(change.after)
    return [
        Difference(name, before.get(name), after.get(name))
        for name in dict.fromkeys([*after, *before])
        if before.get(name) != after.get(name)
    ]


def address_text(address: str) -> str:
    return "(cloud's address)" if address == CLOUD_ADDRESS else address


def unseen_difference(change: Change) -> str:
    """What an update changes when no field differs."""
    return "only its owner flags" if change.before == change.after else "only its hash or formatting"


def _fields(value: str | None) -> dict[str, str]:
    try:
        document = json.loads(value or "null")
        if isinstance(document, dict):
            fields = unpacked(document).items()
            return dict(_flatten("", {name: content for name, content in fields if name not in _NOISE}))
        return _node_list(document or [])
    except (ValueError, RecursionError, TypeError, KeyError, AttributeError):
        return {"value": value or ""}


def _node_list(entries: list[dict[str, str]]) -> dict[str, str]:
    addresses: dict[str, list[str]] = {}
    for entry in entries:
        addresses.setdefault(f"node {entry['Name']}", []).append(entry["Address"])
    return {name: ", ".join(of_node) for name, of_node in addresses.items()}


def _flatten(path: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, content in value.items():
            if name in ("custom_attrs", "attributes") and not path:
                yield from ((f"{name}.{key}", _json(item)) for key, item in (content or {}).items())
            elif name == "nodes" and not path:
                yield from ((f"node {node['name']}", ", ".join(node["addresses"])) for node in content)
            elif name == "address" and not path and content == CLOUD_ADDRESS:
                yield name, "an address that the cloud chooses"
            elif name == "listeners":
                yield from (rule for listener in content for rule in _rules(listener))
            elif name == "filters" and not path:
                yield from (field for given in content for field in _route_filter(given))
            elif name == "certificates" and not path:
                yield from (field for certificate in content for field in _certificate(certificate))
            elif name == "backends" and not path:
                yield from (field for label, backend in content.items() for field in _backend(label, backend))
            elif name == "endpoints":
                yield from (
                    (f"{path} at {endpoint['address']}", f"port {endpoint['port']}, weight {endpoint.get('weight', 1)}")
                    for endpoint in content
                )
            else:
                yield from _flatten(f"{path}.{name}" if path else name, content)
    else:
        yield path, value if value and isinstance(value, str) else _json(value)


def _backend(label: str, backend: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Where it leads as one field, so that a new backend is one line."""
    rest = {
        name: value
        for name, value in backend.items()
        if name not in _DESTINATION and (name, value) != ("family", "IPv4")
    }
    if backend.get("group"):
        via = f"node port {backend['nodePort']} of group {backend['group']}"
    else:
        via = "pods" if backend.get("pods") else "nodes with pods" if backend.get("nodePort") else "no servers"
    yield f"backend {label}", f"{backend['service']} port {backend.get('servicePort', '')}, {via}"
    yield from _flatten(f"backend {label}", rest)


def _rules(listener: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """By what they match, so that one new rule does not renumber the others."""
    where = " ".join(address_text(str(listener[name])) for name in ("protocol", "address", "port") if name in listener)
    for rule in listener["rules"]:
        what = "" if listener["protocol"] in ("tcp", "udp") else f" {rule.get('host', '*')}{rule.get('path', '/')}"
        match = f" ({rule['match']})" if "match" in rule else ""
        yield f"{where}{what}{match}", _action(rule)
    if listener.get("keepsHttp"):
        yield f"{where} redirect", "turned off"


def _has(rule: dict[str, Any], kind: type[Filter]) -> bool:
    return {"type": kind.name()} in rule.get("filters", ())


def _is_redirected(rule: dict[str, Any]) -> bool:
    return _has(rule, RedirectToHttps) and not is_challenge(rule.get("path", "/"))


def _action(rule: dict[str, Any]) -> str:
    if _has(rule, Closed):
        return "refused"
    if _is_redirected(rule):
        return "redirect to HTTPS"
    notes = {
        "partial": "for every path that starts so",
        "anyCase": "in any letter case",
        "passthrough": "TLS passed through",
        "canary": f"canary at {rule.get('canary')}%",
        "others": f"weight {rule.get('weight', 1)} beside {_json(rule.get('others'))}",
    }
    filters = (given for given in rule.get("filters", ()) if given["type"] != RedirectToHttps.name())
    steps = ("prefix stripped" if given["type"] == StripPrefix.name() else _json(given) for given in filters)
    return ", ".join([f"backend {rule['backend']}", *steps, *(note for name, note in notes.items() if name in rule)])


def _demand(stored: dict[str, Any]) -> str | None:
    try:
        return _FILTER.validate_json(_json(stored)).demand
    except ValidationError:
        return None


def _route_filter(stored: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """A digest stands for what tells a reader nothing, and for a URL's query, which may hold a token."""
    for name, value in _flatten(stored["type"], {name: value for name, value in stored.items() if name != "type"}):
        path, mark, query = value.partition("?") if name.endswith(".target") else ("", "", value)
        is_hidden = mark or name.endswith((".sealed", ".ca", ".revoked", ".sent"))
        yield name, f"{path}{mark}(digest {digest(query, length=8)})" if is_hidden else value


def _certificate(certificate: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Without the ciphertext, which tells a reader nothing."""
    name = f"certificate {certificate['secret']}"
    yield name, f"{certificate['fingerprint'][:16]}, expires {certificate['expires'][:10]}"
    yield f"{name} hosts", ", ".join(certificate["hosts"])
    if recipients := certificate.get("recipients"):
        yield f"{name} sealed to", ", ".join(recipients)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


# A sentence for when it appears, and one for when it goes.
_Facts = dict[tuple[str, str], None]


def all_effects(run: Run, plan: Plan) -> list[str]:
    """`plan` is the run's own, or the overlay's part of it."""
    return [*_move_effects(run), *traffic_effects(plan)]


def traffic_effects(plan: Plan) -> list[str]:
    """Losses come first."""
    before: _Facts = {}
    after: _Facts = {}
    other: list[str] = []
    renames = _renames(plan)
    for change in plan.changes:
        place = parse_key(plan.settings.kv_prefix, change.key)
        if place and place.balancer in renames:  # a copy of a key under the new name, which tells the rest
            if place.part == "config" and change.action == "delete":
                other.append(f"Balancer {renames[place.balancer]} is no longer published as {place.balancer}")
            continue
        change = _since_old_name(change, renames, plan)
        before |= dict.fromkeys(_facts(change, change.before, plan))
        after |= dict.fromkeys(_facts(change, change.after, plan))
        other += _other_effects(change, plan)
    lost = [gone for new, gone in before if (new, gone) not in after]
    gained = [new for new, gone in after if (new, gone) not in before]
    return list(dict.fromkeys([*lost, *other, *gained]))


def _renames(plan: Plan) -> dict[str, str]:
    return {known: name for known, name in plan.settings.classes.items() if known != name}


def _since_old_name(change: Change, renames: Mapping[str, str], plan: Plan) -> Change:
    """The first key under a balancer's new name only carries on from the one under its old name."""
    prefix = plan.settings.kv_prefix
    for old, new in renames.items() if change.action == "create" else ():
        key = change.key.replace(balancer_prefix(prefix, new), balancer_prefix(prefix, old), 1)
        if key != change.key and key in plan.entries:
            copy = plan.changes_by_key.get(key)
            before = copy.before if copy else change.after
            return change if before is None else replace(change, action="update", before=before)
    return change


def _facts(change: Change, value: str | None, plan: Plan) -> list[tuple[str, str]]:
    settings, document = plan.settings, unpacked(json_object(value or ""))
    place = parse_key(settings.kv_prefix, change.key)
    try:
        if place and place.part == "routes" and document:
            owner = "its default backend" if document.get("kind") == "Default" else change.owner
            return list(_route_facts(document, place.balancer, owner))
        if place and place.part == "config":
            return list(_balancer_facts(document, place.balancer))
    except (KeyError, TypeError, AttributeError):
        return []  # Junk that this plan repairs.
    host = document.get("dns_name") if is_service_key(settings.kv_prefix, settings.cluster_id, change.key) else None
    # A host of our own balancers is told by its route. A record that keeps its host has only changed its class.
    keeps_host = host and all(json_object(side or "").get("dns_name") == host for side in (change.before, change.after))
    if host and not keeps_host and str(document.get("load_balancer_class")) not in settings.classes:
        return [(f"New host {host} is exported", f"Host {host} is no longer exported")]
    return []


def _balancer_facts(config: dict[str, Any], balancer: str) -> Iterator[tuple[str, str]]:
    if agent := config.get("agent"):
        what = f"The DaemonSet that runs balancer {balancer} in {agent['namespace']}"
        yield f"{what} is created", f"{what} is deleted, and its nodes stop serving"
    for network in config.get("trustedProxies", ()):
        word = f"the word of proxies in {network} on a client's address and scheme"
        yield f"Balancer {balancer} takes {word}", f"Balancer {balancer} no longer takes {word}"
    for network in config.get("acceptProxyProtocol", ()):
        header = f"a PROXY header of connections from {network}"
        yield f"Balancer {balancer} requires {header}", f"Balancer {balancer} no longer takes {header}"


def _route_facts(route: dict[str, Any], balancer: str, owner: str) -> Iterator[tuple[str, str]]:
    for demand in filter(None, map(_demand, route.get("filters", ()))):
        yield f"{owner} on {balancer} needs {demand}", f"{owner} on {balancer} no longer needs {demand}"
    for listener in route["listeners"]:
        if (address := listener.get("address")) == CLOUD_ADDRESS:
            yield f"{owner} gets a new address from the cloud", f"{owner} loses the address that the cloud gave it"
        elif address:
            yield f"Address {address} is leased to {owner}", f"Address {address} is released by {owner}"
        for rule in listener["rules"]:
            what = _traffic(listener, rule)
            subject = f"{what[0].upper()}{what[1:]} on {balancer}"
            if rule.get("partial"):
                path = f"The path {rule.get('host', '*')}{rule['path']} on {balancer}"
                yield f"{path} takes every path that starts so", f"{path} no longer takes every path that starts so"
            if _is_redirected(rule):
                host = f"{'Host ' + rule['host'] if 'host' in rule else 'Any other host'} on {balancer}"
                yield f"{host} is redirected to HTTPS", f"{host} is no longer redirected to HTTPS by {owner}"
            if _has(rule, Closed):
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
    step_of_move = _step_of_move(change, place.balancer) if place and place.part == "config" else []
    yield from step_of_move
    for difference in differences(change) if change.action == "update" else ():
        if difference.field.startswith("node ") and (change.key == node_list_key(prefix, cluster_id) or place):
            where = f"group {place.name} of {place.balancer}" if place else "the node list"
            how = (
                "removed from"
                if difference.after is None
                else "added to"
                if difference.before is None
                else "readdressed in"
            )
            yield f"Node {difference.field.removeprefix('node ')} is {how} {where}"
        elif difference.field == "weight" and change.key == marker_key(prefix, cluster_id):
            drained = ", which drains it" if difference.after == "0" else ""
            yield f"The weight of {cluster_id} goes from {difference.before} to {difference.after}{drained}"
        elif difference.field == "sourceRanges":
            allowed = ", ".join(json.loads(difference.after or "[]")) or "anywhere"
            yield f"{change.owner} accepts clients from {allowed}"
        elif difference.field == "deniedRanges":
            denied = ", ".join(json.loads(difference.after or "[]"))
            yield f"{change.owner} refuses clients from {denied}" if denied else f"{change.owner} drops its deny list"
        elif difference.field.startswith("certificate ") and difference.field.count(" ") == 1:
            how = (
                "is no longer served"
                if difference.after is None
                else "is replaced"
                if difference.before
                else "is served"
            )
            yield f"The {difference.field} of {change.owner} {how}"
        elif difference.field == "address" and place and not step_of_move:
            yield f"Balancer {place.balancer} moves from {difference.before} to {difference.after}"
        elif difference.field in ("httpPort", "httpsPort") and place:
            protocol = difference.field.removesuffix("Port").upper()
            yield f"{protocol} on balancer {place.balancer} moves from port {difference.before} to {difference.after}"
        elif difference.field == "agent.digest" and place and difference.before and difference.after:
            yield f"The pods of balancer {place.balancer} are replaced"


def _step_of_move(change: Change, balancer: str) -> list[str]:
    """Of a balancer that keeps an address while it gains or loses another."""
    try:
        old, new = (decode(BalancerConfig, value or "").addresses for value in (change.before, change.after))
    except UnreadableDocument:
        return []
    lost = [f"Balancer {balancer} no longer serves {address}" for address in old if address not in new]
    gained = [f"Balancer {balancer} also serves {address}" for address in new if address not in old]
    return [] if set(old).isdisjoint(new) else lost + gained


def _move_effects(run: Run) -> list[str]:
    moves = [
        f"Requests for {f'{move.host}{move.path}' if move.host else f'{move.path} on any host'} on {move.balancer} "
        f"move from {move.before} to {move.after}"
        for move in moved_requests(run.plan, run.inputs.published.entries, run.baseline)
    ]
    return [*moves, *(() if run.baseline else _policy_effects(run.plan, run.inputs.published.entries))]


def _policy_effects(plan: Plan, published: Mapping[str, Entry]) -> Iterator[str]:
    """`sslRedirect` and `hostSharing` act on routes whose own keys stay as they are."""
    for change in plan.changes:
        place = parse_key(plan.settings.kv_prefix, change.key)
        if not (place and place.part == "config" and change.action == "update"):
            continue
        if {difference.field for difference in differences(change)} & {"sslRedirect", "isolatesHosts"}:
            after = applied(plan, published)
            with_old_policy = after | {change.key: published[change.key]}
            old, new = (_policy_facts(plan, place.balancer, entries) for entries in (with_old_policy, after))
            yield from (f"{subject} is no longer {state}" for subject, state in sorted(old - new))
            yield from (f"{subject} is {state}" for subject, state in sorted(new - old))


def _policy_facts(plan: Plan, balancer: str, entries: Mapping[str, Entry]) -> set[tuple[str, str]]:
    settings = plan.settings
    alone = settings.balancers[balancer].support.one_cluster
    places = ((key, parse_key(settings.kv_prefix, key)) for key in entries)
    keys = (key for key, place in places if place and not (alone and place.cluster != settings.cluster_id))
    merged = merged_routes(settings.kv_prefix, balancer, {key: entries[key].value for key in keys})
    redirects = {
        (f"Host {rule.host}{rule.path} of {rule.object} on {balancer}", "redirected to HTTPS")
        for rule in served_rules(merged)
        if rule.redirect_port and rule.host
    }
    return redirects | {
        (f"Host {host} on port {frontend.socket[1]} of {balancer}", "kept from other namespaces' rules")
        for frontend in merged.frontends
        for host in frontend.fenced
    }
