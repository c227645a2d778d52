"""Routes for Ingresses, and for a balancer's own default backend."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from exporter.model import annotations
from exporter.model.findings import Broken
from exporter.model.kinds import KINDS
from exporter.model.objects import INGRESS_VERSION, Ingress, IngressBackend, Snapshot
from exporter.model.routes import VERSION, Backend, Listener, Route, Rule
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import BackendMaker
from exporter.sources.canaries import canary_percent, is_canary, main_of
from exporter.sources.classes import Choice, by_class, if_serving
from exporter.sources.draft import Draft, route_attributes
from exporter.sources.ingress_backends import Tuning, http_backend, tuning_of
from exporter.sources.ingress_listeners import (
    ALLOW_HTTP,
    ingress_listeners,
    is_set,
    passthrough_listeners,
    without_plain_text,
)
from exporter.sources.ingress_paths import is_challenge
from exporter.sources.ingress_rules import backend_name, ingress_rules
from exporter.sources.interface import Source, TlsEntry
from exporter.sources.restrictions import (
    Access,
    annotated_access,
    attribute_warnings,
    backend_access,
    blocked_name,
    blocked_rule,
    is_ignored,
    listed_clients,
    unless_everyone,
    with_blocked,
)

INGRESS_CLASS = "kubernetes.io/ingress.class"
PRE_SHARED = "ingress.gcp.kubernetes.io/pre-shared-cert"
# A canary has these of its main Ingress, unless it sets them itself.
_INHERITED = ("backend-protocol", "-timeout", "/use-regex", "/rewrite-target", "/strip-prefix", "/custom-attrs")


class IngressSource(Source[Ingress]):
    kind = KINDS["Ingress"]
    short_names = ("ing",)
    checks_by_probe = True

    def is_listed(self, settings: Settings) -> bool:
        return any(balancer.ingresses for balancer in settings.balancers.values())

    def choose(self, found: Ingress, settings: Settings) -> Choice:
        choice = by_class(found.class_name or found.annotations.get(INGRESS_CLASS, ""), settings)
        return if_serving(choice, settings, lambda balancer: balancer.ingresses)

    def services(self, found: Ingress, settings: Settings) -> list[str]:
        return [f"{found.namespace}/{each.service}" for each in backends_of(found)]

    def tls_entries(self, found: Ingress) -> list[TlsEntry]:
        notes = found.annotations
        if is_canary(notes) or annotations.BOOLEANS.get(notes.get(annotations.spelling(notes, "ssl-passthrough"), "")):
            return []
        return [TlsEntry(name, hosts) for name, hosts in zip(found.tls_secrets, found.tls, strict=False) if name]

    def draft(self, found: Ingress, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        return ingress_draft(found, maker)

    def restricted(
        self, found: Ingress, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        is_solver = _solver_test(rule for listener in route.listeners for rule in listener.rules)
        route = _access(found, balancer).applied_to(route, spared=is_solver)
        services = {name: snapshot.services.get(backend.service) for name, backend in route.backends.items()}
        closed = {name for name, each in services.items() if each and backend_access(each, balancer).refusals}
        return without_plain_text(found, with_blocked(route, lambda _, rule: rule.backend in closed))


def ingress_draft(ingress: Ingress, maker: BackendMaker) -> Draft:
    if ingress.api_version != INGRESS_VERSION:
        raise Broken(
            f"Kubernetes no longer takes its apiVersion, {ingress.api_version}; convert it to {INGRESS_VERSION}"
        )
    access = _access(ingress, maker.balancer)
    maker.findings.warn(ingress.owner, *annotations.misspellings(ingress.annotations), *access.warnings)
    maker.findings.error(ingress.owner, *access.refusals)
    percent, pre_shared = canary_percent(ingress.annotations), _pre_shared(ingress, maker)
    if percent is not None:
        ingress = _as_canary(ingress, maker)
    attributes = annotations.custom_attributes(ingress.annotations)
    maker.findings.warn(ingress.owner, *attribute_warnings(attributes, maker.balancer))
    rules = ingress_rules(ingress, access, maker)
    is_solver = _solver_test(rules)
    if percent is not None:
        rules = [r if is_solver(r) else r.model_copy(update={"canary": percent}) for r in rules if not r.blocked]
    closed = _closed_backends(ingress, maker)
    rules = [blocked_rule(r) if r.backend in closed or (access.refusals and not is_solver(r)) else r for r in rules]
    passthrough = percent is None and is_set(ingress, "ssl-passthrough") and not access.refusals
    if passthrough:
        listeners = passthrough_listeners(ingress, rules, maker)
    else:
        listeners = ingress_listeners(ingress, rules, maker, all_secure=bool(pre_shared) and not ingress.tls)
    if not listeners:
        remedy = f"add a spec.tls, or remove {ALLOW_HTTP}" if rules else "add a rule with a path, or a defaultBackend"
        raise Broken(f"it has nothing to serve; {remedy}")
    tuning = Tuning() if access.refusals else tuning_of(ingress, passthrough, maker)
    route = Route(
        version=VERSION,
        kind="Ingress",
        namespace=ingress.namespace,
        name=ingress.name,
        shared=True,
        source_ranges=access.allowed,
        denied_ranges=access.denied,
        listeners=tuple(listeners),
        backends=_backends(ingress, [rule for each in listeners for rule in each.rules], tuning, maker),
        attributes=route_attributes(attributes),
        pre_shared_certificates=pre_shared,
    )
    return Draft(ingress.owner, maker.balancer_name, route, by_rule=True)


def default_backend_draft(setting: str, maker: BackendMaker) -> Draft:
    namespace, wanted = parse_default_backend(setting)
    name = backend_name(wanted)
    rules = (Rule(backend=name, match="fallback"),)
    route = Route(
        version=VERSION,
        kind="Default",
        namespace=namespace,
        name=wanted.service,
        shared=True,
        listeners=(Listener(protocol="http", rules=rules), Listener(protocol="https", rules=rules)),
        backends={name: http_backend(namespace, wanted, maker)},
    )
    return Draft(maker.owner, maker.balancer_name, route)


def parse_default_backend(setting: str) -> tuple[str, IngressBackend]:
    namespace, service, port = re.split("[/:]", setting)
    return namespace, IngressBackend(service, port)


def backends_of(ingress: Ingress) -> list[IngressBackend]:
    return [path.backend for path in ingress.paths] + ([ingress.default_backend] if ingress.default_backend else [])


def _access(ingress: Ingress, balancer: Balancer) -> Access:
    access = annotated_access(ingress, balancer)
    try:
        allowed = listed_clients(ingress.annotations, "allowlist-source-range", "whitelist-source-range")
        denied = listed_clients(ingress.annotations, "denylist-source-range")
    except Broken as problem:
        return replace(access, refusals=access.refusals + problem.reasons)
    return replace(access, allowed=unless_everyone(allowed), denied=denied)


def _solver_test(rules: Iterable[Rule]) -> Callable[[Rule], bool]:
    """Tells the rules that cert-manager adds: their backend answers challenges and nothing else."""
    others = {rule.backend for rule in rules if not is_challenge(rule.path)}
    return lambda rule: rule.backend not in others


def _as_canary(canary: Ingress, maker: BackendMaker) -> Ingress:
    main = main_of(canary, maker)
    if main is None:
        return canary
    inherited = {name: value for name, value in main.annotations.items() if name.endswith(_INHERITED)}
    # An entry with no hosts puts all its rules on HTTPS, where they join whichever ones the main Ingress has.
    return replace(canary, annotations=inherited | dict(canary.annotations), tls=((),) if main.tls else canary.tls)


def _pre_shared(ingress: Ingress, maker: BackendMaker) -> tuple[str, ...]:
    names = tuple(ingress.annotations.get(PRE_SHARED, "").replace(",", " ").split())
    if names and not maker.support.takes_pre_shared:
        if not is_ignored(PRE_SHARED, maker.balancer):
            maker.findings.warn(ingress.owner, f"annotation {PRE_SHARED} has no effect here; use a Secret in spec.tls")
        return ()
    return names


def _closed_backends(ingress: Ingress, maker: BackendMaker) -> set[str]:
    closed = set()
    for wanted in set(backends_of(ingress)):
        if service := maker.snapshot.services.get(f"{ingress.namespace}/{wanted.service}"):
            access = backend_access(service, maker.balancer)
            maker.findings.warn(ingress.owner, *access.warnings)
            maker.findings.error(ingress.owner, *access.refusals)
            if access.refusals:
                closed.add(backend_name(wanted))
    return closed


def _backends(ingress: Ingress, rules: list[Rule], tuning: Tuning, maker: BackendMaker) -> dict[str, Backend]:
    used = {rule.backend for rule in rules}
    tuned = {rule.backend for rule in rules if not is_challenge(rule.path)}
    backends = {}
    for wanted in dict.fromkeys(backends_of(ingress)):
        name = backend_name(wanted)
        if blocked_name(name) in used:
            backends[blocked_name(name)] = Backend(
                service=f"{ingress.namespace}/{wanted.service}", service_port=wanted.port
            )
        if name in used:
            backends[name] = http_backend(ingress.namespace, wanted, maker, tuning if name in tuned else None)
    return dict(sorted(backends.items()))
