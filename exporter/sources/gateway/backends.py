"""The Services that a route's backendRefs name, and the BackendTLSPolicies that say how to reach them."""

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model.codec import first_problem
from exporter.model.conditions import Fault
from exporter.model.findings import quoted
from exporter.model.gateway_specs import PolicyTarget, ServiceRef
from exporter.model.match import wildcard_of
from exporter.model.objects import BackendTlsPolicy, GatewayRoute, Service, ServicePort, Snapshot
from exporter.model.record import missing_service
from exporter.model.route import ServerCheck
from exporter.sources.gateway.listeners import is_hostname
from exporter.sources.gateway.references import ca_bundle, refusal_of, unknown_field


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
