"""What is published while a guard's hold waits for its approval."""

from dataclasses import dataclass, replace

from exporter.model.findings import Findings
from exporter.model.keys import cluster_owner
from exporter.model.published import Entry, Instance
from exporter.plan import comparing
from exporter.plan.guards.deleting import DeletionGuard, kept_instances
from exporter.plan.guards.marker import Marker
from exporter.plan.result import Change, Verdict
from exporter.plan.routing.balancing import Balancing, plan_balancers


@dataclass(frozen=True)
class Wanted:
    """What is to be published."""

    common: dict[str, Entry]  # the keys that `balancing` does not give
    instances: dict[str, Instance]
    balancing: Balancing
    withheld: tuple[Change, ...] = ()

    @property
    def entries(self) -> dict[str, Entry]:
        return self.common | self.balancing.entries


def while_waiting(
    wanted: Wanted, holds: list[Verdict], deleting: DeletionGuard, marker: Marker, findings: Findings
) -> Wanted:
    """Keeps what `holds` do not let go, and plans the routes again, since what is kept still has its claims."""
    context, (before, instances) = deleting.context, deleting.before
    is_general = any(each.guard != "delete" for each in holds)
    kept = deleting.keep((deleting.losses if is_general else deleting.waiting or deleting.losses).values)
    findings.found |= kept.findings.found

    # Configs and groups stay for the routes that stay, and so does a node list that would become empty.
    cluster = cluster_owner(context.settings.cluster_id)
    emptied = {key for each in holds if each.guard == "nodes" for key in each.keys}
    unwanted = {key for key in before.keys() - deleting.after[0].keys() if before[key].owner == cluster}
    as_published = {key: replace(before[key], held=True) for key in (*unwanted, *emptied)}
    staying = kept.entries.keys() | as_published.keys()

    balancing = plan_balancers(replace(context, kept=kept.routes), staying=kept.entries.keys())
    entries = as_published | kept.entries | balancing.entries | {key: as_published[key] for key in emptied}
    waiting = Wanted(
        wanted.common,
        {**(instances if emptied else kept_instances(instances, kept.catalog_names)), **wanted.instances},
        replace(balancing, entries=entries),
        tuple(change for change in comparing.changes(before, deleting.after[0]) if change.key in staying),
    )

    # The marker tells the next run, and the other clusters, about the hold.
    given_up = deleting.marker.given_up + len(kept.given_up) if deleting.waiting else 0
    count = deleting.count((waiting.entries, waiting.instances), balancing) + given_up
    held_of = deleting.baseline if deleting.losses.losing and deleting.baseline < count else None
    has_neighbours = any(place.cluster != context.settings.cluster_id for place in context.stored_keys.values())
    gone = tuple(sorted({kept.entries[key].owner for key in kept.routes})) if has_neighbours else ()
    marker = replace(marker, held_of=held_of, given_up=given_up, gone=gone)
    return replace(waiting, common=wanted.common | marker.entry(context.settings))
