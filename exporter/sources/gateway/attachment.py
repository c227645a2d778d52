"""Which listeners each of a route's parentRefs gives it, and with which hostnames."""

from collections.abc import Sequence

from exporter.frozen import frozen
from exporter.model.conditions import Fault
from exporter.model.gateway_specs import GROUP, ListenerSpec, ParentRef
from exporter.model.match import gateway_names_for
from exporter.model.objects import Gateway, GatewayRoute, ListenerSet, Snapshot
from exporter.model.settings import Settings
from exporter.sources.base import refusal_of_namespace
from exporter.sources.gateway.listeners import Parent, hostname_of, supported_kinds, takes_set
from exporter.sources.gateway.references import admits, choice_for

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
