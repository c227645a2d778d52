"""Compares the keys that kube-service-exporter left, which have no flags, with what we would write."""

from collections.abc import Mapping

from exporter.model.published import Entry, json_object
from exporter.plan.result import Takeover

# The 2021 record lacks two fields. While both are empty, they change the hash by this much.
_HASH_DIFFERENCE_2021 = 0xA65C8ECF885B611F


def compare(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Takeover:
    adopted = sorted(key for key, entry in before.items() if not entry.flags and key in after)
    different = {key: _why(before[key].value, after[key].value) for key in adopted}
    identical = tuple(key for key in adopted if before[key].value == after[key].value)
    for key in identical:
        del different[key]
    return Takeover(identical, different)


def _why(before: str, after: str) -> str:
    old, new = json_object(before), json_object(after)
    if not new:
        return "other nodes, or another order"
    if not old:
        return "not a record"
    fields = sorted(name for name in old.keys() | new.keys() if name != "hash" and old.get(name) != new.get(name))
    if fields:
        return f"out of date: {', '.join(fields)}"
    if old.get("hash") == new.get("hash"):
        return "the same record in other bytes"
    try:
        is_2021 = int(old["hash"], 16) ^ int(new["hash"], 16) == _HASH_DIFFERENCE_2021
    except (KeyError, TypeError, ValueError):
        is_2021 = False
    return "only the hash, which is the 2021 version's" if is_2021 else "only the hash"
