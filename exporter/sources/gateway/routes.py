"""The routes and statuses of HTTPRoutes, GRPCRoutes, TLSRoutes, TCPRoutes and UDPRoutes."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model.codec import first_problem
from exporter.model.conditions import Condition, Fault, GatewayStatus, stamped, unless
from exporter.model.features import AnyFilter, UrlChange
from exporter.model.findings import Broken, Findings, NoListener, quoted
from exporter.model.gateway_specs import CONTROLLER, GROUP, ListenerSpec, ParentRef, RuleSpec, ServiceRef
from exporter.model.kinds import KINDS
from exporter.model.match import gateway_names_for
from exporter.model.objects import Gateway, GatewayRoute, ListenerSet, Service, ServicePort, Snapshot
from exporter.model.route import (
    VERSION,
    Backend,
    Certificate,
    HealthCheck,
    Listener,
    Route,
    Rule,
    WeightedBackend,
    backends_of,
    mirrors_in,
)
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import APP_PROTOCOL, BackendMaker, WouldGoStale
from exporter.sources.base import Choice, Draft, refusal_of_namespace
from exporter.sources.gateway.gateways import JoiningSource, client_certificate, keyring_of
from exporter.sources.gateway.listeners import (
    Parent,
    hostname_of,
    is_listener_of,
    supported_kinds,
    takes_set,
)
from exporter.sources.gateway.references import (
    admits,
    choice_for,
    closure_of,
    is_hostname,
    policy_for,
    refusal_of,
    report_annotations,
    resolve,
    unknown_field,
    verification_of,
)
from exporter.sources.gateway.rules import filters_of, left_out_of, matches_of, timing_of
from exporter.sources.restrictions import backend_access

# Which listeners each of a route's parentRefs gives it, and with which hostnames.

Hosts = tuple[str | None, ...]  # None is the listener's own hostname


@frozen
class Attachment:
    ref: ParentRef
    parent: Parent
    gateway: Gateway
    balancer: str
    listeners: tuple[tuple[ListenerSpec, Hosts], ...] = ()
    refusal: Fault | None = None


def is_gateway_ref(ref: ParentRef) -> bool:
    return ref.names("Gateway", GROUP) or ref.names("ListenerSet", GROUP)


def parent_of(ref: ParentRef, route: GatewayRoute, snapshot: Snapshot) -> tuple[Parent | None, Gateway | None]:
    """The object that it names, and the Gateway which that is or belongs to."""
    name = ref.ref_from(route.namespace)
    if ref.names("ListenerSet", GROUP) and (listener_set := snapshot.listener_sets.get(name)):
        return listener_set, snapshot.gateways.get(listener_set.gateway)
    gateway = snapshot.gateways.get(name) if ref.names("Gateway", GROUP) else None
    return gateway, gateway


def attachments_of(route: GatewayRoute, settings: Settings, snapshot: Snapshot) -> list[Attachment]:
    """One for each parent that this stack serves."""
    attachments = []
    for ref in dict.fromkeys(route.spec.parent_refs):
        parent, gateway = parent_of(ref, route, snapshot)
        if not (parent and gateway and (balancer := choice_for(gateway, settings, snapshot).balancer)):
            continue
        outcome: list[tuple[ListenerSpec, Hosts]] | Fault
        if refusal := refusal_of_namespace(route.namespace, balancer, settings):
            outcome = Fault("NotAllowedByListeners", refusal)
        elif isinstance(parent, ListenerSet) and not takes_set(gateway, parent, snapshot):
            outcome = Fault("NotAllowedByListeners", f"{gateway.owner} does not take that ListenerSet")
        else:
            outcome = _listeners_for(route, ref, parent, snapshot)
        if isinstance(outcome, Fault):
            attachments.append(Attachment(ref, parent, gateway, balancer, refusal=outcome))
        else:
            attachments.append(Attachment(ref, parent, gateway, balancer, tuple(outcome)))
    return attachments


def is_allowed(route: GatewayRoute, spec: ListenerSpec, parent: Parent, snapshot: Snapshot) -> bool:
    namespaces = spec.allowed_routes.namespaces if spec.allowed_routes else None
    return route.kind in supported_kinds(spec) and admits(namespaces, "Same", parent, route.namespace, snapshot)


def names_listener(ref: ParentRef, spec: ListenerSpec) -> bool:
    return ref.section_name in (None, spec.name) and ref.port in (None, spec.port)


def _listeners_for(
    route: GatewayRoute, ref: ParentRef, parent: Parent, snapshot: Snapshot
) -> list[tuple[ListenerSpec, Hosts]] | Fault:
    specs = parent.spec.listeners
    named = [spec for spec in specs if names_listener(ref, spec)]
    if not named:
        return Fault("NoMatchingParent", "it has no listener of that sectionName and port; correct the parentRef")
    allowed = [spec for spec in named if is_allowed(route, spec, parent, snapshot)]
    if not allowed:
        problem = f"no listener takes the kind {route.kind} from the namespace {route.namespace}"
        return Fault("NotAllowedByListeners", f"{problem}; see their protocols and allowedRoutes")
    matching = [(spec, hosts) for spec in allowed if (hosts := _common(route.spec.hostnames, hostname_of(spec)))]
    return matching or Fault("NoMatchingListenerHostname", "no listener has one of its hostnames; correct them")


def _common(hostnames: Sequence[str], listener: str | None) -> Hosts:
    if not hostnames:
        return (None,)
    broader = gateway_names_for(listener)
    hosts = (
        listener if host in broader else host
        for host in hostnames
        if host in broader or listener in gateway_names_for(host)
    )
    return tuple(dict.fromkeys(hosts))


# The routes themselves.

MAX_RULES = 10_000  # of one route, over all its listeners and hostnames: more than fit in one Consul value
_MOST_WEIGHT = 1_000_000
_INVALID = "invalid"  # The name of every other backend has an underscore.
_NOWHERE = Backend(service="", invalid=True)

# The listeners that a parent has open on a balancer, at their addresses.
Opened = Callable[[str, Parent], Sequence[Listener]]


class RouteSource(JoiningSource[GatewayRoute]):
    def __init__(self, kind: str) -> None:
        self.kind = KINDS[kind]  # type: ignore[misc]

    def choose_in(self, route: GatewayRoute, settings: Settings, snapshot: Snapshot) -> Choice:
        if not (attachments := attachments_of(route, settings, snapshot)):
            return self.choose(route, settings)
        first, *others = sorted(attachments, key=lambda attachment: bool(attachment.refusal))
        also = tuple({other.balancer for other in others} - {first.balancer})
        return Choice(first.balancer, f"its parent is {first.parent.owner}", also=also)

    def services(self, route: GatewayRoute, settings: Settings) -> list[str]:
        return [ref.ref_from(route.namespace) for ref in route.spec.service_refs if ref.names("Service")]

    def restricted(
        self, subject: GatewayRoute, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        """What Gateway API takes away goes at once, although the rest stays."""
        # A route that attaches nowhere on this balancer is being deleted, and that is for the guards to hold.
        attached = (one for one in attachments_of(subject, settings, snapshot) if not one.refusal)
        stays = any(settings.balancers[one.balancer] is balancer for one in attached)
        listeners = tuple(one for one in route.listeners if not _is_shut_out(subject, one, stays, balancer, snapshot))
        is_closed = closure_of(balancer, subject) or any(map(_broken_filter, subject.spec.rules))
        used = backends_of(listeners)
        used.update(*(mirrors_in(route.backends[name].filters) for name in used))
        backends = {
            name: _NOWHERE if is_closed or _is_withdrawn(subject, backend, balancer, snapshot) else backend
            for name, backend in route.backends.items()
            if name in used
        }
        return route.model_copy(update={"listeners": listeners, "backends": backends})


def _is_shut_out(route: GatewayRoute, listener: Listener, stays: bool, balancer: Balancer, snapshot: Snapshot) -> bool:
    """If the route `stays` on its balancer, it also leaves the listeners that it no longer names."""
    if not (listener.gateway and (gateway := snapshot.gateways.get(listener.gateway.name))):
        return False
    if closure_of(balancer, gateway):
        return True
    sets = snapshot.listener_sets_by_gateway.get(gateway.ref, ())
    parents: list[Parent] = [gateway, *(one for one in sets if takes_set(gateway, one, snapshot))]
    for parent in parents:
        if spec := next((spec for spec in parent.spec.listeners if is_listener_of(spec, listener)), None):
            refs = (ref for ref in route.spec.parent_refs if parent_of(ref, route, snapshot)[0] is parent)
            has_left = stays and not any(names_listener(ref, spec) for ref in refs)
            return has_left or bool(closure_of(balancer, parent)) or not is_allowed(route, spec, parent, snapshot)
    return not any(is_allowed(route, spec, gateway, snapshot) for spec in gateway.spec.listeners)


def _is_withdrawn(route: GatewayRoute, backend: Backend, balancer: Balancer, snapshot: Snapshot) -> bool:
    namespace, _, name = backend.service.partition("/")
    if refusal_of(route, ServiceRef(namespace=namespace, name=name), snapshot):
        return True
    service = snapshot.services.get(backend.service)
    if not (service and (port := service.find_port(backend.service_port))):
        return False
    asked = verification_of(policy, snapshot) if (policy := policy_for(service, port, snapshot)) else None
    is_unverified = asked and not (backend.verify and (backend.verify, backend.sni) == (asked.check, asked.sni))
    return bool(is_unverified or backend_access(service, balancer, route).refusals)


def _broken_filter(rule: RuleSpec) -> str:
    try:
        filters = filters_of(rule.all_filters, lambda _: "mirror")
        list(timing_of(rule))
    except ValueError as error:
        return _in_words(error)
    if len(rule.matches) > 1 and any(isinstance(given, UrlChange) and given.prefix for given in filters):
        return "ReplacePrefixMatch needs a rule with one match"
    return ""


def _in_words(error: ValueError) -> str:
    return first_problem(error) if isinstance(error, ValidationError) else str(error)


class _Builder:
    """Makes one route's rules and backends on one balancer."""

    def __init__(self, route: GatewayRoute, settings: Settings, maker: BackendMaker) -> None:
        self._route, self._settings, self._maker = route, settings, maker
        self._rules: dict[tuple[str, bool, bool], list[dict[str, Any]]] = {}
        self.backends: dict[str, Backend] = {}
        self.certificates: dict[str, Certificate] = {}

    def rules(self, attachment: Attachment, listener: Listener, hosts: Hosts) -> tuple[Rule, ...]:
        """A closed route keeps its place, or a broader rule would serve its requests."""
        gateway = attachment.gateway
        is_closed = bool(closure_of(self._maker.balancer, self._route, attachment.parent, gateway))
        is_opaque = listener.protocol == "udp" or bool(listener.gateway and listener.gateway.stream == "passthrough")
        if (way := (gateway.ref, is_opaque, is_closed)) not in self._rules:
            specs = enumerate(self._route.spec.rules or (RuleSpec(),))
            self._rules[way] = [
                match | action
                for place, spec in specs
                for action in [self._action(place, spec, None if is_opaque else gateway, is_closed)]
                for match in matches_of(spec)
            ]
        return tuple(Rule(host=host, **fields) for fields in self._rules[way] for host in hosts)

    def _action(self, place: int, spec: RuleSpec, gateway: Gateway | None, is_closed: bool) -> dict[str, Any]:
        """Without `gateway`, the client's own bytes reach the backend, so no policy can add TLS."""

        def mirror_to(ref: ServiceRef) -> str | None:
            name = self._backend(ref, gateway)
            return None if name == _INVALID else name

        if is_closed or ((spec.all_filters or spec.timeouts or spec.retry) and _broken_filter(spec)):
            return {"backend": self._invalid()}
        weights: Counter[str] = Counter()
        for at, ref in enumerate(spec.backend_refs):
            if ref.weight:
                own_filters = filters_of(ref.filters, mirror_to)
                weights[self._backend(ref, gateway, own_filters, f"_{place}.{at}" if own_filters else "")] += ref.weight
        (first, weight), *others = weights.items() or [(self._invalid(), 1)]
        return {
            "backend": first,
            "weight": min(weight, _MOST_WEIGHT) if others else 1,
            "others": tuple(WeightedBackend(backend=name, weight=min(share, _MOST_WEIGHT)) for name, share in others),
            "filters": (*filters_of(spec.filters, mirror_to), *timing_of(spec)),
        }

    def _invalid(self) -> str:
        self.backends[_INVALID] = _NOWHERE
        return _INVALID

    def _backend(
        self, ref: ServiceRef, gateway: Gateway | None, filters: tuple[AnyFilter, ...] = (), suffix: str = ""
    ) -> str:
        route, maker = self._route, self._maker
        if isinstance(resolved := resolve(route, ref, maker.snapshot), Fault):
            return self._invalid()
        service, port = resolved
        access = backend_access(service, maker.balancer, route)
        maker.findings.warn(route.owner, *access.warnings)
        maker.findings.error(route.owner, *access.refusals)
        fields = self._protocol(service, port, gateway) if gateway else {}
        if fields is None or access.refusals:
            return self._invalid()
        name = f"{service.namespace}_{service.name}_{port.port}{suffix}{'_tls' if 'verify' in fields else ''}"
        if gateway and "client_certificate" in fields:
            name += f"_{gateway.namespace}_{gateway.name}"
        if name not in self.backends:
            try:
                backend = maker.make(service, port, HealthCheck(), for_ingress=True, filters=filters, **fields)
            except WouldGoStale as refusal:
                maker.findings.error(route.owner, str(refusal))
                return self._invalid()
            self.backends[name] = backend
        return name

    def _protocol(self, service: Service, port: ServicePort, gateway: Gateway) -> dict[str, Any] | None:
        """None if it cannot be reached as its policy asks."""
        route, maker = self._route, self._maker
        is_http = route.kind in ("HTTPRoute", "GRPCRoute")
        tls, http2 = APP_PROTOCOL.get(port.app_protocol.lower() if is_http else "", (False, False))
        fields: dict[str, Any] = {"tls": tls, "http2": http2 or route.kind == "GRPCRoute"}
        if not (policy := policy_for(service, port, maker.snapshot)):
            return fields
        verification = verification_of(policy, maker.snapshot)
        keyring = keyring_of(route, maker.balancer_name, self._settings, maker.snapshot, maker.published)
        lookup = client_certificate(gateway, keyring)
        if fault := verification.refusal or (None if lookup.certificate else lookup.fault):
            maker.findings.error(
                route.owner, f"{service.ref} cannot be reached as {policy.owner} asks: {fault.message}"
            )
            return None
        if lookup.certificate:
            self.certificates[lookup.certificate.secret] = lookup.certificate
            fields["client_certificate"] = lookup.certificate.fingerprint
        return fields | {"tls": True, "sni": verification.sni, "verify": verification.check}


def route_draft(
    route: GatewayRoute, attachments: Sequence[Attachment], opened: Opened, settings: Settings, maker: BackendMaker
) -> Draft:
    """On one balancer. Raises NoListener if none of its listeners there is open."""
    if problem := unknown_field(route):
        raise Broken(problem)
    if wrong := next((host for host in route.spec.hostnames if not is_hostname(host)), None):
        raise Broken(f"{quoted(wrong)} is no hostname; write one such as shop.example.net")
    builder, listeners, count = _Builder(route, settings, maker), {}, 0
    for attachment in attachments:
        for listener in opened(attachment.balancer, attachment.parent):
            hosts = next((hosts for spec, hosts in attachment.listeners if is_listener_of(spec, listener)), None)
            if not hosts:
                continue
            try:
                rules = builder.rules(attachment, listener, hosts)
            except ValueError as error:
                raise Broken(f"a match cannot be served: {_in_words(error)}; correct it") from None
            if (count := count + len(rules)) > MAX_RULES:
                raise Broken(f"its listeners, hostnames and matches make over {MAX_RULES} rules; split it")
            listeners[listener] = listener.model_copy(update={"rules": rules})
    if not listeners:
        raise NoListener("no listener that it attaches to is open")
    served = Route(
        version=VERSION,
        kind=route.kind,
        namespace=route.namespace,
        name=route.name,
        shared=True,
        created=route.created,
        listeners=tuple(listeners.values()),
        backends=dict(sorted(builder.backends.items())),
        certificates=tuple(builder.certificates[name] for name in sorted(builder.certificates)),
    )
    return Draft(route.owner, maker.balancer_name, served)


def route_status(
    route: GatewayRoute,
    attachments: Sequence[Attachment],
    failures: Mapping[str, str],
    settings: Settings,
    snapshot: Snapshot,
    findings: Findings,
) -> GatewayStatus | None:
    """`failures` say, by balancer, why it is not served as it asks. Each false condition is a finding too."""
    _report_missing_parents(route, settings, snapshot, findings)
    if not (attachments or route.shown):
        return None
    common, with_policies = _common_conditions(route, snapshot, findings) if attachments else ([], set())
    entries, attached, policies = list(_of_other_stacks(route, attachments, settings, snapshot)), set(), set()
    for attachment in attachments:
        refusal, parent = attachment.refusal, attachment.parent.owner
        balancer = settings.balancers[attachment.balancer]
        report_annotations(route, balancer, findings)
        if refusal:
            findings.error(route.owner, f"it does not attach to {parent}: {refusal.message} ({refusal.reason})")
        elif attachment.balancer in failures:
            refusal = Fault("UnsupportedValue", failures[attachment.balancer])
        elif closure := closure_of(balancer, route, attachment.parent, attachment.gateway):
            refusal = Fault("UnsupportedValue", closure.message)
        else:
            attached |= {(parent, spec.name) for spec, _ in attachment.listeners}
            policies |= {(service, attachment.gateway.ref) for service in with_policies}
        conditions = [unless(refusal, "Accepted"), *(common[:1] if refusal else common)]
        ref = attachment.ref.model_dump(by_alias=True, exclude_none=True)
        entries.append({"parentRef": ref, "controllerName": CONTROLLER, "conditions": stamped(conditions, route)})
    entries.sort(key=lambda entry: sorted(map(str, entry["parentRef"].items())))
    return GatewayStatus(route, {"parents": entries}, (), tuple(sorted(attached)), tuple(sorted(policies)))


def _common_conditions(route: GatewayRoute, snapshot: Snapshot, findings: Findings) -> tuple[list[Condition], set[str]]:
    """ResolvedRefs comes first. Also gives its Services that have policies."""
    faults, with_policies, dropped = [], set(), []
    for ref in route.spec.service_refs:
        if isinstance(resolved := resolve(route, ref, snapshot), Fault):
            faults.append(resolved)
            findings.error(route.owner, f"{resolved.message} ({resolved.reason})")
        elif resolved[0].ref in snapshot.tls_policies:
            with_policies.add(resolved[0].ref)
    for number, rule in enumerate(route.spec.rules, 1):
        findings.warn(route.owner, *(f"rule {number}: {message}" for message in left_out_of(rule)))
        if problem := _broken_filter(rule):
            dropped.append(f"Dropped Rule {number}: {problem}")
            findings.error(route.owner, f"rule {number} answers 500: {problem}; correct it or remove it")
            if any(given.extension_ref for given in rule.all_filters):
                faults.append(Fault("InvalidKind", problem))
    conditions = [unless(next(iter(faults), None), "ResolvedRefs")]
    if dropped:
        conditions.append(Condition("PartiallyInvalid", True, "UnsupportedValue", "; ".join(dropped)))
    return conditions, with_policies


def _report_missing_parents(route: GatewayRoute, settings: Settings, snapshot: Snapshot, findings: Findings) -> None:
    """No controller serves a parent that does not exist, so nobody else would say so."""
    for ref in filter(is_gateway_ref, route.spec.parent_refs):
        if parent_of(ref, route, snapshot)[0] or not settings.covers(ref.namespace or route.namespace):
            continue
        name = f"{ref.kind} {quoted(ref.ref_from(route.namespace))}"
        if not snapshot.live:
            findings.warn(route.owner, f"its parent, the {name}, is not in the manifests, so it is not served")
        elif any(snapshot.gateway_classes.get(known) for known in settings.classes):
            findings.error(route.owner, f"its parent, the {name}, does not exist; correct the parentRef")


def _of_other_stacks(
    route: GatewayRoute, attachments: Sequence[Attachment], settings: Settings, snapshot: Snapshot
) -> Iterator[dict[str, Any]]:
    """Every stack has the same controllerName, so the entries for another stack's Gateways are carried over."""
    ours = {attachment.ref for attachment in attachments}
    theirs = [
        ref.model_dump(by_alias=True, exclude_none=True)
        for ref in route.spec.parent_refs
        if ref not in ours and _may_be_served(ref, route, settings, snapshot)
    ]
    shown = json.loads(route.shown)["parents"] if theirs and route.shown else ()
    return (entry for entry in shown if entry["parentRef"] in theirs)


def _may_be_served(ref: ParentRef, route: GatewayRoute, settings: Settings, snapshot: Snapshot) -> bool:
    if not (gateway := parent_of(ref, route, snapshot)[1]):
        return not settings.covers(ref.namespace or route.namespace)
    gateway_class = snapshot.gateway_classes.get(gateway.spec.gateway_class_name)
    return bool(gateway_class and gateway_class.is_ours)
