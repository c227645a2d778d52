"""The routes and statuses of Gateways and ListenerSets, which open the listeners that other routes join."""

import hashlib
import ipaddress
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from exporter.model.codec import UnreadableDocument, decode
from exporter.model.conditions import (
    DIGEST_ANNOTATION,
    Condition,
    Fault,
    GatewayService,
    GatewayStatus,
    service_places,
    stamped,
    unless,
)
from exporter.model.findings import Broken, Findings, NoListener, quoted
from exporter.model.gateway_specs import GROUP, Infrastructure
from exporter.model.keys import route_key
from exporter.model.kinds import KINDS, SERVICE_NAME_LABEL
from exporter.model.objects import FIELD_MANAGER, Gateway, GatewayObject, ListenerSet, Namespaced, Snapshot
from exporter.model.published import Published
from exporter.model.route import VERSION, Listener, Route
from exporter.model.settings import Balancer, Settings
from exporter.model.values import canonical_address, is_address
from exporter.sources.backends import BackendMaker
from exporter.sources.base import AddressWish, Choice, Draft, ShownLease, Source, by_class
from exporter.sources.gateway.listeners import (
    Judged,
    Parent,
    client_check_on,
    is_listener_of,
    judge_listeners,
    takes_set,
)
from exporter.sources.gateway.references import (
    Keyring,
    Lookup,
    choice_for,
    closure_of,
    readable,
    refusal_of,
    report_annotations,
    unknown_field,
)

T = TypeVar("T", bound=GatewayObject)


class GatewayApiSource(Source[T]):
    def is_listed(self, settings: Settings) -> bool:
        """Not with the rest, since a cluster may lack its CRD."""
        return False

    def services(self, subject: T, settings: Settings) -> list[str]:
        return []


class JoiningSource(GatewayApiSource[T]):
    """Its balancer and its address are its Gateway's, so `planner/attaching.py` drafts it once those are known."""

    joins = True

    def choose(self, subject: T, settings: Settings) -> Choice:
        return Choice(None, "it names no Gateway of this stack")

    def draft(self, subject: T, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        raise NoListener("its Gateway has no address yet")


class GatewaySource(GatewayApiSource[Gateway]):
    kind = KINDS["Gateway"]
    short_names = ("gtw",)

    def choose(self, gateway: Gateway, settings: Settings) -> Choice:
        return by_class(gateway.spec.gateway_class_name, settings)

    def choose_in(self, gateway: Gateway, settings: Settings, snapshot: Snapshot) -> Choice:
        return choice_for(gateway, settings, snapshot)

    def named(self, gateway: Gateway, snapshot: Snapshot) -> Iterator[str]:
        yield from _secrets_of(gateway, snapshot)
        yield from readable(gateway, filter(None, [gateway.spec.client_certificate_ref]), "Secret", snapshot)
        for validation in filter(None, gateway.spec.validations.values()):
            yield from readable(gateway, validation.ca_certificate_refs, "ConfigMap", snapshot)

    def draft(self, gateway: Gateway, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        keyring = keyring_of(gateway, maker.balancer_name, settings, maker.snapshot, maker.published)
        listeners = judge_listeners(gateway, gateway, keyring)
        report_listeners(gateway, listeners, maker.findings)
        report_annotations(gateway, maker.balancer, maker.findings)
        report_lookup(gateway, "its client certificate", client_certificate(gateway, keyring), maker.findings)
        if fault := _refusal(gateway, listeners, maker.snapshot) or _unusable_address(gateway):
            raise Broken(fault.message)
        if gateway.spec.default_scope != "None":
            maker.findings.warn(gateway.owner, "defaultScope has no effect; name it in each route's parentRefs")
        requested = [canonical_address(address.value) for address in gateway.spec.addresses if address.value]
        versions = [6 if ":" in address else 4 for address in requested] or [4]
        if len(gateway.spec.addresses) > 1 and len(versions) == 1:  # An entry without a value takes the other version.
            versions.append(6 if versions[0] == 4 else 4)
        first, second, *_ = (*requested, "", "")
        wish = AddressWish(first, tuple(versions), also_requested=second)
        return Draft(gateway.owner, maker.balancer_name, opening_route(gateway, gateway, listeners, [None]), wish)

    def restricted(
        self, gateway: Gateway, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        return _restricted(gateway, gateway, route, snapshot)

    def shown_lease(self, gateway: Gateway, choice: Choice) -> ShownLease:
        ports = tuple(listener.port for listener in gateway.spec.listeners)
        return ShownLease(gateway.status.addresses, ports, ours=gateway.status.ours)


class ListenerSetSource(JoiningSource[ListenerSet]):
    kind = KINDS["ListenerSet"]
    short_names = ("lset",)

    def choose_in(self, listener_set: ListenerSet, settings: Settings, snapshot: Snapshot) -> Choice:
        gateway = snapshot.gateways.get(listener_set.gateway)
        if gateway and (balancer := choice_for(gateway, settings, snapshot).balancer):
            return Choice(balancer, f"its parent is {gateway.owner}")
        return self.choose(listener_set, settings)

    def named(self, listener_set: ListenerSet, snapshot: Snapshot) -> Iterator[str]:
        gateway = snapshot.gateways.get(listener_set.gateway)
        if gateway and takes_set(gateway, listener_set, snapshot):
            yield from _secrets_of(listener_set, snapshot)

    def restricted(
        self, listener_set: ListenerSet, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        name = next((listener.gateway.name for listener in route.listeners if listener.gateway), "")
        if not (gateway := snapshot.gateways.get(name)):
            return route
        if not takes_set(gateway, listener_set, snapshot):
            return route.model_copy(update={"listeners": (), "certificates": ()})
        return _restricted(listener_set, gateway, route, snapshot)


def _secrets_of(parent: Parent, snapshot: Snapshot) -> Iterator[str]:
    targets = (target for spec in parent.spec.listeners if spec.tls for target in spec.tls.certificate_refs)
    return readable(parent, targets, "Secret", snapshot)


def _restricted(parent: Parent, gateway: Gateway, route: Route, snapshot: Snapshot) -> Route:
    """With today's check of clients, and without the certificates whose grants have gone."""

    def current(listener: Listener) -> Listener:
        if listener.protocol != "https" or (listener.gateway and listener.gateway.stream == "passthrough"):
            return listener
        check, fault = client_check_on(listener.port, gateway, snapshot)
        specs = (spec for spec in parent.spec.listeners if is_listener_of(spec, listener))
        targets = (target for spec in specs if spec.tls for target in spec.tls.certificate_refs)
        if (fault and not check) or any(refusal_of(parent, target, snapshot) for target in targets):
            return listener.model_copy(update={"closed": True, "certificates": ()})
        return listener.model_copy(update={"client_check": check or listener.client_check})

    listeners = tuple(map(current, route.listeners))
    if parent.unknown:  # That field may be a restriction.
        listeners = tuple(listener.model_copy(update={"closed": True}) for listener in listeners)
    used = {fingerprint for listener in listeners for fingerprint in listener.certificates}
    certificates = tuple(certificate for certificate in route.certificates if certificate.fingerprint in used)
    return route.model_copy(update={"listeners": listeners, "certificates": certificates})


def keyring_of(
    subject: Namespaced, balancer: str, settings: Settings, snapshot: Snapshot, published: Published
) -> Keyring:
    key = route_key(settings.kv_prefix, balancer, settings.cluster_id, subject.kind, subject.namespace, subject.name)
    route = None
    if (entry := published.entries.get(key)) and '"certificates"' in entry.value:
        with suppress(UnreadableDocument):
            route = decode(Route, entry.value)
    return Keyring(balancer, settings.balancers[balancer], snapshot, route)


def client_certificate(gateway: Gateway, keyring: Keyring) -> Lookup:
    target = gateway.spec.client_certificate_ref
    return keyring.look_up(gateway, target, "InvalidClientCertificateRef") if target else Lookup()


def opening_route(
    parent: Parent, gateway: Gateway, listeners: Sequence[Judged], addresses: Sequence[str | None]
) -> Route:
    placed = [listener for listener in listeners if not listener.refusal]
    lookups = (lookup for listener in placed if not listener.fault for lookup in listener.lookups)
    certificates = {lookup.certificate.secret: lookup.certificate for lookup in lookups if lookup.certificate}
    return Route(
        version=VERSION,
        kind=parent.kind,
        namespace=parent.namespace,
        name=parent.name,
        shared=True,
        listeners=tuple(listener.opened(gateway, address) for address in addresses for listener in placed),
        backends={},
        certificates=tuple(certificates[name] for name in sorted(certificates)),
    )


def report_listeners(parent: Parent, listeners: Sequence[Judged], findings: Findings) -> None:
    for listener in listeners:
        where = f"listener {quoted(listener.spec.name)}"
        for lookup in listener.lookups:
            report_lookup(parent, where, lookup, findings)
        for fault in (listener.refusal, listener.unresolved):
            if fault and all(fault != lookup.fault for lookup in listener.lookups):
                findings.error(parent.owner, f"{where}: {fault.message} ({fault.reason})")


def report_lookup(subject: Namespaced, where: str, lookup: Lookup, findings: Findings) -> None:
    if lookup.fault:
        report = findings.warn if lookup.is_pending else findings.error
        report(subject.owner, f"{where}: {lookup.fault.message} ({lookup.fault.reason})")
    elif lookup.is_pending and not lookup.certificate:
        findings.warn(subject.owner, f"{where}: this run cannot see its Secret; one that can will publish it")


def _refusal(gateway: Gateway, listeners: Sequence[Judged], snapshot: Snapshot) -> Fault | None:
    """Why it is not accepted."""
    spec, gateway_class = gateway.spec, snapshot.gateway_classes.get(gateway.spec.gateway_class_name)
    if gateway.unknown:
        return Fault("Invalid", unknown_field(gateway))
    if any(holder and holder.parameters_ref for holder in (spec.infrastructure, gateway_class and gateway_class.spec)):
        return Fault("InvalidParameters", "a balancer takes its settings from the stack; remove the parametersRef")
    if other := next((address for address in spec.addresses if address.type != "IPAddress"), None):
        return Fault("UnsupportedAddress", f"an address has the type {quoted(other.type)}; use IPAddress")
    if all(listener.refusal for listener in listeners):
        return Fault("ListenersNotValid", "it has no listener that can be served; correct one")
    return None


def _unusable_address(gateway: Gateway) -> Fault | None:
    values = [address.value for address in gateway.spec.addresses if address.value]
    if wrong := next((value for value in values if not is_address(value)), None):
        return Fault("AddressNotUsable", f"{quoted(wrong)} is not an IP address; correct it")
    if len(gateway.spec.addresses) > 2 or len({":" in value for value in values}) < len(values):
        return Fault("AddressNotUsable", "it can have one address of each IP version; remove the others")
    return None


def gateway_status(
    gateway: Gateway, keyring: Keyring, addresses: Sequence[str], failure: str | None, is_drafted: bool
) -> GatewayStatus:
    """`failure` is why it is not served as it asks. If it `is_drafted`, that was for want of an address."""
    listeners = judge_listeners(gateway, gateway, keyring)
    refusal, unserved = _refusal(gateway, listeners, keyring.snapshot), closure_of(keyring.balancer, gateway)
    if failure is not None:
        is_static = any(address.value for address in gateway.spec.addresses)
        reason = ("AddressNotUsable" if is_static else "AddressNotAssigned") if is_drafted else "Invalid"
        unserved = (
            Fault("Invalid", refusal.message) if refusal else _unusable_address(gateway) or Fault(reason, failure)
        )
    unresolved = client_certificate(gateway, keyring).fault
    if not unresolved and (names := [listener.spec.name for listener in listeners if listener.unresolved]):
        unresolved = Fault("ListenersNotResolved", f"see the listeners {', '.join(names)}")
    conditions = [_accepted(refusal, listeners), unless(unserved, "Programmed"), unless(unresolved, "ResolvedRefs")]
    if any(one and one.mode == "AllowInsecureFallback" for one in gateway.spec.validations.values()):
        message = "clients are admitted without a valid certificate"
        conditions.append(Condition("InsecureFrontendValidationMode", True, "ConfigurationChanged", message))
    status = _status(gateway, conditions, listeners, unserved)
    status["addresses"] = [{"type": "IPAddress", "value": address} for address in addresses]
    return GatewayStatus(gateway, status | {"attachedListenerSets": 0})


def set_refusal(listener_set: ListenerSet, gateway: Gateway, snapshot: Snapshot) -> Fault | None:
    if takes_set(gateway, listener_set, snapshot):
        return None
    return Fault("NotAllowed", f"{gateway.owner} takes no ListenerSet of its namespace; see its allowedListeners")


def set_status(
    listener_set: ListenerSet, listeners: Sequence[Judged], refusal: Fault | None, unserved: Fault | None
) -> GatewayStatus:
    if not refusal and all(listener.fault for listener in listeners):
        refusal = Fault("ListenersNotValid", "it has no listener that can be served")
    conditions = [_accepted(refusal, listeners), unless(refusal or unserved, "Programmed")]
    status = GatewayStatus(listener_set, _status(listener_set, conditions, listeners, unserved))
    return status if refusal else replace(status, attached=((f"Gateway/{listener_set.gateway}", ""),))


def _accepted(refusal: Fault | None, listeners: Sequence[Judged]) -> Condition:
    if not refusal and (names := [listener.spec.name for listener in listeners if listener.refusal or listener.no_ca]):
        return Condition("Accepted", True, "ListenersNotValid", f"these are not accepted: {', '.join(names)}")
    return unless(refusal, "Accepted")


def _status(
    parent: Parent, conditions: Sequence[Condition], listeners: Sequence[Judged], unserved: Fault | None
) -> dict[str, Any]:
    return {
        "conditions": stamped(conditions, parent),
        "listeners": [listener.status(parent, unserved) for listener in listeners],
    }


# The Service that gives a Gateway a name in the cluster's DNS, and carries its `infrastructure` metadata.


def gateway_service(
    gateway: Gateway, addresses: Sequence[str], balancer: Balancer, snapshot: Snapshot, findings: Findings
) -> GatewayService | None:
    asked = gateway.spec.infrastructure or Infrastructure()
    if not balancer.gateway_services:
        if asked.labels or asked.annotations:
            findings.warn(
                gateway.owner,
                "nothing in the cluster is made for it, so its infrastructure labels and annotations have no effect; "
                "remove them, or have an operator set gatewayServices on its balancer",
            )
        return None
    _, name = service_places(gateway.name)[-1]
    existing = snapshot.services.get(f"{gateway.namespace}/{name}")
    shown = existing.annotations.get(DIGEST_ANNOTATION) if existing else ""
    if shown is None or not re.fullmatch("[a-z][-a-z0-9]{0,62}", name):
        findings.warn(
            gateway.owner, f"it gets no Service, since the name {name} is taken or is no DNS label; rename it"
        )
        return None
    owner = {"apiVersion": KINDS["Gateway"].api_version, "kind": "Gateway", "name": gateway.name, "uid": gateway.uid}
    labels = asked.labels | {f"{GROUP}/gateway-name": gateway.name}
    sockets = sorted({("UDP" if one.protocol == "UDP" else "TCP", one.port) for one in gateway.spec.listeners})
    ports = [{"name": f"{protocol.lower()}-{port}", "protocol": protocol, "port": port} for protocol, port in sockets]
    # Kubernetes refuses a loopback endpoint.
    usable = [at for at in map(ipaddress.ip_address, addresses) if not (at.is_loopback or at.is_unspecified)]
    of_slices = labels | {SERVICE_NAME_LABEL: name, "endpointslice.kubernetes.io/managed-by": FIELD_MANAGER}
    bodies: list[dict[str, Any]] = [
        {
            "metadata": {"labels": of_slices},
            "addressType": f"IPv{version}",
            "ports": ports,
            "endpoints": [{"addresses": [str(at)]} for at in usable if at.version == version],
        }
        for version in (4, 6)
    ]
    spec = {"clusterIP": "None", "ipFamilyPolicy": "RequireDualStack", "ports": ports}
    bodies.append({"metadata": {"labels": labels}, "spec": spec})
    for body in bodies:
        body["metadata"] |= {"annotations": dict(asked.annotations), "ownerReferences": [owner]}
    digest = hashlib.sha256(json.dumps(bodies, sort_keys=True).encode()).hexdigest()[:16]
    for body in bodies:
        body["metadata"]["annotations"][DIGEST_ANNOTATION] = digest
    text = json.dumps(bodies, sort_keys=True)
    return GatewayService(
        namespace=gateway.namespace, name=gateway.name, uid=gateway.uid, text=text, is_current=shown == digest
    )
