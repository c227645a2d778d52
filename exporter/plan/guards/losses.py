"""What a plan would take away, as the guards count it."""

from collections.abc import Mapping
from dataclasses import dataclass

from exporter.model.balancer_keys import parse_key
from exporter.model.keys import cluster_owner, node_list_key, owner_flags
from exporter.model.node_list import EMPTY_LIST
from exporter.model.published import Entry, Instance, json_object, owned
from exporter.model.settings import Settings


@dataclass(frozen=True)
class Deletions:
    """Objects are told apart by their flags, which are the same for all their keys even once they are gone."""

    values: dict[str, str]  # of the keys that would go, sorted
    losing: frozenset[int]  # the objects that would lose a key
    published: frozenset[int]  # the objects that have keys now


def count_deletions(
    cluster_id: str,
    before: tuple[Mapping[str, Entry], Mapping[str, Instance]],
    after: tuple[Mapping[str, Entry], Mapping[str, Instance]],
) -> Deletions:
    old, new = (_counted(cluster_id, *side) for side in (before, after))
    going = {key: old[key] for key in sorted(old.keys() - new.keys())}
    values = {key: entry.value for key, entry in going.items()}
    return Deletions(values, frozenset(map(_identity, going.values())), frozenset(map(_identity, old.values())))


def count_objects(cluster_id: str, entries: Mapping[str, Entry], instances: Mapping[str, Instance]) -> int:
    return len(set(map(_identity, _counted(cluster_id, entries, instances).values())))


def emptied_lists(settings: Settings, before: Mapping[str, Entry], after: Mapping[str, Entry]) -> dict[str, str]:
    """The published value of each node list or group that would have no node left."""
    emptied = {}
    for key in before.keys() & after.keys():
        old, new = before[key].value, after[key].value
        if old == new:
            continue
        if key == node_list_key(settings.kv_prefix, settings.cluster_id):
            if new == EMPTY_LIST and old.startswith("[{"):
                emptied[key] = old
        elif parse_key(settings.kv_prefix, key) and json_object(old).get("nodes") and not json_object(new).get("nodes"):
            emptied[key] = old
    return emptied


def _counted(cluster_id: str, entries: Mapping[str, Entry], instances: Mapping[str, Instance]) -> dict[str, Entry]:
    # Instances come and go with nodes. Only a name that loses them all is a deletion.
    names = {f"catalog/{each.name}": owned(str(each.port), each.owner) for _, each in sorted(instances.items())}
    cluster = cluster_owner(cluster_id)
    return {key: entry for key, entry in {**entries, **names}.items() if entry.owner != cluster}


def _identity(entry: Entry) -> int:
    return entry.flags or owner_flags(entry.owner)
