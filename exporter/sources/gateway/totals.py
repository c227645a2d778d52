"""The statuses that depend on all the routes together: the counts on listeners, the policies, and the classes.

They are worked out from the routes' own statuses, so a new route has no other route planned again.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from exporter.model.conditions import Fault, GatewayStatus, stamped, unless
from exporter.model.features import Feature
from exporter.model.findings import Findings
from exporter.model.gateway_specs import CONTROLLER, GROUP
from exporter.model.objects import BackendTlsPolicy, GatewayClass, Snapshot
from exporter.model.settings import Balancer, Settings
from exporter.sources.base import by_class
from exporter.sources.gateway.references import choice_for, policy_at, targets_in, verification_of

_MOST_ANCESTORS = 16
_OF_GATEWAYS = """
    AddressEmpty BackendClientCertificate FrontendClientCertificateValidation
    FrontendClientCertificateValidationInsecureFallback HTTPListenerIsolation HTTPSListenerDetectMisdirectedRequests
    Port8080 StaticAddresses
"""
_OF_HTTP_ROUTES = """
    303RedirectStatusCode 307RedirectStatusCode 308RedirectStatusCode BackendProtocolH2C BackendProtocolWebSocket
    BackendRequestHeaderModification BackendTimeout CORS DestinationPortMatching HostRewrite MethodMatching
    NamedRouteRule ParentRefPort PathRedirect PathRewrite PortRedirect QueryParamMatching RequestMirror
    RequestMultipleMirrors RequestPercentageMirror RequestTimeout ResponseHeaderModification Retry RetryBackendTimeout
    RetryConnectionError SchemeRedirect
"""
_OTHERS = """
    BackendTLSPolicy BackendTLSPolicySANValidation Gateway GRPCRoute GRPCRouteNamedRouteRule HTTPRoute ListenerSet
    ReferenceGrant TCPRoute TLSRoute TLSRouteModeMixed TLSRouteModeTerminate UDPRoute
"""
SUPPORTED_FEATURES = (
    *(f"Gateway{name}" for name in _OF_GATEWAYS.split()),
    *(f"HTTPRoute{name}" for name in _OF_HTTP_ROUTES.split()),
    *_OTHERS.split(),
)


def needs_totals(status: GatewayStatus) -> bool:
    return "listeners" in status.status


def with_totals(
    planned: Sequence[GatewayStatus], settings: Settings, snapshot: Snapshot, findings: Findings
) -> tuple[GatewayStatus, ...]:
    if not (planned or (settings.balancers and snapshot.gateway_classes)):
        return ()
    counts = Counter(listener for status in planned for listener in status.attached)
    gateways: dict[str, set[str]] = {}
    for service, gateway in (use for status in planned for use in status.policies):
        gateways.setdefault(service, set()).add(gateway)
    statuses = [_counted(status, counts) if needs_totals(status) else status for status in planned]
    statuses += (
        replace(status, is_live=snapshot.live) for status in _of_the_rest(gateways, settings, snapshot, findings)
    )
    return tuple(sorted(statuses, key=lambda status: status.subject.owner))


def _counted(status: GatewayStatus, counts: Counter[tuple[str, str]]) -> GatewayStatus:
    owner, fields = status.subject.owner, dict(status.status)
    fields["listeners"] = [{**one, "attachedRoutes": counts[owner, one["name"]]} for one in fields["listeners"]]
    if "attachedListenerSets" in fields:
        fields["attachedListenerSets"] = counts[owner, ""]
    return replace(status, status=fields)


def _of_the_rest(
    gateways: dict[str, set[str]], settings: Settings, snapshot: Snapshot, findings: Findings
) -> Iterator[GatewayStatus]:
    for subject in snapshot.objects:
        if isinstance(subject, GatewayClass) and subject.is_ours:
            yield _class_status(subject, settings, findings)
        elif isinstance(subject, BackendTlsPolicy) and settings.covers(subject.namespace):
            status = _policy_status(subject, gateways, settings, snapshot, findings)
            if status.text or subject.shown:
                yield status


def _class_status(gateway_class: GatewayClass, settings: Settings, findings: Findings) -> GatewayStatus:
    name, fault = by_class(gateway_class.name, settings).balancer, None
    if not name:
        shown = json.loads(gateway_class.shown or "{}")
        if any(condition["status"] == "True" for condition in shown.get("conditions", ())):
            return GatewayStatus(gateway_class, shown)  # Another stack has a balancer of that name.
        fault = Fault("Unsupported", "no stack has a balancer of this name; name the class after one")
    elif gateway_class.spec.parameters_ref:
        fault = Fault("InvalidParameters", "a balancer takes its settings from the stack; remove the parametersRef")
    elif Feature.OWN_ADDRESS not in settings.balancers[name].support.features:
        fault = Fault("Unsupported", f"the target {settings.balancers[name].target} serves no Gateway; use an Ingress")
    if fault:
        (findings.error if name else findings.warn)(gateway_class.owner, f"{fault.message} ({fault.reason})")
    supported = _features_of(settings.balancers[name]) if name and not fault else ()
    features = [{"name": feature} for feature in sorted(supported)]
    conditions = stamped([unless(fault, "Accepted")], gateway_class)
    return GatewayStatus(gateway_class, {"conditions": conditions, "supportedFeatures": features})


def _features_of(balancer: Balancer) -> list[str]:
    """A cloud serves too little of any feature to claim it, since each stands for a set of conformance tests."""
    if Feature.GATEWAY not in balancer.support.features:
        return []
    return [*SUPPORTED_FEATURES, *(["GatewayInfrastructurePropagation"] if balancer.gateway_services else [])]


def _policy_status(
    policy: BackendTlsPolicy, gateways: dict[str, set[str]], settings: Settings, snapshot: Snapshot, findings: Findings
) -> GatewayStatus:
    """`gateways` are those whose routes lead to each Service."""
    verification, entries = verification_of(policy, snapshot), {}
    for service in policy.services:
        refusal = verification.refusal or _misplaced(policy, service, snapshot)
        conditions = stamped([unless(refusal, "Accepted"), unless(verification.unresolved, "ResolvedRefs")], policy)
        for gateway in gateways.get(service, ()):
            namespace, name = gateway.split("/")
            ref = {"group": GROUP, "kind": "Gateway", "namespace": namespace, "name": name}
            if refusal or gateway not in entries:
                entries[gateway] = {"ancestorRef": ref, "controllerName": CONTROLLER, "conditions": conditions}
            if refusal:
                findings.error(policy.owner, f"{refusal.message} ({refusal.reason})")
            elif verification.caveat:
                findings.warn(policy.owner, verification.caveat)
    for entry in json.loads(policy.shown or "{}").get("ancestors", ()):
        name = f"{entry['ancestorRef'].get('namespace')}/{entry['ancestorRef']['name']}"
        if (other := snapshot.gateways.get(name)) and not choice_for(other, settings, snapshot).balancer:
            entries[name] = entry  # Another stack's.
    return GatewayStatus(policy, {"ancestors": [entries[name] for name in sorted(entries)[:_MOST_ANCESTORS]]})


def _misplaced(policy: BackendTlsPolicy, name: str, snapshot: Snapshot) -> Fault | None:
    service = snapshot.services.get(name)
    for target in targets_in(policy, name):
        winner = policy_at(name, target.section_name, snapshot)
        if winner and winner.name != policy.name:
            return Fault("Conflicted", f"{winner.owner} is older, and has the same target; remove one")
        if service and target.section_name and not service.port_named(target.section_name):
            return Fault("TargetNotFound", f"the Service {name} has no port named {target.section_name}")
    return None
