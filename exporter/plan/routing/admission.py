"""What a balancer takes of one draft, whatever the others ask for: its operator's policy and its target's support."""

from dataclasses import replace

from exporter.model.features import Effect
from exporter.model.findings import Broken, Findings
from exporter.model.objections import closed, objections_to
from exporter.model.routes import Route
from exporter.model.setting_types import port_span
from exporter.model.settings import Balancer, Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.plan.routing.context import Context
from exporter.sources.draft import Draft


def refusal_of_namespace(namespace: str, balancer: str, settings: Settings) -> str | None:
    if settings.balancers[balancer].admits(namespace):
        return None
    return (
        f"the namespace {namespace} may not use balancer {balancer}, so it is not served; "
        f"use another class, or have an operator add it to balancers.{balancer}.namespaces"
    )


def admit(draft: Draft, context: Context, findings: Findings) -> Draft:
    """The draft as its balancer can take it. Raises Broken if it cannot."""
    balancer = context.settings.balancers[draft.balancer]
    _check_reserved_ports(draft, balancer, context, findings)
    if balancer.support.one_cluster and draft.route.shared:
        draft = replace(draft, route=draft.route.model_copy(update={"shared": False}))
    if balancer.support.allocates_addresses:
        draft = _on_cloud_address(draft, findings)
    objections = objections_to(_at(draft.route, CLOUD_ADDRESS) if draft.wish else draft.route, balancer)
    if not objections:
        return draft
    findings.warn(draft.owner, *(each.message for each in objections if each.effect is Effect.WARN))
    errors = [each.message for each in objections if each.effect is not Effect.WARN]
    if any(each.effect is Effect.HOLD for each in objections):
        raise Broken(*errors)
    findings.error(draft.owner, *errors)
    return replace(draft, route=closed(draft.route)) if errors else draft


def _check_reserved_ports(draft: Draft, balancer: Balancer, context: Context, findings: Findings) -> None:
    if not (balancer.reserved_ports or balancer.kubernetes):
        return
    spans = [port_span(each) for each in balancer.reserved_ports]
    status_port = balancer.kubernetes.status_port if balancer.kubernetes else None
    routes = [each.occupant for each in context.own_routes.get(draft.owner, ()) if each.balancer == draft.balancer]
    had = {(each.protocol == "udp", each.port) for route in routes if route for each in route.listeners}
    for listener in draft.route.listeners:
        is_udp, port = listener.protocol == "udp", listener.port
        if port and port == status_port and not is_udp:
            problem = f"port {port} is the status port of the agent of balancer {draft.balancer}"
        elif port and any(port in span for span in spans):
            problem = f"port {port} is among the reservedPorts of balancer {draft.balancer}"
        else:
            continue
        if (is_udp, port) not in had:
            raise Broken(f"{problem}; choose another")
        findings.warn(draft.owner, f"{problem}, and it keeps that only because it had it already; choose another")


def _on_cloud_address(draft: Draft, findings: Findings) -> Draft:
    """No pool is involved, so the draft is complete as it stands."""
    if not (wish := draft.wish):
        return draft
    if wish.needs_all:
        raise Broken(f"balancer {draft.balancer} gives it one address, not one of each IP version; use PreferDualStack")
    if len(wish.versions) > 1 or wish.also_requested:
        findings.warn(draft.owner, f"balancer {draft.balancer} gives it one address, not one of each IP version")
    if wish.sharing_key:
        findings.warn(draft.owner, f"balancer {draft.balancer} gives each object its own address, so it shares none")
    return replace(draft, route=_at(draft.route, wish.requested or CLOUD_ADDRESS), wish=None)


def _at(route: Route, address: str) -> Route:
    listeners = tuple(each.model_copy(update={"address": address}) for each in route.listeners)
    return route.model_copy(update={"listeners": listeners})
