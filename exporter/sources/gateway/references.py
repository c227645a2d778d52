"""What one object may name of another: grants, namespaces, certificates and Services. Also what closes an object."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model.codec import first_problem
from exporter.model.conditions import Fault
from exporter.model.findings import Findings, quoted
from exporter.model.gateway_specs import (
    CONTROLLER,
    GROUP,
    FromNamespaces,
    LabelSelector,
    PolicyTarget,
    Reference,
    ServiceRef,
)
from exporter.model.match import wildcard_of
from exporter.model.objects import (
    BackendTlsPolicy,
    Gateway,
    GatewayObject,
    GatewayRoute,
    Namespaced,
    Service,
    ServicePort,
    Snapshot,
)
from exporter.model.record import missing_service
from exporter.model.route import Certificate, Route, ServerCheck
from exporter.model.selectors import Requirement, Selector
from exporter.model.settings import Balancer, Settings
from exporter.model.values import HOST_PATTERN, MAX_WILDCARD_LABELS
from exporter.sources.base import Choice, by_class
from exporter.sources.restrictions import annotated_access
from exporter.sources.tls import read_authority, sealed_secret

MAX_CA_BYTES = 128 * 1024
_OPERATORS = {"In": "in", "NotIn": "notin", "Exists": "exists", "DoesNotExist": "absent"}


def choice_for(gateway: Gateway, settings: Settings, snapshot: Snapshot) -> Choice:
    """Manifests need not hold the GatewayClass, which is seldom kept beside an application."""
    name = gateway.spec.gateway_class_name
    gateway_class = snapshot.gateway_classes.get(name)
    if gateway_class and gateway_class.spec.controller_name != CONTROLLER:
        return Choice(None, f"its class {quoted(name)} is another controller's")
    if not name or (snapshot.live and not gateway_class):
        return Choice(None, f"there is no GatewayClass {quoted(name)}", () if name in settings.classes else (name,))
    if not settings.covers(gateway.namespace):
        return Choice(None, "its namespace is not among this stack's")
    return by_class(name, settings)


def unknown_field(subject: GatewayObject) -> str:
    """Empty if it has none. One that we do not know may be a restriction."""
    return subject.unknown and f"{quoted(subject.unknown)} is no field that this release knows; correct it or remove it"


def refusal_of(holder: Namespaced, target: Reference, snapshot: Snapshot) -> Fault | None:
    """Why `holder` may not name `target`, if it may not."""
    namespace = target.namespace or holder.namespace
    if namespace == holder.namespace:
        return None
    asker = (GROUP, holder.kind, holder.namespace)
    for grant in snapshot.grants.get(namespace, ()):
        is_from = any((one.group, one.kind, one.namespace) == asker for one in grant.spec.holders)
        is_to = any(target.names(one.kind, one.group) and one.name in (None, target.name) for one in grant.spec.to)
        if is_from and is_to and not grant.unknown:
            return None
    return Fault(
        "RefNotPermitted",
        f"no ReferenceGrant lets it use the {target.kind} {quoted(target.ref_from(namespace))}; "
        f"add one to that namespace, from {holder.kind} in {holder.namespace}",
    )


def readable(holder: Namespaced, targets: Iterable[Reference], kind: str, snapshot: Snapshot) -> Iterator[str]:
    """The owners of those that are of that kind, and that `holder` may name."""
    for target in targets:
        if target.names(kind) and not refusal_of(holder, target, snapshot):
            yield f"{kind}/{target.ref_from(holder.namespace)}"


def is_hostname(text: str) -> bool:
    is_too_deep = text.startswith("*") and text.count(".") > MAX_WILDCARD_LABELS
    return len(text) <= 253 and bool(re.fullmatch(HOST_PATTERN, text)) and not is_too_deep


def admits(allowed: FromNamespaces | None, default: str, host: Namespaced, guest: str, snapshot: Snapshot) -> bool:
    """Whether `host` takes objects of the namespace `guest`."""
    which = (allowed and allowed.which) or default
    if which == "Selector" and allowed and allowed.selector:
        labels = {**snapshot.namespace_labels.get(guest, {}), "kubernetes.io/metadata.name": guest}
        return _selects(allowed.selector, labels)
    return which == "All" or (which == "Same" and guest == host.namespace)


def _selects(selector: LabelSelector, labels: dict[str, str]) -> bool:
    if any(term.operator not in _OPERATORS for term in selector.match_expressions):
        return False
    terms = (Requirement(t.key, _OPERATORS[t.operator], frozenset(t.values)) for t in selector.match_expressions)
    return selector.match_labels.items() <= labels.items() and Selector(tuple(terms)).matches(labels)


def ca_bundle(
    holder: Namespaced, targets: Iterable[Reference], snapshot: Snapshot, wrong_kind: str
) -> tuple[str, Fault | None]:
    """The certificates of the references that are good, and the first that is not. `wrong_kind` is a reason."""
    bundles, faults = [], []
    for target in targets:
        name = target.ref_from(holder.namespace)
        if not target.names("ConfigMap"):
            faults.append(Fault(wrong_kind, f"the CA {quoted(name)} is a {quoted(target.kind)}; use a ConfigMap"))
        elif refusal := refusal_of(holder, target, snapshot):
            faults.append(refusal)
        elif (config_map := snapshot.config_maps_by_name.get(name)) and (pem := _pem(config_map.data.get("ca.crt"))):
            bundles.append(pem)
        else:
            if config_map:
                problem = f"has no ca.crt with certificates in PEM, of at most {MAX_CA_BYTES // 1024} KiB"
            else:
                problem = "may not be read" if f"ConfigMap/{name}" in snapshot.forbidden else "does not exist"
            faults.append(Fault("InvalidCACertificateRef", f"the ConfigMap {quoted(name)} {problem}"))
    return "".join(dict.fromkeys(bundles)), next(iter(faults), None)


def _pem(text: str | None) -> str:
    if not isinstance(text, str) or len(text) > MAX_CA_BYTES:
        return ""
    authority = read_authority(text.encode(errors="replace"))
    return authority.certificates if authority else ""


@frozen
class Lookup:
    """What came of one reference to a TLS Secret."""

    certificate: Certificate | None = None  # with a fault, it is the last good one
    fault: Fault | None = None
    is_pending: bool = False  # its Secret may yet come, or this run cannot see it. That is no error.


@frozen
class Keyring:
    """Seals the certificates of one route."""

    balancer_name: str
    balancer: Balancer
    snapshot: Snapshot
    published: Route | None

    def look_up(self, holder: Namespaced, target: Reference, reason: str) -> Lookup:
        """`reason` is that of the condition, unless a grant is what it lacks."""
        name = target.ref_from(holder.namespace)
        if refusal := refusal_of(holder, target, self.snapshot):
            return Lookup(fault=refusal)
        if not target.names("Secret"):
            return Lookup(fault=Fault(reason, f"the certificate {quoted(name)} is not a Secret of the core group"))
        certificate, problem, is_pending = sealed_secret(
            name, self.balancer_name, self.balancer, self.snapshot, self.published
        )
        return Lookup(certificate, Fault(reason, problem) if problem else None, is_pending)


# The Services that a route's backendRefs name, and the BackendTLSPolicies that say how to reach them.


def resolve(route: GatewayRoute, ref: ServiceRef, snapshot: Snapshot) -> tuple[Service, ServicePort] | Fault:
    name, protocol = ref.ref_from(route.namespace), "UDP" if route.kind == "UDPRoute" else "TCP"
    if not ref.names("Service"):
        return Fault("InvalidKind", f"the backend {quoted(name)} is not a Service of the core group; point it at one")
    if refusal := refusal_of(route, ref, snapshot):
        return refusal
    if not (service := snapshot.services.get(name)):
        return Fault("BackendNotFound", missing_service("the backend Service", name, snapshot))
    if service.type == "ExternalName":
        return Fault("InvalidKind", f"the backend Service {name} is an ExternalName; use a Service with endpoints")
    offered = [port for port in service.ports if port.protocol == protocol]
    if port := next((port for port in offered if port.port == ref.port), None):
        return service, port
    known = ", ".join(str(port.port) for port in offered) or "none"
    return Fault("BackendNotFound", f"the backend Service {name} has no {protocol} port {ref.port}; it has {known}")


def targets_in(policy: BackendTlsPolicy, service: str) -> list[PolicyTarget]:
    targets = policy.spec.target_refs
    return [target for target in targets if target.names("Service") and f"{policy.namespace}/{target.name}" == service]


def policy_at(service: str, section: str | None, snapshot: Snapshot) -> BackendTlsPolicy | None:
    """The oldest of those that name that port, or with None the whole Service."""
    policies = snapshot.tls_policies.get(service, ())
    return next((one for one in policies if any(at.section_name == section for at in targets_in(one, service))), None)


def policy_for(service: Service, port: ServicePort, snapshot: Snapshot) -> BackendTlsPolicy | None:
    return policy_at(service.ref, port.name, snapshot) or policy_at(service.ref, None, snapshot)


@frozen
class Verification:
    """What a policy asks. With a refusal, its backends get no traffic."""

    check: ServerCheck | None = None
    refusal: Fault | None = None
    unresolved: Fault | None = None
    sni: str | None = None
    caveat: str = ""  # how the check differs from what is asked


def verification_of(policy: BackendTlsPolicy, snapshot: Snapshot) -> Verification:
    validation = policy.spec.validation
    if problem := unknown_field(policy) or _bad_value(policy):
        return Verification(refusal=Fault("Invalid", problem))
    ca, fault = ca_bundle(policy, validation.ca_certificate_refs, snapshot, "InvalidKind")
    if fault:
        return Verification(refusal=Fault("Invalid" if ca else "NoValidCACertificate", fault.message), unresolved=fault)
    names = tuple(name.hostname or name.uri for name in validation.subject_alt_names)
    try:
        return _by_handshake(ServerCheck(ca=ca or None, names=names), validation.hostname)
    except ValidationError as error:
        return Verification(refusal=Fault("Invalid", first_problem(error)))


def _by_handshake(check: ServerCheck, hostname: str) -> Verification:
    """Before it sends a request, HAProxy can verify one name, and only the one that it gives as the SNI."""
    if not check.names or hostname in check.names or wildcard_of(hostname) in check.names:
        return Verification(check.model_copy(update={"names": ()}), sni=hostname)
    remedy = f"add {hostname} to its subjectAltNames"
    if name := next((name for name in check.names if is_hostname(name) and "*" not in name), None):
        caveat = f"servers are asked for {name}, and must be valid for it, since only the SNI can be verified; {remedy}"
        return Verification(check, sni=name, caveat=caveat)
    caveat = (
        f"its subjectAltNames are checked only on the response, so any server whose certificate is from its CAs and "
        f"valid for {hostname} gets the request; to verify the server first, name it by a Hostname of its own"
    )
    return Verification(check, sni=hostname, caveat=caveat)


def _bad_value(policy: BackendTlsPolicy) -> str:
    validation = policy.spec.validation
    if policy.spec.options:
        return f"the option {quoted(min(policy.spec.options))} is not known; remove it"
    if not is_hostname(validation.hostname) or "*" in validation.hostname:
        return f"{quoted(validation.hostname)} is no hostname; write one such as web.example.net"
    if validation.well_known != ("" if validation.ca_certificate_refs else "System"):
        return "give it either caCertificateRefs, or `wellKnownCACertificates: System`"
    return ""


# What closes an object of Gateway API: an unknown field, or an annotation that may restrict access.


def _refusals(subject: GatewayObject, balancer: Balancer) -> list[str]:
    refusals = list(annotated_access(subject, balancer).refusals) if subject.annotations else []
    # Other implementations put these on a LoadBalancer Service, where they restrict its clients.
    if isinstance(subject, Gateway) and (asked := subject.spec.infrastructure) and asked.annotations:
        access = annotated_access(replace(subject, annotations=asked.annotations), balancer)
        refusals += (f"in spec.infrastructure, {refusal}" for refusal in access.refusals)
    return refusals


def closure_of(balancer: Balancer, *subjects: GatewayObject) -> Fault | None:
    """Why one of them lets nobody in, if one does."""
    for subject in subjects:
        if refusals := [unknown_field(subject)] if subject.unknown else _refusals(subject, balancer):
            return Fault("Invalid", f"{subject.owner} is closed: {refusals[0]}")
    return None


def report_annotations(subject: GatewayObject, balancer: Balancer, findings: Findings) -> None:
    findings.error(subject.owner, *_refusals(subject, balancer))
    if subject.annotations:
        findings.warn(subject.owner, *annotated_access(subject, balancer).warnings)
