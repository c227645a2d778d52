"""Routes that are to be deleted, but that the stack's state does not have, as after Consul was restored."""

from collections.abc import Container

from exporter.model.published import Entry, owned
from exporter.model.routes import VERSION, Route, encode
from exporter.plan.routing.context import Context


def emptied_orphans(context: Context, wanted: Container[str]) -> dict[str, Entry]:
    """Pulumi cannot delete a key that it does not know, and agents would go on serving it in place of a live route.

    So it is declared once more, as a route that listens nowhere. That puts it in the state for the next run to delete.
    """
    in_state, found = context.guards.stack.keys, {}
    for stored in (each for routes in context.own_routes.values() for each in routes):
        entry, route = context.published.entries[stored.key], stored.occupant
        if in_state is None or stored.key in in_state or stored.key in wanted or not (route and entry.flags):
            continue
        names = {"kind": route.kind, "namespace": route.namespace, "name": route.name}
        empty = Route.model_validate({"version": VERSION, "listeners": (), "backends": {}} | names)
        found[stored.key] = owned(encode(empty), stored.owner)
        context.scope.unsettle(stored.owner)
    return found
