"""Routes for Ingresses, and for a balancer's own default backend."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

from pydantic import ValidationError

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.annotations import describe, spelling
from exporter.model.codec import UnreadableDocument, decode
from exporter.model.features import StripPrefix, client_lists
from exporter.model.findings import Broken, quoted
from exporter.model.keys import route_key
from exporter.model.kinds import KINDS
from exporter.model.match import is_challenge, wildcard_of
from exporter.model.objects import INGRESS_VERSION, Ingress, IngressBackend, Service, ServicePort, Snapshot
from exporter.model.published import json_object
from exporter.model.record import missing_service
from exporter.model.route import VERSION, Backend, HealthCheck, Listener, Route, Rule, backends_of, login_backends
from exporter.model.settings import Balancer, Settings
from exporter.model.values import HOST_PATTERN
from exporter.sources.annotation_table import in_our_spelling
from exporter.sources.backends import (
    APP_PROTOCOL,
    BackendMaker,
    WouldGoStale,
    asks_for_backend_tls,
    backend_protocol,
    cookie,
    timeouts,
    with_cookie_flags,
)
from exporter.sources.base import Choice, Draft, Source, TlsEntry, for_ingress, route_attributes
from exporter.sources.ingress_annotations import (
    NO_SERVERS,
    PAGES,
    STANDBY,
    Asked,
    asks_for_verification,
    backend_tls,
    cors_of,
    default_backend,
    default_service,
    external_backend,
    hash_fields,
    steering_of,
    with_cookie_options,
    with_filters,
)
from exporter.sources.ingress_rules import (
    ALLOW_HTTP,
    MAX_RULES,
    Hosts,
    backend_name,
    by_host,
    in_any_case,
    ingress_listeners,
    ingress_rules,
    is_canary,
    is_set,
    passthrough_listeners,
    with_any_case,
    with_partial_paths,
    without_plain_text,
)
from exporter.sources.logins import BACKEND as LOGIN_BACKEND
from exporter.sources.logins import named_service, protection_of, with_protection
from exporter.sources.restrictions import (
    PRE_SHARED,
    backend_access,
    blocked_name,
    blocked_rule,
    ingress_access,
    is_ignored,
    with_blocked,
    with_protections_on,
    with_restricting_attributes,
)

# A canary has these of its main Ingress, unless it sets them itself.
_INHERITED = (
    "backend-protocol",
    "-timeout",
    "/use-regex",
    "/rewrite-target",
    "/strip-prefix",
    "/custom-attrs",
    "/upstream-hash-by",
    *annotations.BACKEND_TLS_NAMES,
)


class IngressSource(Source[Ingress]):
    kind = KINDS["Ingress"]
    short_names = ("ing",)
    checks_by_probe = True

    def is_listed(self, settings: Settings) -> bool:
        return any(balancer.ingresses for balancer in settings.balancers.values())

    def choose(self, ingress: Ingress, settings: Settings) -> Choice:
        return for_ingress(ingress, settings)

    def services(self, ingress: Ingress, settings: Settings) -> list[str]:
        services = [f"{ingress.namespace}/{backend.service}" for backend in ingress.backends]
        if ingress.annotations:
            services += filter(None, [default_service(ingress), _pages_service(ingress, settings)])
        if login := named_service(ingress.annotations):
            balancer = settings.balancers.get(self.choose(ingress, settings).balancer or "")
            if balancer and login.namespace in (ingress.namespace, *balancer.login_namespaces):
                services.append(login.ref)
        return services

    def tls_entries(self, ingress: Ingress) -> list[TlsEntry]:
        notes = ingress.annotations
        if is_canary(notes) or annotations.BOOLEANS.get(notes.get(annotations.spelling(notes, "ssl-passthrough"), "")):
            return []
        return [TlsEntry(name, hosts) for name, hosts in zip(ingress.tls_secrets, ingress.tls, strict=False) if name]

    def draft(self, ingress: Ingress, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        return ingress_draft(_respelt(ingress), settings, maker)

    def restricted(
        self, ingress: Ingress, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        ingress = _respelt(replace(ingress, annotations=with_protections_on(ingress.annotations)))
        route = with_cookie_flags(ingress.annotations, with_restricting_attributes(ingress, route, balancer))
        is_solver = _solver_test(rule for listener in route.listeners for rule in listener.rules)
        access = ingress_access(ingress, balancer)
        route = access.applied_to(with_partial_paths(ingress, access, route), spared=is_solver)
        route = with_protection(ingress, route, balancer, snapshot, spared=is_solver)
        services = {name: snapshot.services.get(backend.service) for name, backend in route.backends.items()}
        closed = {
            name
            for name, service in services.items()
            if service and backend_access(service, balancer, ingress).refusals
        }
        route = with_any_case(ingress, route, lambda rule: not access.is_open or rule.backend in closed)
        if asks_for_backend_tls(ingress.annotations):
            rules = (r for listener in route.listeners for r in listener.rules if not (r.passthrough or is_solver(r)))
            closed |= {rule.backend for rule in rules if not route.backends[rule.backend].tls}
        may_skip_check = is_ignored(spelling(ingress.annotations, "proxy-ssl-verify"), balancer)
        if asks_for_verification(ingress.annotations) and not may_skip_check:
            rules = (r for listener in route.listeners for r in listener.rules if not is_solver(r))
            closed |= {rule.backend for rule in rules if not route.backends[rule.backend].verify}
        return without_plain_text(ingress, with_blocked(route, lambda _, rule: rule.backend in closed), balancer)


def ingress_draft(ingress: Ingress, settings: Settings, maker: BackendMaker) -> Draft:
    if ingress.api_version != INGRESS_VERSION:
        raise Broken(
            f"Kubernetes no longer takes its apiVersion, {ingress.api_version}; convert it to {INGRESS_VERSION}"
        )
    access = ingress_access(ingress, maker.balancer)
    protection = protection_of(ingress, maker.balancer, maker.snapshot, lambda: _published(ingress, settings, maker))
    maker.findings.warn(ingress.owner, *annotations.misspellings(ingress.annotations), *access.warnings)
    maker.findings.warn(ingress.owner, *protection.warnings)
    maker.findings.error(ingress.owner, *access.refusals, *protection.refusals)
    if protection.is_closed:
        access = replace(access, refusals=(*access.refusals, "its login or limit cannot be enforced"))
    percent, pre_shared = _canary_percent(ingress.annotations), _pre_shared(ingress, maker)
    if percent is not None:
        ingress = _as_canary(ingress, maker)
    attributes = annotations.custom_attributes(ingress.annotations)
    asked = Asked(ingress.annotations, maker)
    trust = backend_tls(ingress, asked, lambda: _published(ingress, settings, maker))
    if trust.refusal:
        maker.findings.error(ingress.owner, trust.refusal)
        access = replace(access, refusals=(*access.refusals, trust.refusal))
    rules = ingress_rules(ingress, access, maker)
    is_solver = _solver_test(rules)
    changes_requests = bool(ingress.annotations) and percent is None and not access.refusals
    changes_requests = changes_requests and not is_set(ingress, "ssl-passthrough")
    standby, hosts = default_backend(ingress, asked) if changes_requests else None, Hosts(ingress, asked, settings)
    if percent is not None:
        rules = [r if is_solver(r) else _canary_rule(r, percent, asked) for r in rules if not r.blocked]
    elif changes_requests:
        rules = hosts.redirects(with_filters(ingress, rules, asked, has_standby=bool(standby)))
    if percent is None:
        asked.warn_unused(annotations.STEERING_NAMES, 'canary: "true"')
    closed = _closed_backends(ingress, maker)
    rules = [in_any_case(ingress, r) if r.backend in closed or not access.is_open else r for r in rules]
    rules = [blocked_rule(r) if r.backend in closed or (access.refusals and not is_solver(r)) else r for r in rules]
    passthrough = percent is None and is_set(ingress, "ssl-passthrough") and not access.refusals
    if passthrough:
        listeners = passthrough_listeners(ingress, rules, maker)
    else:
        borrowed = _under_siblings_tls(ingress, rules, settings, maker)
        listeners = ingress_listeners(ingress, rules, borrowed, maker, all_secure=bool(pre_shared) and not ingress.tls)
    listeners = hosts.with_aliases(listeners)
    if not listeners:
        remedy = f"add a spec.tls, or remove {ALLOW_HTTP}" if rules else "add a rule with a path, or a defaultBackend"
        raise Broken(f"it has nothing to serve; {remedy}")
    tuning = Tuning() if access.refusals else _tuning_of(ingress, passthrough, maker)
    if trust.fields and not (access.refusals or passthrough):
        tuning = replace(tuning, fields={**tuning.fields, **trust.fields})
    backends = _backends(ingress, [rule for listener in listeners for rule in listener.rules], tuning, maker)
    backends |= _helpers(ingress, backends_of(listeners), standby, maker)
    # A browser's preflight carries no credentials, so it is answered before any login.
    cors = cors_of(asked) if changes_requests else ()
    if login_backends(protection.filters) and (login := named_service(ingress.annotations)):
        wanted = IngressBackend(login.name, login.port)
        backends[LOGIN_BACKEND] = _http_backend(login.namespace, wanted, maker, Tuning((login.tls, False)))
    route = Route(
        version=VERSION,
        kind="Ingress",
        namespace=ingress.namespace,
        name=ingress.name,
        shared=True,
        filters=(
            *client_lists(() if protection.takes_allow_list else access.allowed, access.denied),
            *cors,
            *protection.filters,
        ),
        listeners=tuple(listeners),
        backends=backends,
        attributes=route_attributes(attributes),
        certificates=trust.certificates if any(one.client_certificate for one in backends.values()) else (),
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
        backends={name: _http_backend(namespace, wanted, maker)},
    )
    return Draft(maker.owner, maker.balancer_name, route)


def parse_default_backend(setting: str) -> tuple[str, IngressBackend]:
    namespace, service, port = re.split("[/:]", setting)
    return namespace, IngressBackend(service, port)


def _canary_percent(notes: Mapping[str, str]) -> int | None:
    """Rounded down. None for an Ingress that is no canary."""
    if not is_canary(notes):
        return None
    annotations.boolean(notes, spelling(notes, "canary"), True)
    weight, total = _number(notes, "canary-weight", 0), _number(notes, "canary-weight-total", 100)
    if not total or weight > total:
        raise Broken(f"its canary-weight is {weight} of {total}; give it a weight from 0 to a total above 0")
    return weight * 100 // total


def _main_of(canary: Ingress, maker: BackendMaker) -> Ingress | None:
    """The Ingress whose requests it shares, from which it takes what it does not say itself."""
    first_main = None
    for path in canary.paths:
        others = maker.snapshot.ingresses_by_path.get((canary.namespace, path.host, path.path.rstrip("/")), ())
        if main := next((other for other in others if not is_canary(other.annotations)), None):
            first_main = first_main or main
        else:
            maker.findings.warn(
                canary.owner,
                f"it is a canary, and no other Ingress of its namespace here has {quoted(path.host + path.path)}, so "
                "that path may get nothing; give both the same host and path",
            )
    return first_main


def _number(notes: Mapping[str, str], ending: str, default: int) -> int:
    name = spelling(notes, ending)
    if name in notes and not re.fullmatch("[0-9]{1,9}", notes[name].strip()):
        raise Broken(f'{describe(notes, name)}, which is not a whole number; write one such as "10"')
    return int(notes.get(name, default))


APP_PROTOCOLS = ("service.alpha.kubernetes.io/app-protocols", "cloud.google.com/app-protocols")
# Whether each is TLS, and whether it is HTTP/2.
_ANNOTATED = {"HTTP": (False, False), "HTTPS": (True, False), "HTTP2": (True, True)}


@frozen
class Tuning:
    """What an Ingress's annotations ask of all its backends."""

    protocol: tuple[bool, bool] | None = None  # None: as each Service says
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a Backend
    passthrough: bool = False
    for_solver: bool = False  # the backend answers only ACME challenges, so no annotation is meant for it


def _tuning_of(ingress: Ingress, passthrough: bool, maker: BackendMaker) -> Tuning:
    notes = ingress.annotations
    if not notes:
        return Tuning()
    fields, affinity = timeouts(notes, maker), cookie(notes, maker)
    if not passthrough:
        asked = Asked(notes, maker)
        picking = {"cookie": with_cookie_options(affinity, asked)} | hash_fields(asked)
        return Tuning(backend_protocol(notes), fields | picking)
    for_requests = (*annotations.REDIRECT_NAMES, *annotations.FORWARDING_NAMES, "app-root", "from-to-www-redirect")
    Asked(notes, maker).warn_unused((*for_requests, "enable-cors"), "the balancer ending TLS")
    if affinity:
        maker.findings.warn(
            ingress.owner, "no cookie can be set through TLS passthrough; use the Service's sessionAffinity"
        )
    return Tuning(None, fields, passthrough=True)


def _http_backend(namespace: str, wanted: IngressBackend, maker: BackendMaker, tuning: Tuning | None = None) -> Backend:
    """A backend that cannot be found has no servers, so only its own paths answer 503."""
    name = f"{namespace}/{wanted.service}"
    service = maker.snapshot.services.get(name)
    port = service.find_port(wanted.port) if service else None
    if not wanted.service:
        problem = "a backend is not a Service; point it at one"
    elif not service:
        problem = missing_service("the backend Service", name, maker.snapshot)
    elif service.type == "ExternalName":
        try:
            return _external(service, wanted, tuning or Tuning(), maker)
        except Broken as refusal:
            problem = refusal.reasons[0]
    elif not port or port.protocol != "TCP":
        known = ", ".join(offered.label for offered in service.ports if offered.protocol == "TCP") or "none"
        problem = f"the backend Service {name} has no TCP port {quoted(wanted.port)}; it has {known}"
    else:
        try:
            return _tuned(service, port, tuning or Tuning(), maker)
        except WouldGoStale as refusal:
            problem = str(refusal)
    maker.findings.error(maker.owner, f"{problem}. Its paths answer 503")
    return Backend(service=name, service_port=wanted.port)


def _external(service: Service, wanted: IngressBackend, tuning: Tuning, maker: BackendMaker) -> Backend:
    if tuning.passthrough:
        raise Broken(f"the backend Service {service.ref} is an ExternalName, to which TLS is not passed; use another")
    tls, http2 = tuning.protocol or (False, False)
    return external_backend(service, wanted.port, maker, {"tls": tls, "http2": http2, **tuning.fields})


def _tuned(service: Service, port: ServicePort, tuning: Tuning, maker: BackendMaker) -> Backend:
    if tuning.passthrough:
        return maker.make(service, port, HealthCheck(), for_ingress=True, **tuning.fields)
    tls, http2 = tuning.protocol or _protocol(service, port)
    check = _probe_check(service, port, tls, maker)
    fields = {"tls": tls, "http2": http2, **tuning.fields}
    backend = maker.make(service, port, check, for_ingress=True, for_solver=tuning.for_solver, **fields)
    if (backend.cookie or backend.hash_by) and not backend.pods:
        keeps = "cookie keeps a browser" if backend.cookie else "upstream-hash-by keeps a request"
        maker.findings.warn(
            maker.owner,
            f"its {keeps} with one node, which may still pick any pod of {service.ref}; "
            f"set {annotations.BACKENDS}: pods on that Service",
        )
    return backend


def _protocol(service: Service, port: ServicePort) -> tuple[bool, bool]:
    if port.app_protocol:
        return APP_PROTOCOL.get(port.app_protocol.lower(), (False, False))
    name = next((name for name in APP_PROTOCOLS if name in service.annotations), None)
    if name is None:
        return False, False
    text = service.annotations[name]
    by_port = json_object(text)
    if (not by_port and "".join(text.split()) != "{}") or any(
        str(protocol) not in _ANNOTATED for protocol in by_port.values()
    ):
        raise Broken(
            f"on {service.ref}, {annotations.describe(service.annotations, name)}; "
            'write JSON from port names to HTTP, HTTPS or HTTP2, such as {"web":"HTTPS"}'
        )
    return _ANNOTATED[by_port.get(port.name, "HTTP")]


def _probe_check(service: Service, port: ServicePort, tls: bool, maker: BackendMaker) -> HealthCheck:
    """From the oldest running pod whose readiness probe asks the port that takes the traffic. Else a TCP check."""
    by_label = (maker.snapshot.probed_pods.get((service.namespace, *label), []) for label in service.selector.items())
    for pod in min(by_label, key=len, default=[]):
        if not service.selector.items() <= pod.labels.items():
            continue
        for probe in pod.probes:
            if port.target_port in (probe.port, *probe.port_names) and probe.scheme == ("HTTPS" if tls else "HTTP"):
                try:
                    host = probe.host_header or None
                    return HealthCheck(path=probe.path, host=host, interval=probe.period, timeout=probe.timeout)
                except ValidationError:
                    maker.findings.warn(
                        maker.owner,
                        f"the readiness probe of {service.ref}, {quoted(probe.path)}, cannot be repeated, so a TCP "
                        "check is used; percent-encode its path and give it a plain Host",
                    )
                    return HealthCheck()
    return HealthCheck()


def _published(ingress: Ingress, settings: Settings, maker: BackendMaker) -> Route | None:
    place = (settings.kv_prefix, maker.balancer_name, settings.cluster_id)
    entry = maker.published.entries.get(route_key(*place, "Ingress", ingress.namespace, ingress.name))
    with suppress(UnreadableDocument):
        return decode(Route, entry.value) if entry else None
    return None


def _respelt(ingress: Ingress) -> Ingress:
    meant = in_our_spelling(ingress.annotations)
    return replace(ingress, annotations={**ingress.annotations, **meant}) if meant else ingress


def _under_siblings_tls(ingress: Ingress, rules: list[Rule], settings: Settings, maker: BackendMaker) -> list[Rule]:
    """Its broad rules, on the TLS hosts that another Ingress of its namespace serves through rules as broad.

    Without them the sibling's paths would take these requests, past this Ingress's restrictions.
    """
    snapshot, namespace, borrowed = maker.snapshot, ingress.namespace, []
    paths = by_host(rule for rule in rules if rule.match != "default" and not is_challenge(rule.path))
    for broad in (host for host in paths if not host or host.startswith("*")):
        siblings = snapshot.ruleless_tls_by_host.get((namespace, broad or ""), ())
        served = (other for other in siblings if for_ingress(other, settings).balancer == maker.balancer_name)
        lenders = [other for other in served if other.name != ingress.name and not is_canary(other.annotations)]
        for host in dict.fromkeys(host for lender in lenders for host in lender.ruleless_tls_hosts):
            if not host:
                borrowed += [] if broad else paths[broad]
            elif re.fullmatch(HOST_PATTERN, host) and (namespace, host) not in snapshot.ingresses_by_host:
                has_wildcard = (namespace, wildcard_of(host)) in snapshot.ingresses_by_host
                if broad == (wildcard_of(host) if has_wildcard else None):
                    borrowed += [rule.model_copy(update={"host": host}) for rule in paths[broad]]
            if len(borrowed) > MAX_RULES:
                raise Broken(f"its paths and its namespace's TLS hosts make over {MAX_RULES} rules; give them hosts")
    return borrowed


def _solver_test(rules: Iterable[Rule]) -> Callable[[Rule], bool]:
    """Tells the rules that cert-manager adds: their backend answers challenges and nothing else."""
    others = {rule.backend for rule in rules if not is_challenge(rule.path)}
    return lambda rule: rule.backend not in others


def _as_canary(canary: Ingress, maker: BackendMaker) -> Ingress:
    main = _main_of(canary, maker)
    if main is None:
        return canary
    inherited = {name: value for name, value in main.annotations.items() if name.endswith(_INHERITED)}
    # An entry with no hosts puts all its rules on HTTPS, where they join whichever ones the main Ingress has.
    return replace(canary, annotations=inherited | dict(canary.annotations), tls=((),) if main.tls else canary.tls)


def _canary_rule(rule: Rule, percent: int, asked: Asked) -> Rule:
    """Its main rule rewrites the request."""
    filters = tuple(given for given in rule.filters if isinstance(given, StripPrefix))
    return rule.model_copy(update={"canary": percent, "steering": steering_of(asked), "filters": filters})


def _pages_service(ingress: Ingress, settings: Settings) -> str:
    """The balancer's default backend, if the Ingress may take error pages from it."""
    balancer = settings.balancers.get(for_ingress(ingress, settings).balancer or "")
    is_asked = spelling(ingress.annotations, "custom-http-errors") in ingress.annotations
    return balancer.default_backend.partition(":")[0] if is_asked and balancer and balancer.default_backend else ""


def _helpers(
    ingress: Ingress, used: set[str], standby: IngressBackend | None, maker: BackendMaker
) -> dict[str, Backend]:
    """The backends that no path names."""
    backends = {NO_SERVERS: Backend(service=f"{ingress.namespace}/")} if NO_SERVERS in used else {}
    if standby and STANDBY in used:
        backends[STANDBY] = _http_backend(ingress.namespace, standby, maker)
    if maker.balancer.default_backend and PAGES in used:
        backends[PAGES] = _http_backend(*parse_default_backend(maker.balancer.default_backend), maker)
    return backends


def _pre_shared(ingress: Ingress, maker: BackendMaker) -> tuple[str, ...]:
    names = tuple(ingress.annotations.get(PRE_SHARED, "").replace(",", " ").split())
    if names and not maker.support.takes_pre_shared:
        if not is_ignored(PRE_SHARED, maker.balancer):
            maker.findings.warn(ingress.owner, f"annotation {PRE_SHARED} has no effect here; use a Secret in spec.tls")
        return ()
    return names


def _closed_backends(ingress: Ingress, maker: BackendMaker) -> set[str]:
    closed = set()
    for wanted in set(ingress.backends):
        if service := maker.snapshot.services.get(f"{ingress.namespace}/{wanted.service}"):
            access = backend_access(service, maker.balancer, ingress)
            maker.findings.warn(ingress.owner, *access.warnings)
            maker.findings.error(ingress.owner, *access.refusals)
            if access.refusals:
                closed.add(backend_name(wanted))
    return closed


def _backends(ingress: Ingress, rules: list[Rule], tuning: Tuning, maker: BackendMaker) -> dict[str, Backend]:
    used = {rule.backend for rule in rules}
    tuned = {rule.backend for rule in rules if not is_challenge(rule.path)}
    backends = {}
    for wanted in dict.fromkeys(ingress.backends):
        name = backend_name(wanted)
        if blocked_name(name) in used:
            backends[blocked_name(name)] = Backend(
                service=f"{ingress.namespace}/{wanted.service}", service_port=wanted.port
            )
        if name in used:
            asked = tuning if name in tuned else Tuning(for_solver=True)
            backends[name] = _http_backend(ingress.namespace, wanted, maker, asked)
    return dict(sorted(backends.items()))
