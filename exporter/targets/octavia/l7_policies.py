"""Octavia's L7 policies, for the hosts and paths of one listener.

Octavia stores policies in the order in which they arrive, and a policy is live from its first rule. So order decides
nothing here: no two policies match the same request. With `/` and `/api` on one host, the policies are

    host AND path under /api            -> api
    host AND NOT path under /api        -> web

A new policy arrives last, so while it is incomplete it sees only requests that no other takes. The NOT rule waits for
it, and then moves the traffic in one step. A policy's rules are deleted with it, in one step too.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from exporter.model.resources import Resource
from exporter.model.routes import Rule
from exporter.targets.cloud.assembly import Assembly, digest
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.host_tables import PathTable, covers, wildcard_of
from exporter.targets.octavia.octavia_pools import FilledPool

POLICY = "openstack:loadbalancer/l7PolicyV2:L7PolicyV2"
RULE = "openstack:loadbalancer/l7RuleV2:L7RuleV2"

MOST_CHARACTERS = 255  # of a rule's value
_NOT_RULES = 24  # for paths, and as many for hosts: a policy takes 50 rules
_FORMS = {"HOST_NAME": "^({})[.]?(:[0-9]+)?$", "PATH": "^({})"}


def host_pattern(host: str) -> str:
    return "[^.]+" + _literal(host[1:]) if host.startswith("*") else _literal(host)


def path_pattern(rule: Rule) -> str:
    return _literal(rule.path) + ("$" if rule.match == "exact" else "(/|$)")


def rule_value(kind: str, patterns: Sequence[str]) -> str:
    return _FORMS[kind].format("|".join(patterns))


def _literal(text: str) -> str:
    """Octavia puts the value into HAProxy's file unquoted, after escaping ' and & as HTML."""
    bracketed = re.sub(r"[][.$*+()]", lambda found: f"[{found[0]}]", text)
    return re.sub("['&]", lambda found: f"\\x{ord(found[0]):02x}", bracketed)


@dataclass(eq=False)
class _Policy:
    host: str | None
    path: Rule | None  # None: the rest of the host's paths
    branch: Branch | None
    # What it must not match, by type of rule: each pattern, and the policies that take those requests.
    unless: dict[str, dict[str, list["_Policy"]]]
    resource: Resource | None = None
    matching: list[Resource] = field(default_factory=list)  # its host and path rules

    @property
    def name(self) -> str:
        host = (self.host or "*").replace("*", "@")  # Pulumi reads a * in a name as a pattern
        return f"{host}/{digest(self.path.match, self.path.path) if self.path else 'rest'}"

    @property
    def forbids(self) -> bool:
        return bool(self.branch and (self.branch.rule.blocked or self.branch.redirects))


def _policies(tables: Mapping[str | None, PathTable]) -> list[_Policy]:
    """`tables` come with the most specific host first."""
    by_host: dict[str, list[_Policy]] = {}
    under: dict[str, list[str]] = {}
    for host, table in tables.items():
        hosts = {host_pattern(each): by_host[each] for each in (by_host if host is None else under.get(host, ()))}
        paths: list[tuple[Branch, _Policy]] = []
        for branch in table.paths:
            narrower = {path_pattern(each.rule): [policy] for each, policy in paths if covers(branch, each)}
            paths.append((branch, _Policy(host, branch.rule, branch, {"PATH": narrower, "HOST_NAME": hosts})))
        own = by_host[host or ""] = [policy for _, policy in paths]
        if host:
            narrower = {path_pattern(each.rule): [policy] for each, policy in paths}
            own.append(_Policy(host, None, table.rest, {"PATH": narrower, "HOST_NAME": hosts}))
            under.setdefault(wildcard_of(host), []).extend([] if host.startswith("*") else [host])
    return [policy for own in by_host.values() for policy in own]


@dataclass(frozen=True)
class PolicyMaker:
    assembly: Assembly
    name: str
    listener: Resource
    default: FilledPool  # the listener's, which takes the rest of the paths of unknown hosts
    pool_of: Callable[[Branch | None], FilledPool]
    https_port: int | None  # None: there is nothing to redirect to

    def add_all(self, tables: Mapping[str | None, PathTable]) -> None:
        policies = _policies(tables)
        exclusions = {each: self._exclusions(each) for each in policies}
        # An incomplete policy must not let in what another forbids, so those are complete before the others start.
        gate: list[Resource] = []
        for policy in sorted(policies, key=lambda each: not each.forbids):
            self._add_policy(policy, gate)
            gate = policy.matching[-1:] if policy.forbids else gate
        for policy in (each for each in policies if each.resource):
            for kind, number, patterns in exclusions[policy]:
                takers = [rule for each in patterns for taker in policy.unless[kind][each] for rule in taker.matching]
                self._add_rule(policy, f"not-{kind[:4].lower()}-{number}", kind, patterns, takers, invert=True)

    def _exclusions(self, policy: _Policy) -> list[tuple[str, int, list[str]]]:
        """A policy that cannot leave out all that it must leads nowhere."""
        spread = {kind: _spread(kind, list(patterns)) for kind, patterns in policy.unless.items()}
        if None in spread.values() and policy.branch:
            self.assembly.findings.error(
                self.assembly.owner_of(policy.branch.route),
                f"{policy.host or 'any host'} at {policy.path.path if policy.path else '/'} answers 503: more paths or "
                "hosts lie under it than one Octavia policy can leave out; move some to another balancer",
            )
            policy.branch = None
        return [(kind, *bucket) for kind, buckets in spread.items() for bucket in sorted((buckets or {}).items())]

    def _add_policy(self, policy: _Policy, gate: list[Resource]) -> None:
        pool = self.pool_of(policy.branch)
        if pool == self.default and not policy.path and not policy.forbids:
            return
        name = f"{self.name}/{policy.name}"
        action = self._redirect(policy.host, policy.branch)
        inputs: dict[str, Any] = {"name": self.assembly.cloud_name(name, 255), "listenerId": self.listener.output()}
        inputs |= action or {"action": "REDIRECT_TO_POOL", "redirectPoolId": pool.pool.output()}
        policy.resource = self.assembly.add(
            POLICY, name, inputs, [*pool.contents, *gate], deleted_with=self.listener.id
        )
        if policy.host:
            policy.matching.append(self._add_rule(policy, "host", "HOST_NAME", [host_pattern(policy.host)]))
        if policy.path:
            policy.matching.append(self._add_rule(policy, "path", "PATH", [path_pattern(policy.path)]))

    def _add_rule(
        self,
        policy: _Policy,
        label: str,
        kind: str,
        patterns: Sequence[str],
        after: Sequence[Resource] = (),
        invert: bool = False,
    ) -> Resource:
        assert policy.resource
        inputs: dict[str, Any] = {"l7policyId": policy.resource.output(), "type": kind, "compareType": "REGEX"}
        inputs |= {"value": rule_value(kind, patterns), "invert": invert}
        name = f"{self.name}/{policy.name}/{label}"
        return self.assembly.add(RULE, name, inputs, [*policy.matching, *after], deleted_with=policy.resource.id)

    def _redirect(self, host: str | None, branch: Branch | None) -> dict[str, Any]:
        if not (branch and branch.redirects and self.https_port and host and not host.startswith("*")):
            return {}
        prefix = f"https://{host}" + ("" if self.https_port == 443 else f":{self.https_port}")
        return {"action": "REDIRECT_PREFIX", "redirectPrefix": prefix, "redirectHttpCode": 308}


def _spread(kind: str, patterns: Sequence[str]) -> dict[int, list[str]] | None:
    """A pattern's digest picks its rule, so one more changes one rule. None if they do not fit."""
    buckets: dict[int, list[str]] = {}
    for pattern in sorted(patterns):
        start = int(digest(pattern), 16)
        for number in ((start + step) % _NOT_RULES for step in range(_NOT_RULES)):
            if len(rule_value(kind, [*buckets.get(number, ()), pattern])) <= MOST_CHARACTERS:
                buckets.setdefault(number, []).append(pattern)
                break
        else:
            return None
    return buckets
