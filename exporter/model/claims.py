"""What a route occupies on a balancer. The planner and the agent settle clashes by the same claims."""

from collections.abc import Hashable
from typing import NamedTuple

from exporter.model.routes import BalancerConfig, Listener, Route, Rule


class Claim(NamedTuple):
    """Two claims on one resource clash unless their terms are equal."""

    resource: str  # in words, so that a finding can quote it
    terms: Hashable


def identity(route: Route, cluster: str) -> Hashable:
    """Equal for routes that become one backend across clusters."""
    return (None if route.shared else cluster, route.object, route.source_ranges)


def socket_text(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def address_claim(address: str, namespace: str, cluster: str | None) -> Claim:
    """One namespace may put several objects on an address. `cluster` is None for an address of the shared pool."""
    return Claim(f"address {address}", (cluster, namespace))


def listener_claims(route: Route, listener: Listener, cluster: str, config: BalancerConfig) -> list[Claim]:
    """What a listener needs, whichever of its rules are served."""
    port = f"port {socket_text(*config.endpoint_of(listener))}"
    exclusive = listener.port is not None and any(rule.host is None for rule in listener.rules)
    claims = [Claim(port, (listener.protocol, identity(route, cluster) if exclusive else None))]
    if listener.address:
        claims.append(address_claim(listener.address, route.namespace, None if route.shared else cluster))
    return claims


def rule_claim(route: Route, listener: Listener, rule: Rule, cluster: str, config: BalancerConfig) -> Claim:
    host = f"host {rule.host}" if rule.host else "any host"
    what = {
        "exact": f"{host}, exact path {rule.path},",
        "prefix": f"{host}, path {rule.path},",
        "default": f"the default backend of {host}",
        "fallback": "the balancer's default backend",
    }[rule.match]
    return Claim(f"{what} on {_where(listener, config)}", identity(route, cluster))


def rule_claims(route: Route, listener: Listener, rule: Rule, cluster: str, config: BalancerConfig) -> list[Claim]:
    """The rule's own claim, and its namespace's on the path: an exact path would outrank another tenant's prefix."""
    claims = [rule_claim(route, listener, rule, cluster, config)]
    if rule.match != "fallback":
        path = f"{rule.host or 'any host'} at {rule.path.rstrip('/') or '/'}"
        claims.append(Claim(f"{path} on {_where(listener, config)}", route.namespace))
    return claims


def route_claims(route: Route, cluster: str, config: BalancerConfig) -> list[Claim]:
    claims = []
    for listener in route.listeners:
        claims += listener_claims(route, listener, cluster, config)
        claims += [claim for rule in listener.rules for claim in rule_claims(route, listener, rule, cluster, config)]
    return claims


def _where(listener: Listener, config: BalancerConfig) -> str:
    """One claim covers the standard HTTP and HTTPS ports, or a second tenant could take a host's other half."""
    address, port = config.endpoint_of(listener)
    return socket_text(address, port) if listener.port else address
