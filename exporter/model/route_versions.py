"""Which version a route needs, and what is left of it for a release that reads only version 1."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from exporter.model.routes import Listener, Route


def route_version(route: "Route") -> int:
    rules = (rule for listener in route.listeners for rule in listener.rules)
    needs_second = (
        route.denied_ranges
        or route.certificates
        or route.pre_shared_certificates
        or any(listener.protocol == "udp" for listener in route.listeners)
        or any(rule.blocked or rule.passthrough or rule.strip_prefix or rule.canary is not None for rule in rules)
        or any(each.connect_timeout or each.read_timeout or each.cookie for each in route.backends.values())
    )
    return 2 if needs_second else 1


def first_version_form(route: "Route") -> "Route":
    """Whatever version 1 cannot restrict loses its servers and keeps its place, so no broader rule takes over."""
    listeners = [_first_version_listener(each) for each in route.listeners if each.protocol != "udp"]
    used = {rule.backend for listener in listeners for rule in listener.rules}
    rules = (rule for listener in route.listeners for rule in listener.rules)
    closed = {r.backend for r in rules if route.denied_ranges or r.blocked or r.passthrough or r.strip_prefix}
    plain = {"connect_timeout": None, "read_timeout": None, "cookie": None}
    return route.model_copy(
        update={
            "listeners": tuple(each for each in listeners if each.rules),
            "backends": {
                name: type(backend)(service=backend.service, service_port=backend.service_port)
                if name in closed
                else backend.model_copy(update=plain)
                for name, backend in route.backends.items()
                if name in used
            },
            "denied_ranges": (),
            "certificates": (),
            "pre_shared_certificates": (),
        }
    )


def _first_version_listener(listener: "Listener") -> "Listener":
    plain = {"blocked": False, "passthrough": False, "strip_prefix": False}
    rules = tuple(rule.model_copy(update=plain) for rule in listener.rules if rule.canary is None)
    return listener.model_copy(update={"rules": rules})
