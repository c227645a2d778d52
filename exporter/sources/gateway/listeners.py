"""Judges the listeners of a Gateway and of its ListenerSets: their values, their conflicts and their TLS."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from exporter.frozen import frozen
from exporter.model.conditions import Condition, Fault, stamped, unless
from exporter.model.features import Feature
from exporter.model.findings import quoted
from exporter.model.gateway_specs import GROUP, ListenerSpec
from exporter.model.objects import Gateway, ListenerSet, Snapshot
from exporter.model.route import ClientCheck, GatewayListener, Listener, Protocol
from exporter.model.settings import Balancer
from exporter.sources.base import reserved_ports
from exporter.sources.gateway.references import Keyring, Lookup, admits, ca_bundle, is_hostname

Parent = Gateway | ListenerSet

PROTOCOLS: dict[str, Protocol] = {"HTTP": "http", "HTTPS": "https", "TLS": "https", "TCP": "tcp", "UDP": "udp"}
_KINDS = {
    "HTTP": ("HTTPRoute", "GRPCRoute"),
    "HTTPS": ("HTTPRoute", "GRPCRoute"),
    "TLS": ("TLSRoute",),
    "TCP": ("TCPRoute",),
    "UDP": ("UDPRoute",),
}


def supported_kinds(spec: ListenerSpec) -> list[str]:
    possible, asked = _KINDS.get(spec.protocol, ()), spec.allowed_routes.kinds if spec.allowed_routes else ()
    return [kind for kind in possible if not asked or any((one.group, one.kind) == (GROUP, kind) for one in asked)]


def hostname_of(spec: ListenerSpec) -> str | None:
    return None if spec.protocol in ("TCP", "UDP") else spec.hostname or None


def stream_of(spec: ListenerSpec) -> Literal["passthrough", "terminate"] | None:
    if spec.protocol != "TLS":
        return None
    return "passthrough" if spec.tls and spec.tls.mode == "Passthrough" else "terminate"


def is_listener_of(spec: ListenerSpec, listener: Listener) -> bool:
    ours = (spec.port, PROTOCOLS.get(spec.protocol), hostname_of(spec), stream_of(spec))
    gateway = listener.gateway
    return gateway is not None and ours == (listener.port, listener.protocol, gateway.hostname, gateway.stream)


def takes_set(gateway: Gateway, listener_set: ListenerSet, snapshot: Snapshot) -> bool:
    allowed = gateway.spec.allowed_listeners
    return admits(allowed.namespaces if allowed else None, "None", gateway, listener_set.namespace, snapshot)


@frozen
class Judged:
    spec: ListenerSpec
    refusal: Fault | None = None  # it is not accepted, and takes no port
    no_ca: Fault | None = None  # it is not accepted, but keeps its place, closed
    unresolved: Fault | None = None
    lookups: tuple[Lookup, ...] = ()
    client_check: ClientCheck | None = None

    @property
    def fault(self) -> Fault | None:
        """Why it serves nothing."""
        if self.refusal or self.no_ca:
            return self.refusal or self.no_ca
        faults = [lookup.fault for lookup in self.lookups if lookup.fault and not lookup.certificate]
        return Fault("Invalid", faults[0].message) if faults and len(faults) == len(self.lookups) else None

    def opened(self, gateway: Gateway, address: str | None = None) -> Listener:
        spec, fingerprints = self.spec, (one.certificate.fingerprint for one in self.lookups if one.certificate)
        return Listener(
            protocol=PROTOCOLS[spec.protocol],
            address=address,
            port=spec.port,
            rules=(),
            gateway=GatewayListener(name=gateway.ref, hostname=hostname_of(spec), stream=stream_of(spec)),
            certificates=() if self.fault else tuple(dict.fromkeys(fingerprints)),
            client_check=self.client_check,
            closed=bool(self.fault),
        )

    def status(self, parent: Parent, unserved: Fault | None) -> dict[str, Any]:
        """`unserved` is why its parent is not programmed. The routes are counted once they are all planned."""
        conflict = self.refusal if self.refusal and self.refusal.reason.endswith("Conflict") else None
        fault = self.fault or (unserved and Fault("Pending", unserved.message))
        conditions = [
            unless(self.refusal or self.no_ca, "Accepted"),
            unless(fault if conflict or not self.fault else Fault("Invalid", self.fault.message), "Programmed"),
            unless(self.unresolved, "ResolvedRefs"),
            Condition("Conflicted", True, *conflict) if conflict else Condition("Conflicted", False, "NoConflicts"),
        ]
        return {
            "name": self.spec.name,
            "supportedKinds": [{"group": GROUP, "kind": kind} for kind in supported_kinds(self.spec)],
            "attachedRoutes": 0,
            "conditions": stamped(conditions, parent),
        }


def judge_listeners(parent: Parent, gateway: Gateway, keyring: Keyring) -> list[Judged]:
    """The Gateway's own listeners win a conflict, and then those of the oldest ListenerSet."""
    taken = _Sockets()
    for senior in _seniors(parent, gateway, keyring):
        taken.take(senior.spec.listeners, keyring.balancer)
    refusals = taken.take(parent.spec.listeners, keyring.balancer)
    return [
        _with_references(Judged(spec, refusal, unresolved=_wrong_kinds(spec)), parent, gateway, keyring)
        for spec, refusal in zip(parent.spec.listeners, refusals, strict=True)
    ]


def _seniors(parent: Parent, gateway: Gateway, keyring: Keyring) -> Iterator[Parent]:
    if isinstance(parent, ListenerSet):
        yield gateway
        for other in keyring.snapshot.listener_sets_by_gateway.get(gateway.ref, ()):
            is_served = takes_set(gateway, other, keyring.snapshot) and keyring.balancer.admits(other.namespace)
            if other.seniority < parent.seniority and is_served:
                yield other


class _Sockets:
    """The ports and hostnames of one Gateway that are given out."""

    def __init__(self) -> None:
        self._protocols: dict[tuple[bool, int], str] = {}
        self._hostnames: set[tuple[tuple[bool, int], str | None]] = set()

    def take(self, specs: Sequence[ListenerSpec], balancer: Balancer) -> list[Fault | None]:
        """Each listener's refusal. Of one object's listeners that clash, all lose."""
        refusals = [_bad_value(spec, balancer) or self._conflict(spec) for spec in specs]
        left = [spec for spec, refusal in zip(specs, refusals, strict=True) if not refusal]
        protocols = Counter(socket for socket, _ in {(_socket(spec), PROTOCOLS[spec.protocol]) for spec in left})
        hostnames = Counter((_socket(spec), hostname_of(spec)) for spec in left)
        for place, spec in enumerate(specs):
            if refusals[place]:
                continue
            if protocols[_socket(spec)] > 1:
                refusals[place] = _protocol_conflict(spec)
            elif hostnames[_socket(spec), hostname_of(spec)] > 1:
                refusals[place] = _hostname_conflict(spec)
            else:
                self._protocols[_socket(spec)] = PROTOCOLS[spec.protocol]
                self._hostnames.add((_socket(spec), hostname_of(spec)))
        return refusals

    def _conflict(self, spec: ListenerSpec) -> Fault | None:
        if self._protocols.get(_socket(spec)) not in (None, PROTOCOLS[spec.protocol]):
            return _protocol_conflict(spec)
        return _hostname_conflict(spec) if (_socket(spec), hostname_of(spec)) in self._hostnames else None


def _socket(spec: ListenerSpec) -> tuple[bool, int]:
    return spec.protocol == "UDP", spec.port


def _protocol_conflict(spec: ListenerSpec) -> Fault:
    return Fault("ProtocolConflict", f"another listener has port {spec.port} with another protocol; move one")


def _hostname_conflict(spec: ListenerSpec) -> Fault:
    return Fault("HostnameConflict", f"another listener has port {spec.port} with the same hostname; change one")


def _bad_value(spec: ListenerSpec, balancer: Balancer) -> Fault | None:
    if spec.protocol not in PROTOCOLS:
        return Fault("UnsupportedProtocol", f"its protocol is {quoted(spec.protocol)}; use {', '.join(PROTOCOLS)}")
    if lacking := _beyond_a_cloud(spec, balancer):
        return lacking
    is_status_port = balancer.kubernetes and spec.port == balancer.kubernetes.status_port and spec.protocol != "UDP"
    if not 1 <= spec.port <= 65535 or is_status_port or any(spec.port in span for span in reserved_ports(balancer)):
        return Fault("PortUnavailable", f"port {spec.port} is out of range, or its balancer reserves it; use another")
    if spec.hostname and not is_hostname(spec.hostname):
        return Fault("UnsupportedValue", f"{quoted(spec.hostname)} is no hostname; write one such as *.example.net")
    if spec.tls and spec.tls.options:
        return Fault("UnsupportedValue", f"the TLS option {quoted(min(spec.tls.options))} is not known; remove it")
    modes = {"HTTPS": ("Terminate",), "TLS": ("Terminate", "Passthrough")}.get(spec.protocol, ())
    if spec.tls and spec.tls.mode not in modes:
        return Fault("UnsupportedValue", f"{spec.protocol} cannot have the TLS mode {quoted(spec.tls.mode)}")
    return None


def _beyond_a_cloud(spec: ListenerSpec, balancer: Balancer) -> Fault | None:
    features, target = balancer.support.features, balancer.target
    if Feature.GATEWAY in features:
        return None
    takes = {
        "HTTP": Feature.HTTP in features,
        "TCP": Feature.TCP in features,
        "UDP": "UDP" in balancer.support.transports,
    }
    if not takes.get(spec.protocol):
        return Fault("UnsupportedProtocol", f"the target {target} serves no {spec.protocol} on a Gateway; use another")
    if "*" in (hostname_of(spec) or ""):
        return Fault("UnsupportedValue", f"the target {target} serves no wildcard on a Gateway; name each host")
    return None


def _wrong_kinds(spec: ListenerSpec) -> Fault | None:
    for asked in spec.allowed_routes.kinds if spec.allowed_routes else ():
        if asked.group != GROUP or asked.kind not in _KINDS.get(spec.protocol, ()):
            return Fault("InvalidRouteKinds", f"its protocol takes no {quoted(asked.kind)}; remove that kind")
    return None


def _with_references(judged: Judged, parent: Parent, gateway: Gateway, keyring: Keyring) -> Judged:
    spec = judged.spec
    if PROTOCOLS.get(spec.protocol) != "https" or stream_of(spec) == "passthrough":
        return judged
    targets, reason = spec.tls.certificate_refs if spec.tls else (), "InvalidCertificateRef"
    lookups = [keyring.look_up(parent, target, reason) for target in targets]
    lookups = lookups or [Lookup(fault=Fault(reason, "it ends TLS, and has no certificateRefs; name a Secret"))]
    check, bad_ca = client_check_on(spec.port, gateway, keyring.snapshot)
    faults = (*(lookup.fault for lookup in lookups), bad_ca, judged.unresolved)
    return replace(
        judged,
        no_ca=Fault("NoValidCACertificate", bad_ca.message) if bad_ca and not check else None,
        unresolved=next(filter(None, faults), None),
        lookups=tuple(lookups),
        client_check=check,
    )


def client_check_on(port: int | None, gateway: Gateway, snapshot: Snapshot) -> tuple[ClientCheck | None, Fault | None]:
    """With a fault and no check, the port must serve nobody."""
    validations = gateway.spec.validations
    if not (validation := validations.get(port, validations[None])):
        return None, None
    ca, fault = ca_bundle(gateway, validation.ca_certificate_refs, snapshot, "InvalidCACertificateKind")
    if not ca:
        return None, fault or Fault("InvalidCACertificateRef", "its validation has no caCertificateRefs; name one")
    return ClientCheck(ca=ca, optional=validation.mode == "AllowInsecureFallback"), fault
