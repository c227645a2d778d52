"""The one way to change keys beside the engine. A key that has changed since it was read is left alone."""

import base64
import json
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from dataclasses import field
from typing import Any, Generic, TypeVar

from exporter.consul.client import ConsulClient, ConsulDenied, KeyValue
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.model.keys import node_in_catalog, watch_lock_key
from exporter.model.published import Change, json_object
from exporter.model.settings import Settings
from exporter.planner.result import Plan

MAX_OPERATIONS = 64  # later versions of Consul take 128
MAX_BYTES = 512 * 2**10  # of the request, which is Consul's default txn_max_req_len
_LARGEST_IN_A_TRANSACTION = (MAX_BYTES - 2**14) * 3 // 4  # of a value, which travels there in base64

Operation = dict[str, Any]
HeldLock = Callable[[], tuple[str, str]]  # gives a lock's key and our session, or raises if that may have lost it


@frozen
class Write:
    key: str
    modify_index: int  # which the key must still have. 0: it must not exist
    value: bytes | None = None  # None deletes it
    flags: int = 0


class Outdated(ExporterError):
    """Someone else wrote a key after it was read."""

    def __init__(self, key: str) -> None:
        super().__init__(f"something else keeps writing {key}; find it and stop it")
        self.key = key


def commit(client: ConsulClient, writes: Sequence[Write], lock: HeldLock | None = None) -> list[KeyValue]:
    """Makes the writes in order, each only while the `lock` is held. Gives the keys that it set, as they now are.

    Consul limits a transaction's size, so a failure may come after the first of them have been made.
    """
    by_key, stored = {write.key: write for write in writes}, list[KeyValue]()
    for batch in batches(map(_operation, writes)):
        members = [by_key[operation["Key"]] for operation in batch]
        fence = [require_session(*lock())] if lock else []
        if len(members) == 1 and len(members[0].value or b"") > _LARGEST_IN_A_TRANSACTION:
            stored += filter(None, [_put_alone(client, members[0])])
            continue
        result = transact(client, [*fence, *batch])
        if fence and 0 in result.conflicts:
            raise ExporterError("this process is no longer the leader, so it writes no key")
        if not result.committed:
            raise Outdated(members[min(result.conflicts) - len(fence)].key)
        stored += [
            KeyValue(write.key, write.value, write.flags, result.indexes[write.key], None)
            for write in members
            if write.value is not None
        ]
    return stored


def _operation(write: Write) -> Operation:
    if write.value is None:
        return delete_if_unchanged(write.key, write.modify_index)
    return set_if_unchanged(write.key, write.value, write.flags, write.modify_index)


def _put_alone(client: ConsulClient, write: Write) -> KeyValue | None:
    """Without a transaction, only the time for which the session is certain to hold fences it, as the engine."""
    query = {"cas": str(write.modify_index), "flags": str(write.flags)}
    if not client.call("PUT", f"kv/{write.key}", query, write.value):
        raise Outdated(write.key)
    return client.get(write.key)


# A plan's deletions


def is_beyond_the_engine(plan: Plan) -> bool:
    """The engine deletes only what its state holds, and nothing at all in a run that a hold makes fail."""
    return bool(plan.orphans or plan.blocked_by("hold"))


def make_deletions(client: ConsulClient, plan: Plan, lock: HeldLock | None = None) -> list[str]:
    """Deletes the keys that the guards let go, and the instances that the engine will not. Gives their names."""
    if plan.blocked_by("stop", "stop-up"):
        return []
    changes, instance_changes = _deletions(plan.changes), _deletions(plan.instance_changes)
    is_held = bool(plan.blocked_by("hold"))
    if is_held and plan.settings.namespaces:
        # Such a plan gives up every record whose node port it cannot see, so the hold would keep none.
        changes = [change for change in changes if not change.key.startswith(f"{plan.settings.kv_prefix}/services/")]
        instance_changes = []
    # Routes go before the groups that they name.
    stored = ((change, client.get(change.key)) for change in reversed(changes))
    keys = [key for change, key in stored if key and key.value.decode(errors="replace") == change.before]
    try:
        commit(client, [Write(key.key, key.modify_index) for key in keys], lock)
    except Outdated:
        raise ExporterError("something else wrote to Consul while keys were being deleted; run again") from None
    orphans = set(plan.orphans)
    instances = [change.key for change in instance_changes if is_held or change.key in orphans]
    for instance in instances:
        deregister(client, plan.settings.cluster_id, instance)
    return [*(key.key for key in keys), *instances]


def deregister(client: ConsulClient, cluster_id: str, instance_id: str | None) -> None:
    """One instance, or with None the cluster's whole synthetic node."""
    body = {"Node": node_in_catalog(cluster_id), "Datacenter": client.connection.datacenter}
    client.call("PUT", "catalog/deregister", body=body | ({"ServiceID": instance_id} if instance_id else {}))


def _deletions(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if change.action == "delete"]


# Consul's transactions


@frozen
class TransactionResult:
    indexes: dict[str, int] = field(default_factory=dict)  # by key: the ModifyIndex of what was written or checked
    conflicts: dict[int, str] = field(default_factory=dict)  # by position among the operations: Consul's reason

    @property
    def committed(self) -> bool:
        return not self.conflicts


def set_if_unchanged(key: str, value: bytes, flags: int, modify_index: int) -> Operation:
    """An index of 0 means that the key must not exist."""
    return {"Verb": "cas", "Key": key, "Value": base64.b64encode(value).decode(), "Flags": flags, "Index": modify_index}


def delete_if_unchanged(key: str, modify_index: int) -> Operation:
    return {"Verb": "delete-cas", "Key": key, "Index": modify_index}


def require_session(key: str, session: str) -> Operation:
    """Fences the transaction: it fails unless the session still holds the lock on the key."""
    return {"Verb": "check-session", "Key": key, "Session": session}


def batches(operations: Iterable[Operation], spare: int = 2) -> Iterator[list[Operation]]:
    """Splits them in order into transactions that Consul takes, each with room for `spare` small ones more.

    A value that is too large for any transaction comes in a batch of its own.
    """
    batch: list[Operation] = []
    size = 0
    for operation in operations:
        cost = len(json.dumps(operation)) + 200  # for the wrapper, the namespace and the partition
        if batch and (len(batch) + spare >= MAX_OPERATIONS or size + cost > MAX_BYTES - spare * 2**11):
            yield batch
            batch, size = [], 0
        batch.append(operation)
        size += cost
    if batch:
        yield batch


def transact(client: ConsulClient, operations: Sequence[Operation]) -> TransactionResult:
    """A failed check is a result. Any other refusal raises, and so does silence, after which it may have committed."""
    to = client.connection
    scope = {name: value for name, value in {"Namespace": to.namespace, "Partition": to.partition}.items() if value}
    response = client.send("PUT", "txn", body=[{"KV": operation | scope} for operation in operations])
    answer = client.decode("PUT", "txn", response, statuses=(200, 409))
    conflicts = {error["OpIndex"]: error["What"] for error in answer.get("Errors") or []}
    # Consul reports a missing permission as a failed operation, and tells the two apart only in words.
    if denied := [operations[at]["Key"] for at, reason in conflicts.items() if reason.startswith("Permission denied")]:
        raise ConsulDenied(
            f"Consul at {to.url} refused a transaction on {denied[0]}. "
            "Set CONSUL_HTTP_TOKEN to a token whose policy has write access to it."
        )
    results = (result["KV"] for result in answer.get("Results") or [])
    return TransactionResult({key["Key"]: key["ModifyIndex"] for key in results}, conflicts)


# Who writes a stack's keys: the holder of its lock in Consul, and a single run only while nobody holds it. Pulumi's
# provider writes blindly, so a run beside `watch` could put back what `watch` has replaced. Such a run leaves the keys
# alone. That takes only a read of the lock, which every token may make, and `watch` never has to pause.

T = TypeVar("T")

SESSION_TTL_SECONDS = 10
# Consul ends a dead holder's session within twice its TTL. Whoever holds the lock after that is alive.
WAIT_SECONDS = 2 * SESSION_TTL_SECONDS + 5
POLL_SECONDS = 1


@frozen
class WriterLock:
    key: str
    index: int  # changes whenever someone takes or frees it; 0 if there is no such key
    holder: str | None


@frozen
class Turn(Generic[T]):
    planned: T
    lock: WriterLock  # as it was just before that plan
    undone: int = 0  # how many of the plan's changes the holder has not made, though it had the time

    def describe(self) -> str:
        text = f"{self.lock.holder} holds the lock {self.lock.key} and keeps the keys current, so they are left to it."
        if not self.undone:
            return text
        return (
            f"{text} It has not made {self.undone} of this run's changes. If the settings have changed, start watch "
            "with the new ones. Otherwise see its log."
        )


def read_lock(client: ConsulClient, settings: Settings) -> WriterLock:
    key = watch_lock_key(settings.kv_prefix, settings.cluster_id)
    if not (stored := client.get(key)):
        return WriterLock(key, 0, None)
    holder = str(json_object(stored.value.decode(errors="replace")).get("holder", "Another process"))
    return WriterLock(key, stored.modify_index, holder if stored.session else None)


def plan_in_turn(
    client: ConsulClient, settings: Settings, plan: Callable[[], T], changes_of: Callable[[T], Set[Hashable]]
) -> Turn[T]:
    """Plans again until the lock is free, or its holder has made the changes, or is known to be alive."""
    deadline = time.monotonic() + WAIT_SECONDS
    undone: Set[Hashable] | None = None
    while True:
        is_last, lock = time.monotonic() > deadline, read_lock(client, settings)
        planned = plan()
        if not lock.holder:
            return Turn(planned, lock)
        # Only the changes that last count, since a busy cluster always has some that are on their way.
        undone = changes_of(planned) if undone is None else undone & changes_of(planned)
        if is_last or not undone:
            return Turn(planned, lock, len(undone))
        time.sleep(POLL_SECONDS)


def key_changes(plan: Plan) -> set[Hashable]:
    return set() if plan.blocked_by("stop", "stop-up") else {(change.key, change.after) for change in plan.changes}
