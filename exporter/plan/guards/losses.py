"""What a plan would take away, as the guards count it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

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
    entries: Mapping[str, Entry] = field(default_factory=dict)  # all that is counted now, catalog names included

    def only(self, keys: Collection[str]) -> "Deletions":
        values = {key: value for key, value in self.values.items() if key in keys}
        return replace(self, values=values, losing=frozenset(object_of(self.entries[key]) for key in values))


def count_deletions(
    cluster_id: str,
    before: tuple[Mapping[str, Entry], Mapping[str, Instance]],
    after: tuple[Mapping[str, Entry], Mapping[str, Instance]],
) -> Deletions:
    old, new = (_counted(cluster_id, *side) for side in (before, after))
    going = {key: old[key] for key in sorted(old.keys() - new.keys())}
    values = {key: entry.value for key, entry in going.items()}
    return Deletions(values, frozenset(map(object_of, going.values())), frozenset(map(object_of, old.values())), old)


def count_objects(cluster_id: str, entries: Mapping[str, Entry], instances: Mapping[str, Instance]) -> int:
    return len(set(map(object_of, _counted(cluster_id, entries, instances).values())))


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
        elif _is_group(settings, key) and _has_nodes(old) and not _has_nodes(new):
            emptied[key] = old
    return emptied


def catalog_name(instance: Instance) -> str:
    """What stands for all the instances of one name. They come and go with nodes, so only losing them all counts."""
    return f"catalog/{instance.name}"


def object_of(entry: Entry) -> int:
    return entry.flags or owner_flags(entry.owner)


def _is_group(settings: Settings, key: str) -> bool:
    place = parse_key(settings.kv_prefix, key)
    return place is not None and place.part == "groups"


def _has_nodes(group: str) -> bool:
    return '"nodes"' in group and bool(json_object(group).get("nodes"))


def _counted(cluster_id: str, entries: Mapping[str, Entry], instances: Mapping[str, Instance]) -> dict[str, Entry]:
    one_of_each = {catalog_name(each): each for _, each in sorted(instances.items())}
    names = {name: owned(str(each.port), each.owner) for name, each in one_of_each.items()}
    cluster = cluster_owner(cluster_id)
    return {key: entry for key, entry in {**entries, **names}.items() if entry.owner != cluster}
