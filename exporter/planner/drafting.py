"""Asks every object for its route, within its balancer's policy, the pods that it may use, and its target's limits."""

import ipaddress
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model.codec import first_problem
from exporter.model.features import Effect
from exporter.model.findings import Broken, Findings, Pending, quoted
from exporter.model.keys import cluster_owner, group_key, group_name
from exporter.model.match import is_challenge
from exporter.model.objects import Namespaced, Node, Pod, Service, ServicePort, WithStatus
from exporter.model.pools import pool_of
from exporter.model.published import Entry, json_object, owned
from exporter.model.route import Backend, Group, Route
from exporter.model.settings import Balancer
from exporter.model.targets import (
    CLOUD_ADDRESS,
    BalancerPlan,
    Limit,
    Tally,
    Use,
    closed,
    no_consul,
    objections_to,
    remedy_for,
    target_named,
    with_its_gateways,
    without_redirects,
)
from exporter.planner.context import Context, default_backend_owner
from exporter.planner.leases import OverLimit
from exporter.planner.records import may_hide_services
from exporter.sources.backends import BackendMaker, Offer, asks_for_pods, own_pod
from exporter.sources.base import Choice, Draft, near_miss, refusal_of_namespace, reserved_ports
from exporter.sources.ingress import default_backend_draft
from exporter.sources.registry import SOURCES


class Groups:
    """One balancer's groups, made as routes ask for them."""

    def __init__(self, context: Context, balancer: str, findings: Findings) -> None:
        self._context, self._balancer, self._findings = context, balancer, findings
        self._defined: dict[str, Group] = {}
        self.define("", ready_only=False)

    @property
    def eligible(self) -> Mapping[str, Node]:
        return self._context.nodes.eligible(self._balancer)

    def define(self, selector: str, ready_only: bool) -> str:
        """Raises ValueError for a bad selector."""
        name = group_name(selector, ready_only)
        if name not in self._defined:
            self._defined[name] = self._context.nodes.group(self._balancer, selector, ready_only)
        return name

    def get(self, name: str) -> Group | None:
        """A group that no draft has asked for is kept current from its published definition."""
        if name not in self._defined:
            stored = self._context.published.entries.get(self.key(name))
            selector = _selector_in(stored.value) if stored else ""
            try:
                self.define(selector, name.startswith("ready"))
            except ValueError:
                return None
        return self._defined.get(name)

    def entry(self, name: str) -> Entry | None:
        """What to publish for a group that a route uses."""
        nodes, cluster_id = self._context.nodes, self._context.settings.cluster_id
        cluster = cluster_owner(cluster_id)
        group, last = self.get(name), self._context.published.entries.get(self.key(name))
        if group and group.ready_only:
            nodes.readiness(self._balancer).warn_if_ignored(cluster_id, self._findings)
        # A tenant's selector that has lost its nodes breaks that tenant's route. It must not hold the whole cluster.
        if group and not (last and group.selector and not group.nodes and self.eligible):
            return owned(nodes.group_value(self._balancer, name), cluster)
        return owned(last.value, cluster, held=True) if last else None

    def key(self, name: str) -> str:
        settings = self._context.settings
        return group_key(settings.kv_prefix, self._balancer, settings.cluster_id, name)


@lru_cache(maxsize=64)
def _selector_in(value: str) -> str:
    """Cached, since a group of a thousand nodes takes milliseconds to parse."""
    selector = json_object(value).get("selector")
    return selector if isinstance(selector, str) else ""


def admit(draft: Draft, context: Context, findings: Findings) -> Draft:
    """The draft as its balancer can take it. Raises Broken if it cannot."""
    balancer = context.settings.balancers[draft.balancer]
    _check_reserved_ports(draft, balancer, context, findings)
    draft = _on_balancers_address(draft, balancer, context)
    if balancer.support.one_cluster and draft.route.shared:
        draft = replace(draft, route=draft.route.model_copy(update={"shared": False}))
    if balancer.support.allocates_addresses:
        draft = _on_cloud_address(draft, findings)
    if (route := without_redirects(draft.route, balancer)) is not draft.route:
        problem = f"the target {balancer.target} cannot redirect to HTTPS, so its TLS hosts are not served over HTTP"
        findings.warn(draft.owner, f'{problem}; to serve them there too, set ssl-redirect to "false"')
        draft = replace(draft, route=route)
    objections = objections_to(_at(draft.route, CLOUD_ADDRESS) if draft.wish else draft.route, balancer)
    if not objections:
        return draft
    findings.warn(draft.owner, *(objection.message for objection in objections if objection.effect is Effect.WARN))
    errors = [objection.message for objection in objections if objection.effect is not Effect.WARN]
    if any(objection.effect is Effect.HOLD for objection in objections):
        raise Broken(*errors)
    findings.error(draft.owner, *errors)
    return replace(draft, route=closed(draft.route)) if errors else draft


def _check_reserved_ports(draft: Draft, balancer: Balancer, context: Context, findings: Findings) -> None:
    if not any(listener.port for listener in draft.route.listeners):
        return
    spans = reserved_ports(balancer)
    status_port = balancer.kubernetes.status_port if balancer.kubernetes else None
    routes = [
        stored.occupant for stored in context.own_routes.get(draft.owner, ()) if stored.balancer == draft.balancer
    ]
    had = {(listener.protocol == "udp", listener.port) for route in routes if route for listener in route.listeners}
    for listener in draft.route.listeners:
        is_udp, port = listener.protocol == "udp", listener.port
        if port and port == status_port and not is_udp:
            problem = f"port {port} is the status port of the agent of balancer {draft.balancer}"
            remedy = "choose another"
        elif port and any(port in span for span in spans):
            problem = f"port {port} is among the reservedPorts of balancer {draft.balancer}"
            remedy = f"choose another, or have an operator set balancers.{draft.balancer}.reservedPorts without it"
        else:
            continue
        if (is_udp, port) not in had:
            raise Broken(f"{problem}; {remedy}")
        findings.warn(draft.owner, f"{problem}, and it keeps that only because it had it already; {remedy}")


def _on_balancers_address(draft: Draft, balancer: Balancer, context: Context) -> Draft:
    """A Service that requests the balancer's own address leases nothing. Its ports move with the balancer."""
    wish, route, name = draft.wish, draft.route, draft.balancer
    requested = {wish.requested, wish.also_requested} - {""} if wish and route.kind == "Service" else set()
    if not wish or not balancer.address or requested.isdisjoint(context.configs[name].addresses):
        return draft
    if route.namespace not in balancer.own_address_namespaces:
        raise Broken(
            f"it requests a balancer's own address, which the namespace {route.namespace} may not use; request one of "
            f"the pool, or have an operator add the namespace to balancers.{name}.ownAddressNamespaces"
        )
    if wish.needs_all or len(requested) > 1:
        raise Broken(f"it requests the address of balancer {name}, so it can have no second one; make it SingleStack")
    neighbours = (other for other in context.settings.balancers.values() if other.address == balancer.address)
    for_hosts = {port for other in neighbours for port in (other.http_port, other.https_port)}
    if port := next((listener.port for listener in route.listeners if listener.port in for_hosts), None):
        raise Broken(f"port {port} of the address of balancer {name} serves hosts; use an Ingress, or another port")
    # Every cluster has that address, so the same Service in each shares it, as with one of sharedPool.
    return replace(draft, route=route.model_copy(update={"shared": True}), wish=None)


def _on_cloud_address(draft: Draft, findings: Findings) -> Draft:
    """No pool is involved, so the draft is complete as it stands."""
    if not (wish := draft.wish):
        return draft
    if wish.needs_all:
        raise Broken(f"balancer {draft.balancer} gives it one address, not one of each IP version; use PreferDualStack")
    if len(wish.versions) > 1 or wish.also_requested:
        findings.warn(draft.owner, f"balancer {draft.balancer} gives it one address, not one of each IP version")
    if wish.sharing_key:
        findings.warn(draft.owner, f"balancer {draft.balancer} gives each object its own address, so it shares none")
    return replace(draft, route=_at(draft.route, wish.requested or CLOUD_ADDRESS), wish=None)


def _at(route: Route, address: str) -> Route:
    listeners = tuple(listener.model_copy(update={"address": address}) for listener in route.listeners)
    return route.model_copy(update={"listeners": listeners})


class Drafts:
    """What the objects ask for, in the order in which they are added."""

    def __init__(self, context: Context, groups: Mapping[str, Groups], findings: Findings) -> None:
        self._context, self._groups, self._findings = context, groups, findings
        self.drafts: list[Draft] = []
        self.broken: set[str] = set()
        self.claimed: list[tuple[Namespaced, Choice]] = []  # broken or not
        self.joining: list[Namespaced] = []  # what must wait for the Gateways' addresses

    def add_default_backends(self) -> None:
        for name, balancer in self._context.settings.balancers.items():
            if service_port := balancer.default_backend:
                self.attempt(default_backend_owner(name), name, partial(default_backend_draft, service_port))

    def add(self, subject: Namespaced) -> None:
        source, settings = SOURCES[subject.kind], self._context.settings
        if source.joins:
            self.joining.append(subject)
            return
        choice = source.choose_in(subject, settings, self._context.snapshot)
        if not choice.balancer:
            self._note_unclaimed(subject, choice)
        elif refusal := refusal_of_namespace(subject.namespace, choice.balancer, settings):
            self._findings.error(subject.owner, refusal)
        else:
            self.claimed.append((subject, choice))
            self.attempt(subject.owner, choice.balancer, partial(source.draft, subject, choice, settings))

    def attempt(self, owner: str, name: str, make: Callable[[BackendMaker], Draft]) -> Broken | Pending | None:
        """Returns why it has no draft, which is also a finding."""
        context, findings, groups = self._context, self._findings, self._groups[name]
        balancer, policy = context.settings.balancers[name], PodBackends(context, owner, name, findings)
        maker = BackendMaker(owner, name, balancer, groups, context.snapshot, context.published, findings, policy)
        try:
            self.drafts.append(admit(make(maker), context, findings))
            return None
        except (Broken, Pending) as error:
            problem = error
        except ValidationError as error:
            problem = Broken(f"its route cannot be stored: {first_problem(error)}; correct that value")
        if isinstance(problem, Broken):
            findings.error(owner, *problem.reasons)
        else:
            findings.warn(owner, f"its route is pending: {problem}; {problem.remedy}")
        self.broken.add(owner)
        return problem

    def _note_unclaimed(self, subject: Namespaced, choice: Choice) -> None:
        context, findings = self._context, self._findings
        if slip := near_miss(choice, context.settings):
            message = (
                f"its class {quoted(slip[0])} names no balancer; did you mean {slip[1]}? "
                "If another controller serves that class, add it to otherClasses"
            )
            # A typo must not take a served object off the air.
            if subject.owner in context.own_routes:
                findings.error(subject.owner, message)
                self.broken.add(subject.owner)
                self.claimed.append((subject, choice))
            else:
                findings.warn(subject.owner, message)
        elif warning := SOURCES[subject.kind].unclaimed_warning(subject, context.settings):
            findings.warn(subject.owner, warning)


# Which pods an object's route may lead to. A tenant can write any address into an EndpointSlice, so on a live cluster
# each must be borne out by a Pod. A pod's address also passes to another tenant soon after the pod ends, so it is
# published unasked only where `watch` runs.

_FIRST_NODE_PORT = 30000  # by default


@frozen
class PodBackends:
    """The `PodPolicy` of one object on one balancer."""

    context: Context
    owner: str
    balancer_name: str
    findings: Findings

    @property
    def balancer(self) -> Balancer | None:
        """None once it has left the settings, while its routes are held."""
        return self.context.settings.balancers.get(self.balancer_name)

    def admitted(self, service: Service, port: ServicePort, offers: Sequence[Offer], by_node: bool) -> list[Offer]:
        snapshot, setting = self.context.snapshot, f"balancers.{self.balancer_name}.externalBackends"
        allow = f"have an operator add it to {setting}"
        no_pod = f"is no running pod of the namespace {service.namespace}", f"remove it, or {allow}"
        admitted: list[Offer] = []
        kept: list[Offer] = []
        refused: dict[tuple[str, str], list[Offer]] = {}  # by reason and remedy
        published: set[tuple[str, int]] | None = None
        for offer in offers:
            is_listed = bool(self.balancer and self.balancer.admits_external(service.namespace, offer.address))
            if reason := None if by_node else self._off_limits(offer, is_listed):
                refused.setdefault((reason, "remove it"), []).append(offer)
            elif pod := self._pod(service, port, offer) if snapshot.live else None:
                admitted.append(offer._replace(node=pod.node))
            elif is_listed or not snapshot.live:
                admitted.append(offer)
            else:
                published = self._published_servers(service) if published is None else published
                if published.isdisjoint(self._servers(port, offer, by_node)) or self._is_inside(service, port, offer):
                    refused.setdefault(no_pod, []).append(offer)
                elif snapshot.all_pods_searched or self._is_beyond_pod_networks(service, offer.address):
                    kept.append(offer)
                else:
                    reason = f"{no_pod[0]}, and may be another's, since this stack may not list every namespace's pods"
                    refused.setdefault((reason, allow), []).append(offer)
        # A node that has a real pod was published for that one, and stays without the rest.
        served = {accepted.node for accepted in admitted if by_node}
        if extra := [accepted for accepted in kept if accepted.node in served]:
            refused.setdefault(no_pod, []).extend(extra)
            kept = [accepted for accepted in kept if accepted.node not in served]
        for (reason, remedy), group in refused.items():
            self.findings.error(self.owner, f"{_named(service, group, reason)}; it gets no traffic, so {remedy}")
        if kept:
            reason = f"is no pod of the namespace {service.namespace}"
            self.findings.warn(
                self.owner,
                f"{_named(service, kept, reason)}; it stays only because it is published already, so {allow}",
            )
        return admitted + kept

    def would_go_stale(self, service: Service) -> bool:
        context = self.context
        if not (context.snapshot.live and context.published.unwatched) or self._is_established(service):
            return False
        return service.ref not in context.pod_services_left_behind

    def objection(self, address: str | None, port: int) -> str | None:
        own = self.context.own_addresses
        if address:
            return own.objection(self.balancer_name, address, port)
        return "may be the status port of a balancer's agent" if own.is_status_port(port) else None

    def barred_networks(self) -> tuple[str, ...]:
        return self.context.own_addresses.barred_networks(self.balancer_name)

    def _off_limits(self, offer: Offer, is_listed: bool) -> str | None:
        if reason := self.context.own_addresses.objection(self.balancer_name, offer.address, offer.port):
            return reason
        ranges = self.balancer.pod_ranges if self.balancer else ()
        if ranges and not is_listed and offer.address not in pool_of(ranges):
            return f"is outside the podRanges of balancer {self.balancer_name}"
        return None

    def _pod(self, service: Service, port: ServicePort, offer: Offer) -> Pod | None:
        pod = own_pod(service, port, offer.address, offer.port, self.context.snapshot)
        if pod and offer.address not in pod.addresses:
            # On a node's address, kube-proxy takes a node port's traffic before any pod sees it.
            holder = self.context.snapshot.node_port_holders.get(offer.port)
            return None if holder and holder.namespace != service.namespace else pod
        return pod

    def _published_servers(self, service: Service) -> set[tuple[str, int]]:
        """What another balancer was allowed does not count, unless this one replaces it."""
        others = self.context.settings.balancers.keys() - {self.balancer_name}
        routes = [
            stored.route for stored in self.context.own_routes.get(self.owner, ()) if stored.balancer not in others
        ]
        backends = [backend for route in routes if route for backend in route.backends.values()]
        return {
            (at.address, at.port) for backend in backends if backend.service == service.ref for at in backend.endpoints
        }

    def _servers(self, port: ServicePort, offer: Offer, by_node: bool) -> list[tuple[str, int]]:
        """What a route would hold for the offer."""
        if not by_node:
            return [(offer.address, offer.port)]
        node = self.context.snapshot.nodes_by_name.get(offer.node)
        return [(address, port.node_port) for address in (node.addresses if node else ())]

    def _is_inside(self, service: Service, port: ServicePort, offer: Offer) -> bool:
        """Whether it leads to another namespace's pod, or is an address that such a pod can get."""
        context, snapshot = self.context, self.context.snapshot
        for pod in snapshot.pods_by_address.get(offer.address, ()):
            if offer.address in pod.addresses or (pod.namespace != service.namespace and _may_listen(pod, port, offer)):
                return True
        holder = snapshot.cluster_ip_holders.get(offer.address)
        if context.nodes.has_address(offer.address):
            holder = snapshot.node_port_holders.get(offer.port)
            if not holder and offer.port >= _FIRST_NODE_PORT and may_hide_services(context.settings, snapshot):
                return True
        return holder.namespace != service.namespace if holder else context.nodes.in_pod_networks(offer.address)

    def _is_beyond_pod_networks(self, service: Service, address: str) -> bool:
        """For an address outside the nodes' podCIDRs. The namespace's own pods show whether the plugin uses those."""
        snapshot, version = self.context.snapshot, ipaddress.ip_address(address).version
        if self.context.nodes.has_address(address):
            return False
        networks = {node.name: pool_of(node.pod_networks) for node in snapshot.nodes}
        pods = [pod for pod in snapshot.pods.get(service.namespace, ()) if pod.addresses and pod.node in networks]
        are_used = bool(pods) and all(at in networks[pod.node] for pod in pods for at in pod.addresses)
        return are_used and all(network.has_version(version) for network in networks.values())

    def _is_established(self, service: Service) -> bool:
        """Whether the route is live, so that it keeps the Service's pods or may change to them."""
        context, subject = self.context, self.context.objects.get(self.owner)
        if self.owner not in context.own_routes:
            # If Consul has lost the route, a status of ours shows that it was served.
            return isinstance(subject, WithStatus) and subject.status.ours and bool(subject.status.addresses)
        named = {service.ref}
        with suppress(Broken):
            named.update(SOURCES[subject.kind].services(subject, context.settings) if subject else ())
        return any(
            backend.service == service.ref or backend.service not in named or self._has_pods_unasked(backend)
            for backend in self._serving_backends()
        )

    def _serving_backends(self) -> Iterator[Backend]:
        """As published, apart from solvers."""
        for route in filter(None, (stored.route for stored in self.context.own_routes[self.owner])):
            rules = (rule for listener in route.listeners for rule in listener.rules if not is_challenge(rule.path))
            names = {name for rule in rules for name in rule.backends}
            backends = (route.backends[name] for name in names)
            yield from (backend for backend in backends if backend.pods or backend.node_port)

    def _has_pods_unasked(self, backend: Backend) -> bool:
        service = self.context.snapshot.services.get(backend.service) if backend.pods else None
        return bool(service and self.balancer and not asks_for_pods(service, self.balancer, for_ingress=True))


def _may_listen(pod: Pod, port: ServicePort, offer: Offer) -> bool:
    """At its node's address. Only a declared port counts, since every node has daemons that declare none."""
    return not pod.finished and (port.protocol, offer.port) in pod.host_ports


def _named(service: Service, offers: Sequence[Offer], reason: str) -> str:
    more = f" (and {len(offers) - 1} more)" if offers[1:] else ""
    return f"{service.ref} has an endpoint at {offers[0].address} port {offers[0].port}, which {reason}{more}"


# Refuses the route that would take a balancer past one of its cloud's limits. What is published stays.


class Capacity:
    """Grants growth in the order that it is asked for."""

    def __init__(self, context: Context, groups: Mapping[str, Groups]) -> None:
        self._context, self._groups = context, groups
        self._tallies: dict[str, Tally] = {}  # by balancer
        self.closings: dict[str, str] = {}  # by owner: why its route is closed

    def take(self, owner: str, balancer: str, route: Route) -> Route:
        """The route, closed if its restriction does not fit. Raises OverLimit if the rest does not."""
        if not self._context.settings.balancers[balancer].support.one_cluster:
            return route
        stored = (stored for stored in self._context.own_routes.get(owner, ()) if stored.balancer == balancer)
        published = next((stored.occupant for stored in stored), None)
        if route == published:
            return route
        uses = self._uses(balancer, route)
        # Most changes need nothing more, and then the other routes need not be counted.
        if not Tally(self._uses(balancer, published) if published else ()).growth(uses):
            return route
        tally, closing = self._tally(balancer), None
        if limit := next((limit for limit in tally.passed_by(uses) if limit.restricts), None):
            closing, route = self._refusal(limit, balancer, ", so it is not served"), closed(route)
            uses = self._uses(balancer, route)
        if passed := tally.passed_by(uses):
            raise OverLimit(*(self._refusal(limit, balancer) for limit in passed))
        if closing:
            self.closings[owner] = closing
        tally.add(uses)
        return route

    def _tally(self, balancer: str) -> Tally:
        if balancer not in self._tallies:
            uses = (use for route in self._published(balancer) for use in self._uses(balancer, route))
            self._tallies[balancer] = Tally(uses)
        return self._tallies[balancer]

    def _published(self, balancer: str) -> Iterator[Route]:
        context = self._context
        yield from context.scope.rest.routes.get(balancer, {}).values()
        for routes in context.own_routes.values():
            yield from (stored.occupant for stored in routes if stored.occupant and stored.balancer == balancer)

    def _uses(self, balancer: str, route: Route) -> list[Use]:
        settings, names = self._context.settings, {backend.group for backend in route.backends.values()}
        groups = {name: group for name in names if name and (group := self._groups[balancer].get(name))}
        alone = BalancerPlan(
            balancer, settings, self._context.configs[balancer], with_its_gateways(route), groups, no_consul
        )
        return list(target_named(settings.balancers[balancer].target).uses(alone))

    def _refusal(self, limit: Limit, balancer: str, outcome: str = "") -> str:
        target = self._context.settings.balancers[balancer].target
        problem = f"it would take balancer {balancer} past its limit of {limit.most} {limit.what}"
        return f"{problem}{outcome}; {remedy_for(limit, balancer, target)}"
