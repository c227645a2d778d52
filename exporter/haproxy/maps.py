"""The map files that take a request to its rule, and a rule to one cluster's backend.

All that differs between rules is data in these files, so the agent can change it while HAProxy runs, and the work for
a request is the same however many hosts, paths and clusters there are.
"""

from collections.abc import Iterable, Mapping

from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.memo import once_for_each
from exporter.haproxy.rule_lists import GATEWAY_MAPS, gateway_entries, ordered_entries
from exporter.haproxy.shares import Entry, answer_of, choice_entries, rule_value
from exporter.haproxy.table import Frontend, MergedRule
from exporter.model.match import start_of, wildcard_of

# In the order in which new entries can be added without a request ever finding half a rule.
HEADERS = {
    "checks.map": "# BACKEND, then the Host header of its health checks.\n",
    "shares.map": (
        "# SLOT|CHOICE; then a backend, or else two backends and the first one's odds in 10,000.\n"
        "# all|CHOICE; then every backend and its weight, for when a slot's backend has no healthy server.\n"
        "# quiet|CHOICE; then the milliseconds for which the client of an HTTP/2 stream may stay quiet.\n"
    ),
    "guards.map": "# FRONTEND|HOST, for each host whose rules do not all admit the same clients.\n",
    "conditions.map": (
        "# LIST|NUMBER, then the digests of a rule's conditions, and the rule as in paths.map.\n"
        "# DIGEST, then SUBJECT:NAME:TEST:VALUE.\n"
    ),
    "paths.map": (
        "# FRONTEND|HOST:/PATH/ (and ? if exact), or any|FRONTEND|. The longest key that starts a request's own wins.\n"
        "# Then CHOICE;SLOTS;OBJECT;how to draw one of those slots in shares.map, after any cookies' names.\n"
        "# It may be ? and the lists in conditions.map that are tried in turn.\n"
    ),
    "hosts.map": "# FRONTEND|HOST, for each host that has rules, or that must not reach another namespace's.\n",
    "listeners.map": (
        "# FRONTEND|=HOST: or FRONTEND|~ and a wildcard's labels in reverse, for a Gateway.\n"
        "# Then LISTENER;MODE;and the wildcards whose rules come after the host's own.\n"
    ),
    "sni.map": "# FRONTEND|HOST, then a rule as in paths.map if its TLS is passed through.\n",
}


def only_backend(frontend: Frontend) -> str | None:
    """Where a TCP frontend sends everything, if it has no choice to make."""
    if frontend.protocol != "tcp":
        return None
    (rule,) = frontend.targets.values()
    return answer_of(rule) or (rule.parts[0].name if len(rule.every_part) == 1 else None)


def maps_of(frontends: Iterable[Frontend], check_hosts: dict[str, str]) -> dict[str, dict[str, str]]:
    maps: dict[str, dict[str, str]] = {file: {} for file in HEADERS} | {"checks.map": check_hosts}
    for frontend in frontends:
        if isinstance(frontend, GatewayFrontend):
            for file, entries in (item for by_file in gateway_entries(frontend) for item in by_file.items()):
                maps[file] |= entries
            continue
        for slice_ in frontend.slices:
            for file, entries in _frontend_entries(slice_).items():
                maps[file] |= entries
        for host in frontend.fenced:
            maps["hosts.map"][f"{frontend.name}|{host}"] = host
        for host in frontend.hosts if frontend.passes_tls_through else ():
            if f"{frontend.name}|{wildcard_of(host)}" in maps["sni.map"]:
                maps["sni.map"].setdefault(f"{frontend.name}|{host}", "ends-here")
    # HAProxy knows a map only if a section names it.
    optional = ("checks.map", "sni.map", *(() if maps["listeners.map"] else GATEWAY_MAPS))
    return {file: entries for file, entries in maps.items() if entries or file not in optional}


def map_text(header: str, entries: Mapping[str, str]) -> str:
    return header + "".join([f"{key} {entries[key]}\n" for key in sorted(entries)])


@once_for_each
def _frontend_entries(frontend: Frontend) -> dict[str, dict[str, str]]:
    maps: dict[str, dict[str, str]] = {}
    if frontend.protocol == "udp" or only_backend(frontend):
        return maps
    for rule in frontend.targets.values():
        for file, key, value in _rule_entries(rule):
            maps.setdefault(file, {})[key] = value
    for file, key, value in ordered_entries(frontend):
        maps.setdefault(file, {})[key] = value
    return maps


@once_for_each
def _rule_entries(rule: MergedRule) -> list[Entry]:
    value, entries = rule_value(rule), choice_entries(rule)
    entries += [("shares.map", f"0|{login.name};", login.name) for login in rule.logins]
    entries += [("shares.map", f"0|{pages.name};", pages.name) for pages in rule.pages]
    host, match, path, when = rule.key
    site = f"{rule.frontend}|{host or '*'}"
    if match == "passthrough":
        return [*entries, ("sni.map", site, value)]
    # No host holds a ":", so no Host header can pose as the start of a path.
    start = f"any|{rule.frontend}|" if match == "fallback" else f"{site}:{start_of(match, path, rule.partial)}"
    entries += [] if when else [("paths.map", start, value)]
    if host and rule.key.takes_host:
        entries.append(("hosts.map", site, host))
    if rule.guarded:
        entries.append(("guards.map", site, "guarded"))
    return entries
