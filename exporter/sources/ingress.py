"""Routes for Ingresses, and for a balancer's own default backend."""

import re
from collections.abc import Iterable

from exporter.model import annotations
from exporter.model.findings import Broken, quoted
from exporter.model.kinds import KINDS
from exporter.model.objects import INGRESS_VERSION, Ingress, IngressBackend, IngressPath
from exporter.model.routes import VERSION, Listener, Match, Route, Rule
from exporter.model.settings import Settings
from exporter.sources.backends import BackendMaker
from exporter.sources.classes import Choice, by_class, if_serving
from exporter.sources.draft import Draft, checked_host, checked_path, route_attributes
from exporter.sources.ingress_backends import http_backend
from exporter.sources.interface import Source

INGRESS_CLASS = "kubernetes.io/ingress.class"
ALLOW_HTTP = "kubernetes.io/ingress.allow-http"
SECRET_NAME = r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?"  # the API server does not check a secretName
MAX_RULES = 10_000  # more than fit in one Consul value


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

    def secrets(self, found: Ingress) -> list[str]:
        return [name for name in found.tls_secrets if re.fullmatch(SECRET_NAME, name)]

    def draft(self, found: Ingress, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        return ingress_draft(found, maker)


def ingress_draft(ingress: Ingress, maker: BackendMaker) -> Draft:
    if ingress.api_version != INGRESS_VERSION:
        raise Broken(
            f"Kubernetes no longer takes its apiVersion, {ingress.api_version}; convert it to {INGRESS_VERSION}"
        )
    maker.findings.warn(ingress.owner, *annotations.misspellings(ingress.annotations))
    attributes = annotations.custom_attributes(ingress.annotations)
    rules = _rules(ingress, maker)
    listeners = _listeners(ingress, rules, maker)
    if not listeners:
        remedy = f"add a spec.tls, or remove {ALLOW_HTTP}" if rules else "add a rule with a path, or a defaultBackend"
        raise Broken(f"it has nothing to serve; {remedy}")
    used = {rule.backend for listener in listeners for rule in listener.rules}
    wanted = {_backend_name(each): each for each in backends_of(ingress)}
    route = Route(
        version=VERSION,
        kind="Ingress",
        namespace=ingress.namespace,
        name=ingress.name,
        shared=True,
        listeners=tuple(listeners),
        backends={name: http_backend(ingress.namespace, wanted[name], maker) for name in sorted(used)},
        attributes=route_attributes(attributes),
    )
    return Draft(ingress.owner, maker.balancer_name, route, by_rule=True)


def default_backend_draft(setting: str, maker: BackendMaker) -> Draft:
    namespace, wanted = parse_default_backend(setting)
    name = _backend_name(wanted)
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


def _backend_name(backend: IngressBackend) -> str:
    return f"{backend.service}.{backend.port}" if backend.service else "none"


def _rules(ingress: Ingress, maker: BackendMaker) -> list[Rule]:
    found: dict[tuple[str | None, str, Match], tuple[str, Rule]] = {}
    for path in ingress.paths:
        rule = _rule(path)
        written, earlier = found.setdefault((rule.host, rule.path, rule.match), (path.path, rule))
        # The prefixes /a and /a/ match alike, and the API gives the longer one precedence.
        if len(path.path) > len(written):
            found[rule.host, rule.path, rule.match] = (path.path, rule)
        elif path.path == written and earlier != rule:
            maker.findings.warn(
                ingress.owner,
                f"the path {quoted(path.host + path.path)} is listed twice, and the first is used; remove one",
            )
    rules = [rule for _, rule in found.values()]
    if ingress.default_backend:
        hosts = [*dict.fromkeys(checked_host(host, "a rule's host") for host in ingress.hosts), None]
        rules += [Rule(backend=_backend_name(ingress.default_backend), host=host, match="default") for host in hosts]
    return rules


def _rule(path: IngressPath) -> Rule:
    host = checked_host(path.host, "a rule's host") if path.host else None
    text = checked_path(path.path, "a rule's path")
    if path.type == "Exact":
        return Rule(backend=_backend_name(path.backend), host=host, path=text, match="exact")
    if path.type == "ImplementationSpecific":
        text = text.removesuffix("/*")
    return Rule(backend=_backend_name(path.backend), host=host, path=text.rstrip("/") or "/")


def _listeners(ingress: Ingress, rules: list[Rule], maker: BackendMaker) -> list[Listener]:
    secure = _secure_rules(ingress, rules)
    secure_hosts = _hosts(secure)
    listeners = []
    if annotations.boolean(ingress.annotations, ALLOW_HTTP, True):
        redirect = annotations.boolean(ingress.annotations, annotations.SSL_REDIRECT, False)
        if redirect and not secure:
            maker.findings.warn(ingress.owner, f"{annotations.SSL_REDIRECT} has no effect without TLS; add a spec.tls")
        redirect_hosts = tuple(host for host in secure_hosts if host and redirect)
        # A redirected host needs rules of its own, even where a wildcard would have served it.
        plain = dict.fromkeys([*rules, *(secure if redirect else ())])
        listeners.append(Listener(protocol="http", rules=tuple(plain), redirect_hosts=redirect_hosts))
    elif secure and (unserved := [host for host in _hosts(rules) if host and host not in secure_hosts]):
        maker.findings.warn(
            ingress.owner, f"{', '.join(unserved)} has neither HTTP nor TLS; add it to spec.tls, or remove {ALLOW_HTTP}"
        )
    listeners.append(Listener(protocol="https", rules=tuple(secure)))
    return [listener for listener in listeners if listener.rules]


def _secure_rules(ingress: Ingress, rules: list[Rule]) -> list[Rule]:
    if any(not hosts for hosts in ingress.tls):
        return rules
    tls_hosts = dict.fromkeys(checked_host(host, "a TLS host") for hosts in ingress.tls for host in hosts)
    secure = [rule for rule in rules if rule.host and (rule.host in tls_hosts or _wildcard(rule.host) in tls_hosts)]
    by_host = _hosts(rules)
    # A TLS host without rules of its own gets those that serve it over HTTP.
    for host in tls_hosts:
        if host not in by_host:
            secure += [r.model_copy(update={"host": host}) for r in by_host.get(_wildcard(host), by_host.get(None, []))]
        if len(secure) > MAX_RULES:
            raise Broken(f"its paths and TLS hosts make over {MAX_RULES} rules; split it")
    return secure


def _hosts(rules: Iterable[Rule]) -> dict[str | None, list[Rule]]:
    found: dict[str | None, list[Rule]] = {}
    for rule in rules:
        found.setdefault(rule.host, []).append(rule)
    return found


def _wildcard(host: str) -> str:
    return "*." + host.partition(".")[2]
