"""The map files that take a request to its rule, and a rule to one cluster's backend.

All that differs between rules is data in these files, so the agent can change it while HAProxy runs, and the work for
a request is the same however many hosts, paths and clusters there are.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from exporter.haproxy.backends import digest
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.memo import once_for_each
from exporter.haproxy.table import Frontend, MergedRule
from exporter.model.features import StripPrefix
from exporter.model.match import (
    Request,
    RuleKey,
    gateway_precedence,
    gateway_sites_for,
    is_wildcard,
    meets,
    start_of,
    wildcard_of,
)
from exporter.model.route import Conditions

# From a rule to one of its backends.


_ODDS = 10_000

FORBIDDEN = "answer:403"
CLOSED = "answer:closed"
REDIRECT = "answer:https"
UNAVAILABLE = "answer:503"

Entry = tuple[str, str, str]  # a file, a key and a value


def answer_of(rule: MergedRule) -> str | None:
    """The backend that answers in the place of the rule's own, if any."""
    if rule.blocked:
        return FORBIDDEN if rule.parts[0].mode == "http" else CLOSED
    return REDIRECT if rule.redirect_port else None


def rule_value(rule: MergedRule) -> str:
    choice, slots, _ = _choice(rule)
    return f"{choice};{slots};{rule.parts[0].source.route.object};{_drawn_by(rule)}"


def choice_entries(rule: MergedRule) -> list[Entry]:
    entries = list(_choice(rule)[2])
    if not answer_of(rule) and (quiet := max(part.quiet_client_seconds for part in rule.shares or rule.parts)):
        entries.append(("shares.map", f"quiet|{_choice(rule)[0]};", str(1000 * quiet)))
    return entries


def _drawn_by(rule: MergedRule) -> str:
    backends = [part.wanted for part in (*rule.weights, *rule.shares)]
    if rule.parts[0].mode == "http" and any(backend.cookie for backend in backends):
        names = dict.fromkeys(backend.cookie.name for backend in backends if backend.cookie)
        return f"{''.join(f'{name},' for name in names)};by-cookie"
    return "by-client" if any(backend.affinity for backend in backends) else "random"


@once_for_each
def _choice(rule: MergedRule) -> tuple[str, int, list[Entry]]:
    """Its name, its number of slots, and its entries. Rules that divide their traffic alike share one."""
    shares = [(part.name, share) for part, share in rule.shares.items()]
    reserves = [(part.name, weight) for part, weight in rule.weights.items()]
    if rule.refuses_unserved_shares:
        reserves = [(UNAVAILABLE if rule.parts[0].mode == "http" else CLOSED, 1)]
    standby = [rule.standby.name] if rule.standby else []
    if only := answer_of(rule) or (len(dict(shares + reserves)) == 1 and not standby and shares[0][0]):
        choice = f"{only}:{rule.redirect_port}" if only == REDIRECT else only  # The backend reads the port there.
        return choice, 1, [("shares.map", f"0|{choice};", only)]
    everyone = ";".join(f"{name};{weight}" for name, weight in reserves)
    slots = slots_for(shares)
    choice = digest(everyone, *slots, *(f"standby {name}" for name in standby))
    entries = [("shares.map", f"{number}|{choice};", slot) for number, slot in enumerate(slots)]
    entries += [("shares.map", f"standby|{choice};", name) for name in standby]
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


# Hosts whose rules must be tried in order: a Gateway's, and an Ingress's with richer matches.


# A request whose best rule has no conditions finds it in paths.map, like any other. Otherwise that entry names the
# lists of the rules that the request could meet, which `gateway.lua` walks. A list is named by its digest, so it never
# changes: a new one is complete before any entry names it.

GATEWAY_MAPS = ("conditions.map", "listeners.map")


def gateway_entries(frontend: GatewayFrontend) -> Iterator[dict[str, dict[str, str]]]:
    yield from map(_slice_entries, frontend.divided)
    yield {"listeners.map": _listener_entries(frontend)}


@once_for_each
def _listener_entries(frontend: GatewayFrontend) -> dict[str, str]:
    """HAProxy finds the longest prefix, so a wildcard's labels are reversed. Its key would also match its apex."""
    with_rules = frozenset[str | None]().union(*map(_broad_sites, frontend.divided))
    wildcards = sorted(name for name in {*with_rules, *frontend.listeners} if name and is_wildcard(name))
    exact = {name for name in frontend.listeners if name and not is_wildcard(name)}
    exact |= {wildcard.removeprefix("*.") for wildcard in wildcards}

    def value(host: str | None) -> str:
        sites = gateway_sites_for(frontend.listeners, host)
        if not sites:
            return "?;closed"
        broader = (site or "*" for site in sites if site in with_rules)
        return ";".join([sites[-1] or "*", frontend.listeners[sites[-1]].mode, *broader])

    entries = {f"{frontend.name}|={host}:": value(host) for host in sorted(exact)}
    for wildcard in wildcards:
        reversed_labels = "".join(f"{label}." for label in reversed(wildcard.split(".")[1:]))
        entries[f"{frontend.name}|~{reversed_labels}"] = value(wildcard)
    return entries | {f"{frontend.name}|~": value(None)}


@once_for_each
def _broad_sites(slice_: Frontend) -> frozenset[str | None]:
    return frozenset(key.host for key in slice_.targets if key.host is None or is_wildcard(key.host))


@once_for_each
def _slice_entries(slice_: Frontend) -> dict[str, dict[str, str]]:
    ordered_hosts = {key.host for key in slice_.targets if key.when}
    ordered: dict[str | None, list[MergedRule]] = {}
    entries: list[Entry] = []
    for key, rule in slice_.targets.items():
        entries += _own_entries(rule)
        if key.host in ordered_hosts:
            ordered.setdefault(key.host, []).append(rule)
    # These replace the plain entries of the same paths.
    entries += (entry for rules in ordered.values() for entry in _ordered_entries(rules))
    maps: dict[str, dict[str, str]] = {}
    for file, name, value in entries:
        maps.setdefault(file, {})[name] = value
    return maps


def _site(rule: MergedRule) -> str:
    return f"{rule.frontend}|{rule.key.host or '*'}"


@once_for_each
def _own_entries(rule: MergedRule) -> list[Entry]:
    key, entries = rule.key, list(choice_entries(rule))
    entries += [("shares.map", f"0|{mirror.name};", mirror.name) for mirror in rule.mirrors]
    if key.when:
        entries += [("conditions.map", digest(condition), condition) for condition in conditions_of(key)]
    else:
        start = "tls" if key.match == "passthrough" else start_of(key.match, key.path, False)
        entries.append(("paths.map", f"{_site(rule)}:{start}", rule_value(rule)))
    return [*entries, ("guards.map", _site(rule), "guarded")] if rule.guarded else entries


def conditions_of(key: RuleKey) -> list[str]:
    """Each is SUBJECT:NAME:TEST:VALUE, with a tenant's text in hexadecimal. The cheapest come first."""
    if not (when := key.when):
        return []
    conditions = [("method", "", "equals", when.method)] if when.method else []
    conditions += [("header", h.name.lower(), "regex" if h.regex else "equals", h.value) for h in when.headers]
    conditions += [("query", q.name, "regex" if q.regex else "equals", q.value) for q in when.query]
    conditions += [("cookie", c.name, "regex" if c.regex else "equals", c.value) for c in when.cookies]
    if when.path_regex and key.match == "prefix":
        conditions.append(("path", "", "under", key.path))
    if when.path_regex:
        conditions.append(("path", "", "regex", when.path_regex))
    conditions.sort(key=lambda condition: condition[2] == "regex")
    return [
        f"{subject}:{name.encode().hex()}:{test}:{value.encode().hex()}" for subject, name, test, value in conditions
    ]


def _group_of(rule: MergedRule) -> tuple[str, str]:
    key = rule.key
    return ("regex", "") if key.match == "prefix" and key.when and key.when.path_regex else (key.match, key.path)


def _ordered_entries(rules: list[MergedRule]) -> Iterator[Entry]:
    """For one host. Each of its paths leads to that path's own list, and to those of the paths that cover it."""
    rules = sorted(sorted(rules, key=lambda rule: (gateway_precedence(rule.key), rule.rank)), key=_group_of)
    groups = {place: _up_to_plain(group) for place, group in groupby(rules, _group_of)}
    names, owners_of = {}, {}
    for place, group in groups.items():
        items = [f"{','.join(map(digest, conditions_of(rule.key)))}|{rule_value(rule)}" for rule in group]
        names[place] = f"{digest(*items)}x{len(items)}"
        owners_of[place] = {answer_of(rule) or rule.parts[0].source.route.object for rule in group}
        yield from (("conditions.map", f"{names[place]}|{number}", item) for number, item in enumerate(items, 1))

    for match, path in {("prefix", "") if place[0] == "regex" else place for place in groups}:
        covering = [("prefix", path[:end]) for end in range(len(path), -1, -1) if path[end : end + 1] in ("", "/")]
        tried = [("exact", path)] * (match == "exact") + [("regex", ""), *covering]
        lists = []
        for place in filter(groups.__contains__, tried):
            lists.append(place)
            if not groups[place][-1].key.when:
                break
        best = groups[lists[0]][0]
        # Where a plain entry has its object, this changes whenever who may answer does.
        owners = digest(*sorted({owner for place in lists for owner in owners_of[place]}))
        value = f"?{','.join(names[place] for place in lists)};0;{owners}" if best.key.when else rule_value(best)
        yield "paths.map", f"{_site(best)}:{start_of(match, path, False)}", value


def _up_to_plain(rules: Iterable[MergedRule]) -> Sequence[MergedRule]:
    """No request gets past a rule without conditions."""
    kept = []
    for rule in rules:
        kept.append(rule)
        if not rule.key.when:
            break
    return kept


# The order of an Ingress host's rules, where some have a regular expression or a canary that a request can ask for.
#
# As in ingress-nginx, the longest path as it is written comes first. But an exact path always wins, a regular
# expression takes nothing from another namespace's paths, and it takes from a more restricted rule only what it names
# within that rule's path. Only the paths that such a rule could match get a list; the rest stay plain map entries.
#
# A restricted path that holds in any letter case gets lists only where a request departs from its case: at /A, /aP and
# /apP for /app.

_STRIPPED_ENDING = len("(/|$)(.*)")
_LONGEST_DEPARTURE = 32  # or else a path would cost the square of its length


class Step(NamedTuple):
    conditions: tuple[Conditions, ...]
    rule: MergedRule


Order = Mapping[str, Sequence[Step]]  # by the start of a path, as in paths.map


@once_for_each
def needs_lua(slice_: Frontend) -> bool:
    return any(_needs_order(rule) or rule.pages for rule in slice_.targets.values())


@once_for_each
def orders_in(slice_: Frontend) -> dict[str | None, Order]:
    """For each host that needs one."""
    hosts = {key.host for key, rule in slice_.targets.items() if _needs_order(rule)}
    by_host: dict[str | None, list[MergedRule]] = {}
    for key, rule in slice_.targets.items() if hosts else ():
        if key.host in hosts and key.match in ("exact", "prefix", "default"):
            by_host.setdefault(key.host, []).append(rule)
    return {host: _order_of(rules) for host, rules in by_host.items()}


def ordered_rule(frontend: Frontend, host: str | None, request: Request, plain: MergedRule | None) -> MergedRule | None:
    """The rule for a request that has picked `host`. `plain` is the one that it would meet without the lists."""
    order = next((orders[host] for orders in map(orders_in, frontend.slices) if host in orders), {})
    start = _longest(order, f"{request.path}/?")
    for conditions, rule in order[start] if start is not None else ():
        if all(meets(request, RuleKey(None, "default", when=when)) for when in conditions):
            return rule
    return plain


def ordered_entries(slice_: Frontend) -> Iterator[Entry]:
    """They replace the plain entries of the same paths."""
    for host, order in orders_in(slice_).items():
        listed: set[str] = set()
        for start, steps in order.items():
            key = f"{slice_.name}|{host or '*'}:{start}"
            if not steps[0].conditions:
                yield "paths.map", key, rule_value(steps[0].rule)
                continue
            # The last step differs from path to path, and those before it seldom do.
            names = []
            for group in filter(None, (steps[:-1], steps[-1:])):
                items = [_item(step) for step in group]
                names.append(f"{digest(*items)}x{len(items)}")
                if names[-1] not in listed:
                    listed.add(names[-1])
                    yield from (("conditions.map", f"{names[-1]}|{at}", item) for at, item in enumerate(items, 1))
                    yield from (entry for step in group for entry in _step_entries(step))
            owners = digest(*sorted({answer_of(rule) or rule.parts[0].source.route.object for _, rule in steps}))
            yield "paths.map", key, f"?{','.join(names)};0;{owners}"


def _needs_order(rule: MergedRule) -> bool:
    return bool(rule.key.when or rule.steering) or _guards_other_cases(rule)


def _guards_other_cases(rule: MergedRule) -> bool:
    return rule.any_case and rule.guarded and not rule.exclusive


def _tests(step: Step) -> list[str]:
    return [test for when in step.conditions for test in conditions_of(RuleKey(None, "default", when=when))]


def _item(step: Step) -> str:
    return f"{','.join(map(digest, _tests(step)))}|{rule_value(step.rule)}"


def _step_entries(step: Step) -> list[Entry]:
    return [*choice_entries(step.rule), *(("conditions.map", digest(test), test) for test in _tests(step))]


def _order_of(rules: list[MergedRule]) -> Order:
    plain = {_start(rule): rule for rule in rules if not rule.key.when}
    patterns = _ranked([rule for rule in rules if rule.key.when])
    holders = {_start(rule): rule for rule in patterns} | plain
    steps = {rule: _steps(rule) for rule in rules}
    order = {}
    for start in {"", *holders}:
        usual_start, held = _longest(plain, start), _longest(holders, start)
        usual = plain[usual_start] if usual_start is not None else None
        rivals = [
            rule
            for rule in patterns
            if _may_overlap(_start(rule), start)
            and (held is None or _namespace(rule) == _namespace(holders[held]))
            and (usual is None or _outranks(rule, usual))
        ]
        if rivals or usual:
            order[start] = [step for rule in (*rivals, usual) if rule for step in steps[rule]]
    return order | _other_cases(order, plain, holders)


def _other_cases(
    order: Order, plain: Mapping[str, MergedRule], holders: Mapping[str, MergedRule]
) -> dict[str, list[Step]]:
    """The lists by which /ADMIN meets what /admin meets, unless a path as long or another namespace's has it."""
    departing: dict[str, list[str]] = {}
    respelt: dict[str, list[Step]] = {}
    for own, rule in plain.items():
        if _guards_other_cases(rule):
            when = _in_any_case(rule)
            respelt[own] = [Step((when, *step.conditions), step.rule) for step in order[own]]
            for departure in _departures(own):
                departing.setdefault(departure, []).append(own)
    lists = {}
    for start in {*order, *departing} if departing else ():
        usual, held, listed = _longest(plain, start), _longest(holders, start), _longest(order, start)
        tenants = {_namespace(holders[other]) for other in (usual, held) if other is not None}
        missed = [
            own
            for end in range(min(len(start), _LONGEST_DEPARTURE) + 1)
            for own in departing.get(start[:end], ())
            if len(own) > len(usual or "") and _may_overlap(own, start)
            if not tenants or _namespace(plain[own]) in tenants
        ]
        if missed:
            first = [step for own in sorted(missed, key=lambda own: (-len(own), own)) for step in respelt[own]]
            lists[start] = [*first, *(order[listed] if listed is not None else ())]
    return lists


def _departures(start: str) -> Iterator[str]:
    """Each spelling of `start` in another letter case begins with one of these."""
    for at, character in enumerate(start[:_LONGEST_DEPARTURE]):
        if character.isalpha():
            yield start[:at] + character.swapcase()
    if len(start) > _LONGEST_DEPARTURE:
        yield start[:_LONGEST_DEPARTURE]


def _in_any_case(rule: MergedRule) -> Conditions:
    rest = "" if rule.key.match == "exact" else ".*" if rule.partial else "(?:/.*)?"
    # Unchecked, since a path may be longer than a tenant's expression.
    return Conditions.model_construct(path_regex=f"(?i){re.escape(rule.key.path)}{rest}")


def _steps(rule: MergedRule) -> list[Step]:
    own = (rule.key.when,) if rule.key.when else ()
    steered = []
    for choice in () if answer_of(rule) else rule.steering:
        canaries = {part: (canary, 100) for part, (canary, _) in rule.canaries.items() if choice.to_canary}
        steered.append(Step((*own, choice.when), replace(rule, canaries=canaries)))
    return [*steered, Step(own, rule)]


def _ranked(patterns: list[MergedRule]) -> list[MergedRule]:
    """The longest first, but each after the restricted ones that it may not take from."""
    longest_first = sorted(patterns, key=lambda rule: (_length(rule), str(rule.key.when)), reverse=True)
    restricted = sorted((rule for rule in longest_first if _guard(rule)), key=lambda rule: -len(_guard(rule)))
    ranked: dict[MergedRule, None] = {}
    for rule in longest_first:
        ranked |= dict.fromkeys(other for other in restricted if other not in ranked and _is_shielded(other, rule))
        ranked.setdefault(rule)
    return list(ranked)


def _outranks(pattern: MergedRule, plain: MergedRule) -> bool:
    if plain.key.match == "exact" or plain.key.is_challenge or _is_shielded(plain, pattern):
        return False
    is_carved_out = _namespace(plain) != _namespace(pattern)
    return is_carved_out or plain.key.match == "default" or _length(pattern) > _length(plain)


def _is_shielded(rule: MergedRule, pattern: MergedRule) -> bool:
    """Whether the pattern would take the rule's requests past its restrictions, without naming a place within it."""
    if pattern.blocked or _guard(rule) <= _guard(pattern):
        return False
    is_within = _start(pattern).startswith(_start(rule))
    return not is_within or bool(rule.key.when and _start(pattern) == _start(rule))


def _guard(rule: MergedRule) -> frozenset[str]:
    return rule.parts[0].restrictions | {"closed"} if rule.blocked else rule.parts[0].restrictions


def _length(rule: MergedRule) -> int:
    return rule.rule.written or len(rule.rule.path) + _STRIPPED_ENDING * rule.rule.has(StripPrefix)


def _start(rule: MergedRule) -> str:
    return start_of(rule.key.match, rule.key.path, rule.partial)


def _namespace(rule: MergedRule) -> str:
    return rule.parts[0].source.route.namespace


def _may_overlap(one: str, other: str) -> bool:
    return one.lower().startswith(other.lower()) or other.lower().startswith(one.lower())


def _longest(starts: Mapping[str, object], text: str) -> str | None:
    return next((text[:end] for end in range(len(text), -1, -1) if text[:end] in starts), None)


# The files, and the entries of plain hosts and paths.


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
