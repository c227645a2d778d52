"""What one object may name of another: grants, namespaces, CA bundles and certificates."""

from collections.abc import Iterable, Iterator

from exporter.frozen import frozen
from exporter.model.conditions import Fault
from exporter.model.findings import quoted
from exporter.model.gateway_specs import CONTROLLER, GROUP, FromNamespaces, LabelSelector, Reference
from exporter.model.objects import Gateway, GatewayObject, Namespaced, Snapshot
from exporter.model.route import Certificate, Route
from exporter.model.selectors import Requirement, Selector
from exporter.model.settings import Balancer, Settings
from exporter.sources.base import Choice, by_class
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
