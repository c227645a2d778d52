"""Which namespace may give a host its certificate. A handshake comes before any path, so a shared host has only one."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from exporter.model.routes import Listener, Route, Rule
from exporter.sources.ingress_paths import is_challenge


@dataclass
class _Tenants:
    """The namespaces on one host."""

    present: set[str] = field(default_factory=set)
    at_root: set[str] = field(default_factory=set)
    with_tls: set[str] = field(default_factory=set)
    certified: set[str] = field(default_factory=set)  # their certificate is published
    asking: list[str] = field(default_factory=list)  # they name a Secret, the oldest object first

    @property
    def keeper(self) -> str | None:
        if incumbents := self.certified & self.present:
            return min(incumbents)
        if len(self.present) <= 1:
            return next(iter(self.present or self.asking), None)
        # A newcomer's Secret must not replace a certificate of the balancer's folder, nor speak for another's site.
        if self.at_root:
            return min(self.at_root) if self.with_tls <= {*self.asking, min(self.at_root)} else None
        return self.asking[0] if self.present <= set(self.asking) else None


def host_keepers(
    served: Iterable[Route], published: Iterable[Route], asking: Sequence[tuple[str, str]]
) -> dict[str, str | None]:
    """By host. `served` and `published` are of every cluster; `asking` has hosts and namespaces, the oldest first."""
    hosts = {host: _Tenants() for host, _ in asking}
    for host, namespace in asking:
        hosts[host].asking.append(namespace)
    for route in served:
        for listener, rule in _own_rules(route):
            if tenants := hosts.get(rule.host or ""):
                tenants.present.add(route.namespace)
                if rule.path == "/" and rule.match != "exact":
                    tenants.at_root.add(route.namespace)
                if listener.protocol == "https":
                    tenants.with_tls.add(route.namespace)
    for route in published:
        for host in (host for certificate in route.certificates for host in certificate.hosts if host in hosts):
            hosts[host].certified.add(route.namespace)
    return {host: tenants.keeper for host, tenants in hosts.items()}


def tls_hosts(route: Route) -> list[str]:
    """The hosts on which the balancer ends TLS for this route."""
    rules = (rule for each in route.listeners if each.protocol == "https" for rule in each.rules)
    return list(
        dict.fromkeys(rule.host for rule in rules if rule.host and rule.canary is None and not rule.passthrough)
    )


def _own_rules(route: Route) -> Iterator[tuple[Listener, Rule]]:
    """On the standard ports. Neither a canary nor a solver makes a host its own."""
    for listener in route.listeners:
        for rule in listener.rules if listener.port is None else ():
            if rule.canary is None and not is_challenge(rule.path):
                yield listener, rule
