"""A broken object's last good route, kept from sending its traffic to another tenant."""

from exporter.model.findings import Findings
from exporter.model.objects import Snapshot
from exporter.model.routes import Backend, Route
from exporter.plan.records.ownership import may_hide_services
from exporter.plan.routing.context import Context
from exporter.sources.endpoints import pod_endpoints


def refreshed(route: Route, owner: str, context: Context, findings: Findings) -> Route | None:
    """None once every node port of the route is someone else's, unless the route is also a lease."""
    snapshot = context.snapshot
    backends, lost = {}, 0
    for name, backend in route.backends.items():
        holder = snapshot.node_port_holders.get(backend.node_port or 0)
        unseen = backend.node_port and not holder and may_hide_services(context.settings, snapshot)
        if unseen or (holder and holder.ref != backend.service):
            taker = f"{holder.owner} has it now" if holder else "a Service of another namespace may have it now"
            findings.warn(owner, f"its last good route gives up node port {backend.node_port}: {taker}")
            backends[name] = Backend(service=backend.service, service_port=backend.service_port)
            lost += 1
        else:
            backends[name] = _with_current_pods(backend, snapshot) if backend.pods else backend
    if lost and lost == len(backends) and not route.leases:
        return None
    return route.model_copy(update={"backends": backends})


def _with_current_pods(backend: Backend, snapshot: Snapshot) -> Backend:
    service = snapshot.services.get(backend.service)
    port = service.find_port(backend.service_port) if service else None
    return backend.model_copy(update={"endpoints": pod_endpoints(service, port, snapshot) if service and port else ()})
