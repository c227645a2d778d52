"""Writes to several keys that Consul makes together, or not at all."""

import base64
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from exporter.consul.client import ConsulClient, ConsulDenied

MAX_OPERATIONS = 64  # later versions of Consul take 128
MAX_BYTES = 512 * 2**10  # of the request, which is Consul's default txn_max_req_len

Operation = dict[str, Any]


@dataclass(frozen=True)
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


def require_unchanged(key: str, modify_index: int) -> Operation:
    """An index of 0 means that the key must not exist."""
    return {"Verb": "check-index" if modify_index else "check-not-exists", "Key": key, "Index": modify_index}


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
    response = client.send("PUT", "txn", body=[{"KV": each | scope} for each in operations])
    answer = client.decode("PUT", "txn", response, statuses=(200, 409))
    conflicts = {each["OpIndex"]: each["What"] for each in answer.get("Errors") or []}
    # Consul reports a missing permission as a failed operation, and tells the two apart only in words.
    if denied := [operations[at]["Key"] for at, reason in conflicts.items() if reason.startswith("Permission denied")]:
        raise ConsulDenied(
            f"Consul at {to.url} refused a transaction on {denied[0]}. "
            "Set CONSUL_HTTP_TOKEN to a token whose policy has write access to it."
        )
    results = (each["KV"] for each in answer.get("Results") or [])
    return TransactionResult({each["Key"]: each["ModifyIndex"] for each in results}, conflicts)
