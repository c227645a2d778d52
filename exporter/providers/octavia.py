"""OpenStack Octavia: one load balancer for the hosts that share an address, and one for each other address."""

import ipaddress
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from exporter.frozen import frozen
from exporter.model.features import Effect, Feature, Objection, Support
from exporter.model.findings import quoted
from exporter.model.match import covers, wildcard_of
from exporter.model.resources import OutputOf, Precondition, Resource
from exporter.model.route import Backend, HealthCheck, Protocol, Route, Rule
from exporter.model.setting_types import Number, Section, Text, matching, one_or_many
from exporter.model.settings import Balancer
from exporter.model.targets import CLOUD_ADDRESS, BalancerPlan, Limit, Use
from exporter.providers.base import (
    SHARED,
    Assembly,
    Branch,
    CloudSite,
    CloudTarget,
    Entrance,
    Quotas,
    close_unredirected,
    digest,
    quotas_among,
    servers_of,
    sites_of,
    some_of,
    unusable_checks,
    usable_check,
    without_https,
)
from exporter.providers.host_tables import CLIMBING, HostTables, PathTable, host_tables

_MOST_CHARACTERS = 255  # of a rule's value, by octavia/api/v2/types/l7rule.py
_MOST_RULES = 50  # of a policy, by MAX_L7RULES_PER_L7POLICY in octavia/common/constants.py
_MOST_WEIGHT = 256  # by MAX_WEIGHT there

_PROJECT = "openstack loadbalancer quota show"  # Octavia has none until the cloud's operator sets them
_BALANCERS = Limit(None, "load balancers", _PROJECT, "loadBalancers")
_LISTENERS = Limit(None, "listeners", _PROJECT, "listeners")
_POOLS = Limit(None, "pools", _PROJECT, "pools")
_POOL_MEMBERS = Limit(None, "members", _PROJECT, "members")

Uuid = Annotated[
    str, matching(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "write its ID, as `openstack` lists it, not its name")
]
SecretUrl = Annotated[str, matching(r"https?://\S+", "write the URL that `openstack secret store` printed")]


class _OctaviaOptions(Section):
    subnet_id: Uuid
    ip_version: Literal[4, 6] = 4  # of that subnet
    floating_network: Text | None = None
    member_subnet_id: Uuid | None = None
    provider: Text | None = None
    flavor_id: Uuid | None = None
    availability_zone: Text | None = None
    certificates: Annotated[tuple[SecretUrl, ...], one_or_many] = ()  # the first is the default
    idle_seconds: Annotated[Number, Field(ge=1, le=86400)] = 3600
    shared_address: bool = True
    quotas: Annotated[Quotas, quotas_among(_BALANCERS, _LISTENERS, _POOLS, _POOL_MEMBERS)] = Field(default={})


# A pool for each backend, with its members and its health monitor.

POOL = "openstack:loadbalancer/pool:Pool"
MEMBERS = "openstack:loadbalancer/members:Members"
MONITOR = "openstack:loadbalancer/monitor:Monitor"

# Octavia writes the path into HAProxy's file with HTML escapes, which garble the rest.
_CHECK_PATHS = re.compile(r"(?!//)[-A-Za-z0-9._~!$()*+,;=:@/?]+")
_DOMAIN = re.compile(r"([a-z0-9]([-a-z0-9]*[a-z0-9])?\.)*[a-z0-9]([-a-z0-9]*[a-z0-9])?")
_LEAST_UDP_DELAY = 3


class _FilledPool(NamedTuple):
    pool: Resource
    contents: tuple[Resource, ...] = ()  # whatever sends traffic to the pool waits for these

    @property
    def parts(self) -> tuple[Resource, ...]:
        return self.pool, *self.contents


@frozen
class _PoolMaker:
    assembly: Assembly
    site: CloudSite
    balancer: Resource

    def nowhere(self) -> _FilledPool:
        """A pool without members, which answers 503."""
        return _FilledPool(self._pool(f"{self.site.name}/nowhere", {"protocol": "HTTP"}))

    def of(self, branch: Branch, listening: Protocol) -> _FilledPool:
        backend = branch.backend
        inputs = {
            "protocol": _protocol(backend, listening),
            "persistence": {"type": "SOURCE_IP"} if backend.affinity else None,
            "tlsEnabled": backend.tls or None,
            "alpnProtocols": ["h2" if backend.http2 else "http/1.1"] if backend.tls else None,
        }
        check = usable_check(backend.check, _CHECK_PATHS)
        members = [
            {
                "address": server.address,
                "protocolPort": server.port,
                "weight": server.weight,
                "monitorPort": None if check.port == server.port else check.port,
                "subnetId": self.assembly.plan.options.member_subnet_id,
            }
            for server in servers_of(backend, self.assembly.plan, _MOST_WEIGHT)
        ]
        # A change of `inputs` needs another pool, and no update takes a member's `monitorPort` away. Under a new name,
        # the pool is filled before the old one goes.
        apart = ["monitorPort"] if any(member["monitorPort"] for member in members) else []
        name = f"{branch.name}/{digest(self.site.name, inputs, *apart, length=6)}"
        pool = self._pool(name, inputs)
        filling = self.assembly.add(MEMBERS, name, {"poolId": pool.output(), "members": members}, deleted_with=pool.id)
        monitor = {"name": self.assembly.cloud_name(name, 255), "poolId": pool.output()}
        monitor |= _monitor(check, backend, listening)
        # A pool has only one monitor. To remove a Host the provider sends an empty one, which Octavia refuses.
        replacing: dict[str, Any] = {"delete_before_replace": True, "replace_on_changes": ("domainName",)}
        watching = self.assembly.add(MONITOR, name, monitor, [filling], deleted_with=pool.id, **replacing)
        return _FilledPool(pool, (filling, self.assembly.serves(watching, branch.route)))

    def _pool(self, name: str, inputs: dict[str, Any]) -> Resource:
        common = {"name": self.assembly.cloud_name(name, 255), "loadbalancerId": self.balancer.output()}
        return self.assembly.add(POOL, name, common | {"lbMethod": "ROUND_ROBIN"} | inputs)


def _protocol(backend: Backend, listening: Protocol) -> str:
    if listening == "udp":
        return "UDP"
    return "PROXY" if backend.proxy_protocol else "TCP" if listening == "tcp" else "HTTP"


def _monitor(check: HealthCheck, backend: Backend, listening: Protocol) -> dict[str, Any]:
    delay = max(check.interval or 5, _LEAST_UDP_DELAY if listening == "udp" else 1)
    timing = {"delay": delay, "timeout": min(check.timeout or 3, delay), "maxRetries": 2, "maxRetriesDown": 3}
    if not check.path:
        return timing | {"type": "UDP-CONNECT" if listening == "udp" and not check.port else "TCP"}
    domain = check.host and _DOMAIN.fullmatch(check.host.lower().partition(":")[0])
    return timing | {
        "type": "HTTPS" if backend.tls and not check.plain else "HTTP",
        "httpMethod": "GET",
        "urlPath": check.path,
        "expectedCodes": "200-399",
        "httpVersion": "1.1" if domain else None,
        "domainName": domain[0] if domain else None,
    }


# The L7 policies of one listener.
#
# Octavia stores policies in the order in which they arrive, and a policy is live from its first rule. So order decides
# nothing here: no two policies match the same request. With `/` and `/api` on one host, the policies are
#
#     host AND path under /api            -> api
#     host AND NOT path under /api        -> web
#
# A new policy arrives last, so while it is incomplete it sees only requests that no other takes. The NOT rule waits for
# it, and then moves the traffic in one step. A policy's rules are deleted with it, in one step too.
#
# The spellings that would pass a restricted path have policies of their own, which lead nowhere, and which the others
# leave out in the same way.

POLICY = "openstack:loadbalancer/l7PolicyV2:L7PolicyV2"
RULE = "openstack:loadbalancer/l7RuleV2:L7RuleV2"

_MOST_PATH_MATCHES = 950  # about as many detours as fit the rules that one policy has to spare
_NOT_RULES = (_MOST_RULES - 2) // 2  # for paths, and as many for hosts
_FORMS = {"HOST_NAME": "^({})[.]*(:.*)?$", "PATH": "^({})"}
# HAProxy reads `Host: a,b` as two hosts, and a rule holds if either matches. Inverted, this holds only if both do.
_ANOTHER_HOST = "^(?!{}[.]*(:.*)?$)"
# For the patterns of one rule. Other figures would move patterns between rules, and misroute requests meanwhile.
_ROOM = {"HOST_NAME": 237, "PATH": 252}
_WHOLE_SEGMENT = "(/|$)"
_CLIMBING = f".*(?:{CLIMBING})"


def _host_pattern(host: str) -> str:
    return "[^.]+" + _literal(host[1:]) if host.startswith("*") else _literal(host)


def _path_pattern(rule: Rule) -> str:
    return _literal(rule.path) + ("$" if rule.match == "exact" else "" if rule.partial else _WHOLE_SEGMENT)


def _fits(kind: str, patterns: Sequence[str]) -> bool:
    """Whether one rule takes them all."""
    return len("|".join(map(_as_whole, patterns) if kind == "PATH" else patterns)) <= _ROOM[kind]


def _as_whole(pattern: str) -> str:
    """A partial path has the place and the room of its whole segments, so it changes in one step."""
    return pattern if pattern.endswith(("$", _WHOLE_SEGMENT)) else pattern + _WHOLE_SEGMENT


def rule_value(kind: str, patterns: Sequence[str]) -> str:
    return _FORMS[kind].format("|".join(patterns))


def _literal(text: str) -> str:
    """Octavia puts the value into HAProxy's file unquoted, after escaping ' and & as HTML."""
    bracketed = re.sub(r"[][.$*+()]", lambda special: f"[{special[0]}]", text)
    return re.sub("['&]", lambda special: f"\\x{ord(special[0]):02x}", bracketed)


def _any_start(starts: Sequence[str]) -> str:
    """One pattern for sorted texts, which spells out only once what they start with."""
    if not starts[0]:
        return ""
    groups = itertools.groupby(starts, key=lambda text: text[0])
    choices = [_literal(first) + _any_start([text[1:] for text in group]) for first, group in groups]
    return choices[0] if len(choices) == 1 else f"({'|'.join(choices)})"


def _detour_patterns(table: PathTable) -> list[str]:
    groups: list[list[str]] = []
    for start in sorted(table.detours):
        if groups and len(_any_start([*groups[-1], start])) <= _ROOM["PATH"]:
            groups[-1].append(start)
        else:
            groups.append([start])
    return [_any_start(group) for group in groups]


@dataclass(eq=False)
class _Policy:
    host: str | None
    path: Rule | None  # None: the rest of the host's paths
    branch: Branch | None
    # What it must not match, by type of rule: each pattern, and the policies that take those requests.
    unless: dict[str, dict[str, list["_Policy"]]]
    spelling: str = ""  # in place of `path`, a pattern for spellings that are refused
    refusals: list["_Policy"] = field(default_factory=list)  # the policies for spellings that it must not match
    alone: bool = False  # a request that also names another host must not match it
    resource: Resource | None = None
    matching: list[Resource] = field(default_factory=list)  # its host and path rules

    @property
    def name(self) -> str:
        host = (self.host or "*").replace("*", "@")  # Pulumi reads a * in a name as a pattern
        if self.spelling:
            return f"{host}/odd-{digest(self.spelling)}"
        return f"{host}/{digest(self.path.match, self.path.path) if self.path else 'rest'}"

    @property
    def forbids(self) -> bool:
        return bool(self.spelling or (self.branch and not self.branch.forwards))


def _policies(hosts_of_port: HostTables) -> list[_Policy]:
    """The most specific host comes first."""
    by_host: dict[str, list[_Policy]] = {}
    under: dict[str, list[str]] = {}
    for host, table in hosts_of_port.tables.items():
        hosts = {_host_pattern(name): by_host[name] for name in (by_host if host is None else under.get(host, ()))}
        paths: list[tuple[Branch, _Policy]] = []
        for branch in table.paths:
            narrower = {
                _path_pattern(inner.rule): [policy] for inner, policy in paths if covers(branch.rule, inner.rule)
            }
            paths.append((branch, _Policy(host, branch.rule, branch, {"PATH": narrower, "HOST_NAME": hosts})))
        own = by_host[host or ""] = [policy for _, policy in paths]
        if host:
            narrower = {_path_pattern(inner.rule): [policy] for inner, policy in paths}
            own.append(_Policy(host, None, table.rest, {"PATH": narrower, "HOST_NAME": hosts}))
            under.setdefault(wildcard_of(host), []).extend([] if host.startswith("*") else [host])
        for policy in own if host else ():
            policy.alone = bool(policy.branch and hosts_of_port.is_way_around_a_host(policy.branch, host))
        own += _refusals(host, table, own, hosts)
    return [policy for own in by_host.values() for policy in own]


def _refusals(host: str | None, table: PathTable, own: list[_Policy], hosts: dict[str, list[_Policy]]) -> list[_Policy]:
    """The policies for the spellings that a host refuses. Those of its `own` that could match them leave them out."""
    if all(exposed.rule.match == "exact" for exposed in table.exposed):
        return []
    patterns = [_CLIMBING, *_detour_patterns(table)]
    climbing, *detours = (_Policy(host, None, None, {"HOST_NAME": hosts}, pattern) for pattern in patterns)
    passed, starts = set(table.detours.values()), tuple(table.detours)
    for policy in own:
        if (branch := policy.branch) and branch.forwards:
            policy.refusals += [] if branch.rule.match == "exact" else [climbing]
            policy.refusals += detours if branch in passed or branch.rule.path.startswith(starts) else []
    return [climbing, *detours]


@frozen
class _PolicyMaker:
    assembly: Assembly
    name: str
    listener: Resource
    default: _FilledPool  # the listener's, which takes the rest of the paths of unknown hosts
    pool_of: Callable[[Branch | None], _FilledPool]
    https_port: int

    def add_all(self, hosts: HostTables) -> None:
        policies = _policies(hosts)
        exclusions = {planned: self._exclusions(planned) for planned in policies}
        # An incomplete policy must not let in what another forbids, so those are complete before the others start.
        # Only those of its own host and of the hosts under it count, or one refusal would hold up every tenant.
        gates: dict[str | None, list[Resource]] = {}
        for policy in sorted(policies, key=lambda planned: not planned.forbids):
            under = (taker.host for takers in policy.unless["HOST_NAME"].values() for taker in takers[:1])
            waits = gates.get(policy.host, []) + [rule for host in under for rule in gates.get(host, ())]
            self._add_policy(policy, waits, exclusions[policy])
            if policy.forbids:
                gates[policy.host] = policy.matching[-1:]
        for policy in (planned for planned in policies if planned.resource):
            for exclusion in exclusions[policy]:
                self._leave_out(policy, *exclusion)
            for refusal in policy.refusals if policy.branch else ():
                label = f"not-odd-{digest(refusal.spelling)}"
                self._add_rule(policy, label, "PATH", rule_value("PATH", [refusal.spelling]), refusal.matching, True)
            if policy.alone and policy.branch and policy.host:
                value = _ANOTHER_HOST.format(_host_pattern(policy.host))
                self._add_rule(policy, "alone", "HOST_NAME", value, invert=True)

    def _leave_out(self, policy: _Policy, kind: str, number: int, patterns: list[str]) -> Resource:
        takers = [rule for pattern in patterns for taker in policy.unless[kind][pattern] for rule in taker.matching]
        label = f"not-{kind[:4].lower()}-{number}"
        return self._add_rule(policy, label, kind, rule_value(kind, patterns), takers, invert=True)

    def _exclusions(self, policy: _Policy) -> list[tuple[str, int, list[str]]]:
        """A policy that cannot leave out all that it must leads nowhere."""
        spread = {kind: _spread(kind, list(patterns)) for kind, patterns in policy.unless.items()}
        count = policy.alone + len(policy.refusals) + sum(len(buckets or ()) for buckets in spread.values())
        if (None in spread.values() or count > 2 * _NOT_RULES) and policy.branch:
            self.assembly.findings.error(
                self.assembly.owner_of(policy.branch.route),
                f"{policy.host or 'any host'} at {policy.path.path if policy.path else '/'} answers 503: more paths or "
                "hosts lie under it than one Octavia policy can leave out; move some to another balancer",
            )
            policy.branch = None
        return [(kind, *bucket) for kind, buckets in spread.items() for bucket in sorted((buckets or {}).items())]

    def _add_policy(self, policy: _Policy, gate: list[Resource], exclusions: list[tuple[str, int, list[str]]]) -> None:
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
            value = rule_value("HOST_NAME", [_host_pattern(policy.host)])
            policy.matching.append(self._add_rule(policy, "host", "HOST_NAME", value))
        # When a live /api becomes partial, it must not take /api-docs even for a moment.
        may_widen = policy.host and policy.path and policy.path.partial and not policy.forbids
        first = [
            self._leave_out(policy, *exclusion) for exclusion in exclusions if may_widen and exclusion[0] == "PATH"
        ]
        if pattern := _path_pattern(policy.path) if policy.path else policy.spelling:
            policy.matching.append(self._add_rule(policy, "path", "PATH", rule_value("PATH", [pattern]), first))

    def _add_rule(
        self,
        policy: _Policy,
        label: str,
        kind: str,
        value: str,
        after: Sequence[Resource] = (),
        invert: bool = False,
    ) -> Resource:
        assert policy.resource
        inputs: dict[str, Any] = {"l7policyId": policy.resource.output(), "type": kind, "compareType": "REGEX"}
        inputs |= {"value": value, "invert": invert}
        name = f"{self.name}/{policy.name}/{label}"
        # A host's old policies may forbid what its new ones do not yet.
        of_its_host = self.assembly.logical_name(f"{self.name}/{policy.name.partition('/')[0]}")
        options: dict[str, Any] = {"deleted_with": policy.resource.id, "supersedes": (of_its_host,)}
        rule = self.assembly.add(RULE, name, inputs, [*policy.matching, *after], **options)
        return self.assembly.serves(rule, policy.branch.route) if policy.branch else rule

    def _redirect(self, host: str | None, branch: Branch | None) -> dict[str, Any]:
        if not (branch and branch.redirects):
            return {}
        prefix = f"https://{host}" + ("" if self.https_port == 443 else f":{self.https_port}")
        return {"action": "REDIRECT_PREFIX", "redirectPrefix": prefix, "redirectHttpCode": 308}


def _spread(kind: str, patterns: Sequence[str]) -> dict[int, list[str]] | None:
    """A pattern's digest picks its rule, so one more changes one rule. None if they do not fit."""
    buckets: dict[int, list[str]] = {}
    placed_as = {_as_whole(written) if kind == "PATH" else written: written for written in patterns}
    for key, pattern in sorted(placed_as.items()):
        start = int(digest(key), 16)
        for number in ((start + step) % _NOT_RULES for step in range(_NOT_RULES)):
            if _fits(kind, [*buckets.get(number, ()), pattern]):
                buckets.setdefault(number, []).append(pattern)
                break
        else:
            return None
    return buckets


# The load balancers and their addresses. No address that works is given up before the next one does.

LOAD_BALANCER = "openstack:loadbalancer/loadBalancer:LoadBalancer"
FLOATING_IP = "openstack:networking/floatingIp:FloatingIp"
ASSOCIATION = "openstack:networking/floatingIpAssociate:FloatingIpAssociate"
FIND_FLOATING_IP = "openstack:networking/getFloatingIp:getFloatingIp"

_MOVED = "@"  # in the name of a site that has moved to another address on the subnet
# A change of any of these would replace the balancer and lose its address, so they count only for new ones.
_FIXED = ("vipSubnetId", "loadbalancerProvider", "flavorId", "availabilityZone")


def _add_balancers(sites: Sequence[CloudSite], assembly: Assembly) -> Iterator[tuple[CloudSite, Resource, OutputOf]]:
    """Each site under the name that its resources get, with its balancer and its address."""
    if not assembly.plan.options.floating_network:
        for site in (replace(site, name=_name_at_address(site, assembly)) for site in sites):
            balancer = _add_balancer(site, site.address, assembly)
            yield site, balancer, balancer.output("vipAddress")
        return
    had = {name: outputs.get("address") for name, outputs in assembly.all_recorded(FLOATING_IP).items()}
    had |= {name: outputs.get("floatingIp") for name, outputs in assembly.all_recorded(ASSOCIATION).items()}
    staying = {site.name for site in sites}
    given_up = {address: name for name, address in had.items() if address and name not in staying}
    for site in _with_distinct_addresses(sites, had, assembly):
        balancer = _add_balancer(site, None, assembly)
        # An object that is renamed takes its address along, or deleting the old name would take that away again.
        former = site.name if site.name in had else given_up.get(site.address, site.name)
        association = _add_floating_address(site, balancer, former, assembly)
        yield site, balancer, assembly.serves(association, *site.routes.values()).output("floatingIp")


def _add_balancer(site: CloudSite, address: str | None, assembly: Assembly) -> Resource:
    options: _OctaviaOptions = assembly.plan.options
    inputs = {
        "name": assembly.cloud_name(site.name, 255),
        "vipSubnetId": options.subnet_id,
        "vipAddress": address,
        "loadbalancerProvider": options.provider,
        "flavorId": options.flavor_id,
        "availabilityZone": options.availability_zone,
    }
    return assembly.add(LOAD_BALANCER, site.name, inputs, ignore_changes=_FIXED)


def _name_at_address(site: CloudSite, assembly: Assembly) -> str:
    """Another address needs another balancer. Under the same name, the provider would delete the old one first."""
    recorded = _recorded_addresses(site, assembly)
    moved = f"{site.name}{_MOVED}{digest(site.address, length=6)}" if recorded else site.name
    return next((name for name, address in recorded.items() if site.address in (None, address)), moved)


def _left_behind(site: CloudSite, assembly: Assembly) -> tuple[str, ...]:
    """The names that a site had at other addresses."""
    return tuple(assembly.logical_name(name) for name in _recorded_addresses(site, assembly) if name != site.name)


def _recorded_addresses(site: CloudSite, assembly: Assembly) -> dict[str, str | None]:
    recorded, stem = assembly.all_recorded(LOAD_BALANCER).items(), site.name.partition(_MOVED)[0]
    return {name: outputs.get("vipAddress") for name, outputs in recorded if name.partition(_MOVED)[0] == stem}


def _with_distinct_addresses(
    sites: Sequence[CloudSite], had: Mapping[str, str | None], assembly: Assembly
) -> Iterator[CloudSite]:
    """One namespace's objects may ask for one address on different ports. Whichever has it keeps it."""
    asking: dict[str | None, list[CloudSite]] = {}
    for site in sorted(sites, key=lambda site: had.get(site.name) != site.address):
        asking.setdefault(site.address, []).append(site)
    for site in sites:
        if not site.address or len(rivals := asking[site.address]) == 1:
            yield site
            continue
        owners = sorted(owner for rival in rivals for owner in rival.routes)
        problem = f"{some_of(owners)} all ask for {site.address}, and only one load balancer can have it"
        for owner in site.routes:
            assembly.findings.error(owner, f"{problem}; put their ports into one Service")
        last = had.get(site.name)
        yield site if site is rivals[0] else replace(site, address=None if last == site.address else last)


def _add_floating_address(site: CloudSite, balancer: Resource, former: str, assembly: Assembly) -> Resource:
    """The stack allocates an address unless another is asked for. That one it only borrows, and never releases."""
    aliases = () if former == site.name else (assembly.logical_name(former),)
    address: OutputOf | str | None = site.address
    precondition = None
    if site.address in (None, assembly.recorded(FLOATING_IP, former).get("address")):
        inputs = {"pool": assembly.plan.options.floating_network, "address": site.address}
        allocation = assembly.add(FLOATING_IP, site.name, inputs, ignore_changes=("pool",), aliases=aliases)
        address = allocation.output("address")
    elif site.address != assembly.recorded(ASSOCIATION, former).get("floatingIp"):
        # Neutron would take it away from whatever has it now.
        own_port = assembly.recorded(LOAD_BALANCER, site.name).get("vipPortId")
        problem = f"the project has no floating address {site.address} that is free; allocate it, or ask for another"
        precondition = Precondition(
            FIND_FLOATING_IP, {"address": site.address}, "portId", ("", None, own_port), problem
        )
    return assembly.add(
        ASSOCIATION,
        site.name,
        {"floatingIp": address, "portId": balancer.output("vipPortId")},
        delete_before_replace=True,  # a port has one floating address at a time
        aliases=aliases,
        precondition=precondition,
        supersedes=(assembly.logical_name(former),),
    )


# The target, which puts those parts together.

LISTENER = "openstack:loadbalancer/listener:Listener"

_FEATURES = {
    Feature.SOURCE_RANGES,
    Feature.FORBIDDEN,
    Feature.REDIRECT,
    Feature.OWN_ADDRESS,
    Feature.REQUESTED_ADDRESS,
    Feature.SHARED_ADDRESS_PORT,
    Feature.TCP,
    Feature.HTTP,
    Feature.HTTPS,
    Feature.WILDCARD_HOSTS,
    Feature.POD_BACKENDS,
    Feature.BACKEND_TLS,
    Feature.BACKEND_HTTP2,
    Feature.PROXY_PROTOCOL,
    Feature.CLIENT_AFFINITY,
}
_PROTOCOLS = {"tcp": "TCP", "udp": "UDP", "http": "HTTP", "https": "TERMINATED_HTTPS"}
_CERTIFICATE_ADVICE = "store a certificate in Barbican, and list it in octavia.certificates"
_NOBODY = {4: "0.0.0.0/32", 6: "::/128"}  # since no range at all means everyone


class OctaviaTarget(CloudTarget):
    name = "octavia"
    options = _OctaviaOptions
    support = Support(
        transports=frozenset({"TCP", "UDP"}),
        features=frozenset(_FEATURES),
        allocates_addresses=True,
        one_cluster=True,
    )

    def own_objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        options: _OctaviaOptions = balancer.options
        yield from unusable_checks(route, _CHECK_PATHS, "without %, &, ' or brackets")
        yield from _address_objections(route, options)
        if not options.certificates:
            yield from without_https(route, _CERTIFICATE_ADVICE)
        for rule in (rule for listener in route.listeners for rule in listener.rules):
            too_long = [] if _fits("PATH", [_path_pattern(rule)]) else [rule.path]
            too_long += [rule.host] if rule.host and not _fits("HOST_NAME", [_host_pattern(rule.host)]) else []
            for text in too_long:
                yield Objection(
                    f"{quoted(text)} makes an Octavia rule of over {_MOST_CHARACTERS} characters; shorten it"
                )

    def own_uses(self, site: CloudSite, plan: BalancerPlan) -> Iterator[Use]:
        if site.name != SHARED or plan.options.shared_address:
            yield Use(_BALANCERS, site.name)
        for entrance in site.entrances.values():
            yield Use(_LISTENERS, (site.name, entrance.name))
            if entrance.routes_requests:
                yield Use(_POOLS, (site.name, "nowhere"))
            for branch in (branch for branch in entrance.branches if branch.forwards or not entrance.routes_requests):
                pool = (site.name, branch.name)
                yield from (Use(_POOLS, pool), Use(_POOL_MEMBERS, pool, len(servers_of(branch.backend, plan, 1))))

    def assemble(self, assembly: Assembly) -> None:
        options: _OctaviaOptions = assembly.plan.options
        no_https = None if options.certificates else _CERTIFICATE_ADVICE
        sites = sites_of(assembly)
        for site in sites.values():
            # Octavia's redirect must spell out its host.
            close_unredirected(site, assembly, no_https, lambda host: bool(host and "*" not in host))
        served = [site for site in sites.values() if site.name != SHARED or options.shared_address]
        for site, balancer, address in _add_balancers(served, assembly):
            pools = _PoolMaker(assembly, site, balancer)
            listeners = {name: _add_listener(entrance, pools) for name, entrance in site.entrances.items()}
            assembly.allocated |= site.allocations(address, listeners)


def _address_objections(route: Route, options: _OctaviaOptions) -> Iterator[Objection]:
    addresses = {listener.address for listener in route.listeners}
    if None in addresses and not options.shared_address:
        yield Objection("it needs the balancer's shared address; set octavia.sharedAddress, or use type: LoadBalancer")
    for address in addresses - {None, CLOUD_ADDRESS}:
        if ipaddress.ip_address(str(address)).version != options.ip_version:
            yield Objection(f"it asks for {address}, and this balancer has IPv{options.ip_version}; remove the request")
    if route.source_ranges and not _ranges(route, options):
        problem = f"none of its source ranges is IPv{options.ip_version}, as this balancer is, so nobody is let in"
        yield Objection(f"{problem}; add one", Effect.CLOSE)


def _ranges(route: Route, options: _OctaviaOptions) -> list[str]:
    """Octavia refuses a range of the other IP version."""
    return [network for network in route.source_ranges if ipaddress.ip_network(network).version == options.ip_version]


def _add_listener(entrance: Entrance, pools: _PoolMaker) -> Resource | None:
    """None if it cannot be served."""
    assembly, options = pools.assembly, pools.assembly.plan.options
    if entrance.protocol == "https" and not options.certificates:
        return None

    @cache
    def pool_named(name: str) -> _FilledPool:
        return pools.of(branches[name], entrance.protocol)

    def pool_of(branch: Branch | None) -> _FilledPool:
        if branch is None or (entrance.routes_requests and not branch.forwards):
            return pools.nowhere()
        return pool_named(branch.name)

    branches = {branch.name: branch for branch in entrance.branches}
    routes_requests = entrance.routes_requests
    hosts = host_tables(entrance, pools.site, assembly, lambda _: _MOST_PATH_MATCHES) if routes_requests else None
    # Never without one: the provider would leave the last default pool in place.
    default = pool_of(hosts.tables[None].rest if hosts else entrance.branches[0])
    name = f"{pools.site.name}/{entrance.name}"
    inputs = _listening(entrance, options) | {
        "name": assembly.cloud_name(name, 255),
        "loadbalancerId": pools.balancer.output(),
        "defaultPoolId": default.pool.output(),
        "allowedCidrs": _allowed(entrance, pools.site, assembly.plan),
    }
    after, last = default.contents, assembly.recorded(LISTENER, name)
    # While its pool is refused it keeps the last, so that new ranges and other tenants' policies go ahead.
    if last.get("protocol") == inputs["protocol"] and any(part.id in assembly.unbuilt for part in default.parts):
        inputs["defaultPoolId"], after = last.get("defaultPoolId"), ()
    former = _left_behind(pools.site, assembly)
    listener = assembly.shared(
        assembly.add(LISTENER, name, inputs, after, delete_before_replace=True, supersedes=former)
    )
    if hosts:
        _PolicyMaker(assembly, name, listener, default, pool_of, assembly.plan.config.https_port).add_all(hosts)
    return assembly.serves(listener, *entrance.routes)


def _allowed(entrance: Entrance, site: CloudSite, plan: BalancerPlan) -> list[str]:
    """Only a port that is one route's own can have source ranges."""
    if len(entrance.routes) != 1:
        return []
    (route,) = entrance.routes
    is_for_hosts = site.name.partition(_MOVED)[0] == SHARED and entrance.port in (
        plan.config.http_port,
        plan.config.https_port,
    )
    is_closed = all(branch.closed for branch in entrance.branches)
    if not route.source_ranges or (is_closed and is_for_hosts):
        return []
    # A port that admits nobody keeps its listener, since a guard's hold would put off a delete.
    return ([] if is_closed else _ranges(route, plan.options)) or [_NOBODY[plan.options.ip_version]]


def _listening(entrance: Entrance, options: _OctaviaOptions) -> dict[str, Any]:
    inputs: dict[str, Any] = {"protocol": _PROTOCOLS[entrance.protocol], "protocolPort": entrance.port}
    if entrance.protocol != "udp":
        inputs |= dict.fromkeys(("timeoutClientData", "timeoutMemberData"), options.idle_seconds * 1000)
    if entrance.routes_requests:
        inputs["insertHeaders"] = {f"X-Forwarded-{name}": "true" for name in ("For", "Port", "Proto")}
    if entrance.protocol == "https":
        inputs |= {"defaultTlsContainerRef": options.certificates[0], "sniContainerRefs": options.certificates[1:]}
    return inputs


TARGET = OctaviaTarget()
