"""A route that is held at its published value, kept from reaching another tenant or staying open."""

from exporter.model.features import Effect
from exporter.model.findings import Findings
from exporter.model.objections import closed, objections_to
from exporter.model.objects import Snapshot
from exporter.model.routes import Backend, Route, without_servers
from exporter.plan.records.ownership import may_hide_services
from exporter.plan.routing.context import Context
from exporter.plan.routing.stored import StoredRoute, namespace_of
from exporter.sources.endpoints import pod_endpoints
from exporter.sources.registry import SOURCES


def last_good(stored: StoredRoute, route: Route, context: Context, findings: Findings) -> Route | None:
    """Of a broken object. None once every node port of the route is someone else's, unless it is also a lease."""
    current = refreshed(route, stored.owner, context, findings, stored.balancer)
    return _restricted(current, stored, context) if current else None


def kept_by_guard(stored: StoredRoute, route: Route, context: Context, findings: Findings) -> Route:
    """It keeps its key even with no server left, so that the deletion still waits for its approval."""
    current, _ = _repointed(route, stored.owner, stored.balancer, context, findings, by_guard=True)
    return _restricted(current, stored, context)


def refreshed(route: Route, owner: str, context: Context, findings: Findings, balancer: str = "") -> Route | None:
    current, lost = _repointed(route, owner, balancer, context, findings, by_guard=False)
    return None if lost and lost == len(route.backends) and not route.leases else current


def _repointed(
    route: Route, owner: str, balancer: str, context: Context, findings: Findings, by_guard: bool
) -> tuple[Route, int]:
    """The route with today's pods and without the node ports that it has lost, and how many those are."""
    settings, snapshot = context.settings, context.snapshot
    context.scope.turn_to(owner)
    backends, lost = {}, 0
    for name, backend in route.backends.items():
        # A guard also holds what a wrong setting or a missing file hides, and that is still running where it was.
        is_visible = not by_guard or (snapshot.live and settings.covers(backend.service.partition("/")[0]))
        holder = snapshot.node_port_holders.get(backend.node_port or 0)
        unseen = backend.node_port and not holder and is_visible and may_hide_services(settings, snapshot)
        is_neighbour = by_guard and holder and holder.namespace == namespace_of(owner)
        if unseen or (holder and holder.ref != backend.service and not is_neighbour):
            taker = f"{holder.owner} has it now" if holder else "a Service of another namespace may have it now"
            findings.warn(owner, f"its last good route gives up node port {backend.node_port}: {taker}")
            backends[name] = without_servers(backend)
            lost += 1
        elif backend.pods:
            backends[name] = _with_current_pods(backend, balancer, context, is_visible)
        else:
            backends[name] = backend
    context.scope.turn_to(None)
    return route.model_copy(update={"backends": backends}), lost


def _with_current_pods(backend: Backend, balancer: str, context: Context, is_visible: bool) -> Backend:
    snapshot, wanted = context.snapshot, context.settings.balancers.get(balancer)
    service = snapshot.services.get(backend.service)
    if service and (port := service.find_port(backend.service_port)):
        instances = bool(wanted and wanted.support.needs_instances)
        endpoints = pod_endpoints(service, port, snapshot, context.own_addresses.off_limits(balancer), instances)
    elif is_visible:
        endpoints = ()
    else:
        namespaces, own = context.scope.index(_namespaces_by_pod_address), {backend.service.partition("/")[0]}
        endpoints = tuple(each for each in backend.endpoints if namespaces.get(each.address, own) <= own)
    return backend.model_copy(update={"endpoints": endpoints})


def _namespaces_by_pod_address(snapshot: Snapshot) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for each in (each for slices in snapshot.slices.values() for each in slices):
        for endpoint in each.endpoints:
            found.setdefault(endpoint.address, set()).add(each.namespace)
    return found


def _restricted(route: Route, stored: StoredRoute, context: Context) -> Route:
    """With the restrictions that its object now asks for, or closed if the target cannot enforce them."""
    found, balancer = context.objects.get(stored.owner), context.settings.balancers.get(stored.balancer)
    if not balancer:
        return route
    if found:
        context.scope.turn_to(stored.owner)
        route = SOURCES[found.kind].restricted(found, route, balancer, context.settings, context.snapshot)
        context.scope.turn_to(None)
    return closed(route) if any(each.effect is Effect.CLOSE for each in objections_to(route, balancer)) else route
