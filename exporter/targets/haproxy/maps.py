"""The map files that take a request to its rule, and a rule to one cluster's backend.

All that differs between rules is data in these files, so the agent can change it while HAProxy runs, and the work for
a request is the same however many hosts, paths and clusters there are.
"""

from collections.abc import Iterable, Mapping

from exporter.targets.haproxy.escaping import digest
from exporter.targets.haproxy.memo import once_for_each
from exporter.targets.haproxy.merged import Frontend, MergedRule, takes_host, wildcard_of

# In the order in which new entries can be added without a request ever finding half a rule.
HEADERS = {
    "checks.map": "# BACKEND, then the Host header of its health checks.\n",
    "shares.map": (
        "# SLOT|CHOICE; then a backend, or else two backends and the first one's odds in 10,000.\n"
        "# all|CHOICE; then every backend and its weight, for when a slot's backend has no healthy server.\n"
    ),
    "guards.map": "# FRONTEND|HOST, for each host whose rules do not all admit the same clients.\n",
    "paths.map": (
        "# FRONTEND|HOST:/PATH/ (and ? if exact), or any|FRONTEND|. The longest key that starts a request's own wins.\n"
        "# Then CHOICE;SLOTS;OBJECT;how to draw one of those slots in shares.map.\n"
    ),
    "hosts.map": "# FRONTEND|HOST, for each host that has rules.\n",
    "sni.map": "# FRONTEND|HOST, then a rule as in paths.map if its TLS is passed through.\n",
}
_ODDS = 10_000

FORBIDDEN = "answer:403"
CLOSED = "answer:closed"

Entry = tuple[str, str, str]  # a file, a key and a value


def redirect_backend(port: int) -> str:
    return f"answer:https:{port}"


def answer_of(rule: MergedRule) -> str | None:
    """The backend that answers in the place of the rule's own, if any."""
    if rule.blocked:
        return FORBIDDEN if rule.parts[0].mode == "http" else CLOSED
    return redirect_backend(rule.redirect_port) if rule.redirect_port else None


def only_backend(frontend: Frontend) -> str | None:
    """Where a TCP frontend sends everything, if it has no choice to make."""
    if frontend.protocol != "tcp":
        return None
    (rule,) = frontend.targets.values()
    return answer_of(rule) or (rule.parts[0].name if len(rule.every_part) == 1 else None)


def maps_of(frontends: Iterable[Frontend], check_hosts: dict[str, str]) -> dict[str, dict[str, str]]:
    maps: dict[str, dict[str, str]] = {file: {} for file in HEADERS} | {"checks.map": check_hosts}
    for frontend in frontends:
        for each in frontend.slices:
            for file, entries in _frontend_entries(each).items():
                maps[file] |= entries
        for host in frontend.hosts if frontend.passes_tls_through else ():
            if f"{frontend.name}|{wildcard_of(host)}" in maps["sni.map"]:
                maps["sni.map"].setdefault(f"{frontend.name}|{host}", "ends-here")
    # HAProxy knows a map only if a section names it.
    return {file: entries for file, entries in maps.items() if entries or file not in ("checks.map", "sni.map")}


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
    return maps


def rule_value(rule: MergedRule) -> str:
    choice, slots, _ = _choice(rule)
    return f"{choice};{slots};{rule.parts[0].source.route.object};{_drawn_by(rule)}"


@once_for_each
def _rule_entries(rule: MergedRule) -> list[Entry]:
    value, entries = rule_value(rule), list(_choice(rule)[2])
    host, match, path = rule.key
    site = f"{rule.frontend}|{host or '*'}"
    if match == "passthrough":
        return [*entries, ("sni.map", site, value)]
    # A request's key ends in its path and "/?". No path holds a "?", so only an exact rule reaches that end.
    # No host holds a ":", so no Host header can pose as the start of a path.
    keys = {"exact": f"{site}:{path}/?", "prefix": f"{site}:{path}/", "default": f"{site}:"}
    entries.append(("paths.map", keys.get(match, f"any|{rule.frontend}|"), value))
    if host and takes_host(rule.key):
        entries.append(("hosts.map", site, host))
    if rule.guarded:
        entries.append(("guards.map", site, "guarded"))
    return entries


def _drawn_by(rule: MergedRule) -> str:
    backends = [part.wanted for part in (*rule.weights, *rule.shares)]
    if rule.parts[0].mode == "http" and any(backend.cookie for backend in backends):
        return "by-cookie"
    return "by-client" if any(backend.affinity for backend in backends) else "random"


@once_for_each
def _choice(rule: MergedRule) -> tuple[str, int, list[Entry]]:
    """Its name, its number of slots, and its entries. Rules that divide their traffic alike share one."""
    shares = [(part.name, share) for part, share in rule.shares.items()]
    reserves = [(part.name, weight) for part, weight in rule.weights.items()]
    if only := answer_of(rule) or (len(dict(shares + reserves)) == 1 and shares[0][0]):
        return only, 1, [("shares.map", f"0|{only};", only)]
    everyone = ";".join(f"{name};{weight}" for name, weight in reserves)
    slots = slots_for(shares)
    choice = digest(everyone, *slots)
    entries = [("shares.map", f"{number}|{choice};", slot) for number, slot in enumerate(slots)]
    return choice, len(slots), [*entries, ("shares.map", f"all|{choice};", everyone)]


def slots_for(shares: list[tuple[str, int]]) -> list[str]:
    """Walker's alias method: one equally likely slot for each backend, each divided between two backends at most.

    The shares a=3, b=1 give the slots "a" and "b;a;5000".
    """
    slot_size = sum(share for _, share in shares)
    names = [name for name, _ in shares]
    left = [share * len(shares) for _, share in shares]
    slots = list(names)
    small = [place for place, size in enumerate(left) if size < slot_size]
    large = [place for place, size in enumerate(left) if size > slot_size]
    while small:
        taker, giver = small.pop(), large.pop()
        slots[taker] = f"{names[taker]};{names[giver]};{left[taker] * _ODDS // slot_size}"
        left[giver] -= slot_size - left[taker]
        if left[giver] != slot_size:
            (small if left[giver] < slot_size else large).append(giver)
    return slots
