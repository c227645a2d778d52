"""What was written through and is not yet in the state. The engine cannot delete it, so it is deleted directly."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from exporter.consul.client import ConsulClient
from exporter.consul.removal import deregister
from exporter.consul.transactions import Operation, batches, delete_if_unchanged, transact
from exporter.errors import ExporterError
from exporter.model.keys import belongs_to_cluster, watch_lock_key
from exporter.model.published import StackState
from exporter.plan.result import Plan
from exporter.report.wording import plain
from exporter.sync.handover import parse_record
from exporter.sync.mirror import ConsulMirror

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unrecorded:
    keys: tuple[str, ...] = ()
    instances: tuple[str, ...] = ()  # that an engine registered, and was killed before it saved the state

    def __bool__(self) -> bool:
        return bool(self.keys or self.instances)


def noted_index(mirror: ConsulMirror) -> int | None:
    """The index after which keys may be unrecorded, as the last leader left it."""
    lock = mirror.get(watch_lock_key(mirror.settings.kv_prefix, mirror.settings.cluster_id))
    return parse_record(lock.value).unrecorded_since if lock else None


def written_since(mirror: ConsulMirror, since: int | None) -> dict[str, int]:
    """This cluster's keys that we wrote after that index, each with its own."""
    if since is None:
        return {}
    prefix, cluster_id = mirror.settings.kv_prefix, mirror.settings.cluster_id
    found = (each for each in map(mirror.get, mirror.published.entries) if each and each.modify_index > since)
    return {e.key: e.modify_index for e in found if e.flags and belongs_to_cluster(prefix, cluster_id, e.key)}


def counting_unrecorded(recorded: StackState, mirror: ConsulMirror, since: int | None) -> StackState:
    """The stack as the planner should see it. It then deletes those keys, under the guards, and sees no orphans."""
    if since is None:
        return recorded
    keys = frozenset(written_since(mirror, since)).union(recorded.keys or ())
    return replace(recorded, keys=keys, instances=frozenset(mirror.published.instances).union(recorded.instances or ()))


def going(plan: Plan, counted: StackState, recorded: StackState) -> Unrecorded:
    """`counted` is the stack that the plan was made with."""
    if plan.blocked_by("stop", "stop-up", "hold"):
        return Unrecorded()
    keys = (counted.keys or frozenset()) - (recorded.keys or frozenset())
    instances = (counted.instances or frozenset()) - (recorded.instances or frozenset())
    return Unrecorded(
        tuple(each.key for each in plan.changes if each.action == "delete" and each.key in keys),
        tuple(each.key for each in plan.instance_changes if each.action == "delete" and each.key in instances),
    )


def remove(client: ConsulClient, mirror: ConsulMirror, unwanted: Unrecorded, checks: Sequence[Operation] = ()) -> None:
    """Routes go before the groups that they name. A key that has changed since it was read stays."""
    found = filter(None, map(mirror.get, sorted(unwanted.keys, reverse=True)))
    for batch in batches(delete_if_unchanged(each.key, each.modify_index) for each in found):
        if not transact(client, [*checks, *batch]).committed:
            raise ExporterError("Consul changed while keys that the state never had were being deleted; run again")
    for instance in unwanted.instances:
        deregister(client, mirror.settings.cluster_id, instance)
    for name in (*unwanted.keys, *unwanted.instances):
        log.info("Deleted %s, which the state had not recorded yet.", plain(name))
    mirror.reload(client)
