"""The map entries of hosts whose rules must be tried in order: a Gateway's, and an Ingress's with richer matches."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from exporter.haproxy.backends import digest
from exporter.haproxy.gateways import GatewayFrontend
from exporter.haproxy.memo import once_for_each
from exporter.haproxy.shares import Entry, answer_of, choice_entries, rule_value
from exporter.haproxy.table import Frontend, MergedRule
from exporter.model.features import StripPrefix
from exporter.model.match import Request, RuleKey, gateway_precedence, gateway_sites_for, is_wildcard, meets, start_of
from exporter.model.route import Conditions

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
