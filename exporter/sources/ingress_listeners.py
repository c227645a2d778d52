"""Which of an Ingress's rules are served over HTTP, and which over TLS."""

from collections.abc import Iterable

from exporter.model import annotations
from exporter.model.annotations import spelling
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Ingress
from exporter.model.routes import Listener, Route, Rule
from exporter.sources.backends import BackendMaker
from exporter.sources.draft import checked_host, wildcard_of
from exporter.sources.ingress_paths import is_challenge
from exporter.sources.restrictions import blocked_name, blocked_rule, with_blocked

ALLOW_HTTP = "kubernetes.io/ingress.allow-http"
MAX_RULES = 10_000  # more than fit in one Consul value


def is_set(ingress: Ingress, ending: str) -> bool:
    return annotations.boolean(ingress.annotations, spelling(ingress.annotations, ending), False)


def ingress_listeners(ingress: Ingress, rules: list[Rule], maker: BackendMaker, all_secure: bool) -> list[Listener]:
    """With `all_secure`, every rule is served over TLS, whatever `spec.tls` lists."""
    forced = is_set(ingress, "force-ssl-redirect")
    secure = _secure_rules(ingress, rules, all_secure or forced)
    secure_hosts = by_host(secure)
    listeners = []
    if annotations.boolean(ingress.annotations, ALLOW_HTTP, True):
        redirect = is_set(ingress, "ssl-redirect") or forced
        _warn_of_redirects(ingress, redirect, secure_hosts, maker)
        redirect_hosts = tuple(host for host in secure_hosts if host and redirect)
        # A redirected host needs rules of its own, even where a wildcard would have served it.
        plain = dict.fromkeys([*rules, *(secure if redirect else ())])
        served = (blocked_rule(r) if forced and not r.host and not is_challenge(r.path) else r for r in plain)
        listeners.append(Listener(protocol="http", rules=tuple(served), redirect_hosts=redirect_hosts))
    elif secure and (unserved := [host for host in by_host(rules) if host and host not in secure_hosts]):
        maker.findings.warn(
            ingress.owner, f"{', '.join(unserved)} has neither HTTP nor TLS; add it to spec.tls, or remove {ALLOW_HTTP}"
        )
    listeners.append(Listener(protocol="https", rules=tuple(secure)))
    return [listener for listener in listeners if listener.rules]


def passthrough_listeners(ingress: Ingress, rules: list[Rule], maker: BackendMaker) -> list[Listener]:
    """The balancer sees only the host's name, so the backend of "/" gets everything. HTTP is redirected."""
    secure: list[Rule] = []
    plain = [rule for rule in rules if is_challenge(rule.path)]
    hosts = by_host(rule for rule in rules if not is_challenge(rule.path))
    if len(hosts) > 1 and all(rule.match == "default" for rule in hosts.get(None, ())):
        hosts.pop(None, None)
    for host, own in hosts.items():
        root = next((r for r in own if r.path == "/" and r.match != "exact" and not r.blocked), None)
        if not (host and root):
            maker.findings.error(
                ingress.owner,
                f'TLS passthrough needs a host and the path "/", which the rules of {host or "any host"} lack, so '
                "they answer 403; add what is missing",
            )
            secure += map(blocked_rule, own)
            plain += map(blocked_rule, own)
            continue
        if other := next((rule for rule in own if rule.backend != root.backend and rule.match != "default"), None):
            maker.findings.warn(
                ingress.owner,
                f'with TLS passthrough the backend of "/" gets all of {host}; remove the path {quoted(other.path)}',
            )
        secure.append(Rule(backend=root.backend, host=host, passthrough=True))
        plain.append(Rule(backend=blocked_name(root.backend), host=host))
    redirect_hosts = tuple(rule.host for rule in secure if rule.host and rule.passthrough)
    http = Listener(protocol="http", rules=tuple(plain), redirect_hosts=redirect_hosts)
    listeners = [http] if annotations.boolean(ingress.annotations, ALLOW_HTTP, True) else []
    return [each for each in (*listeners, Listener(protocol="https", rules=tuple(secure))) if each.rules]


def without_plain_text(ingress: Ingress, route: Route) -> Route:
    """An older route, which no longer serves in the clear what the Ingress now wants encrypted."""
    no_http = annotations.BOOLEANS.get(ingress.annotations.get(ALLOW_HTTP, "")) is False
    passthrough, forced, redirect = (
        annotations.BOOLEANS.get(ingress.annotations.get(spelling(ingress.annotations, ending), ""), False)
        for ending in ("ssl-passthrough", "force-ssl-redirect", "ssl-redirect")
    )
    listed = {host.lower().removesuffix(".") for hosts in ingress.tls for host in hosts if redirect}
    everywhere = forced or (redirect and not all(ingress.tls))

    def redirected(listener: Listener) -> Listener:
        asked = [h for h in by_host(listener.rules) if h and (everywhere or h in listed or wildcard_of(h) in listed)]
        return listener.model_copy(update={"redirect_hosts": tuple(dict.fromkeys([*listener.redirect_hosts, *asked]))})

    def is_exposed(listener: Listener, rule: Rule) -> bool:
        if is_challenge(rule.path) or rule.passthrough:
            return False
        if listener.protocol == "https":
            return passthrough
        return no_http or ((passthrough or forced) and rule.host not in listener.redirect_hosts)

    listeners = tuple(redirected(each) if each.protocol == "http" else each for each in route.listeners)
    return with_blocked(route.model_copy(update={"listeners": listeners}), is_exposed)


def _warn_of_redirects(
    ingress: Ingress, redirect: bool, secure_hosts: dict[str | None, list[Rule]], maker: BackendMaker
) -> None:
    name = spelling(ingress.annotations, "ssl-redirect")
    if redirect and not secure_hosts:
        maker.findings.warn(ingress.owner, f"{name} has no effect without TLS; add a spec.tls")
    elif redirect and any(rule.match != "default" for rule in secure_hosts.get(None, ())):
        maker.findings.warn(ingress.owner, "a rule without a host is not redirected to HTTPS; give it a host")
    elif secure_hosts and not redirect and name not in ingress.annotations and "nginx" in maker.balancer_name:
        maker.findings.warn(
            ingress.owner,
            "ingress-nginx redirects its TLS hosts to HTTPS by default, and here they are served over HTTP too; "
            f'set {annotations.NGINX}ssl-redirect to "true" or "false"',
        )


def _secure_rules(ingress: Ingress, rules: list[Rule], all_secure: bool) -> list[Rule]:
    if not all(ingress.tls):
        return rules
    tls_hosts = dict.fromkeys(checked_host(host, "a TLS host") for hosts in ingress.tls for host in hosts)
    secure = [r for r in rules if all_secure or (r.host and (r.host in tls_hosts or wildcard_of(r.host) in tls_hosts))]
    own = by_host(rules)
    # A TLS host without rules of its own gets those that serve it over HTTP.
    for host in tls_hosts:
        if all(is_challenge(rule.path) for rule in own.get(host, ())):
            secure += [r.model_copy(update={"host": host}) for r in own.get(wildcard_of(host), own.get(None, []))]
        if len(secure) > MAX_RULES:
            raise Broken(f"its paths and TLS hosts make over {MAX_RULES} rules; split it")
    return secure


def by_host(rules: Iterable[Rule]) -> dict[str | None, list[Rule]]:
    found: dict[str | None, list[Rule]] = {}
    for rule in rules:
        found.setdefault(rule.host, []).append(rule)
    return found
