"""Compares what is wanted with what this cluster has published."""

from collections.abc import Iterator, Mapping, Sequence

from exporter.model.findings import Findings
from exporter.model.keys import belongs_to_cluster, cluster_owner
from exporter.model.published import Entry, Instance, Published, owned
from exporter.model.settings import Settings
from exporter.plan.records.ownership import UNKNOWN_OWNER
from exporter.plan.result import Change

_KEYS_NAMED = 5


def published_by_this_cluster(settings: Settings, published: Published, owners: Mapping[str, str]) -> dict[str, Entry]:
    """Each key with its owner, sorted. The flags tell apart the owners that are gone."""
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    records, cluster = f"{prefix}/services/", cluster_owner(cluster_id)
    found = {}
    for key in sorted(published.entries):
        if key in owners or belongs_to_cluster(prefix, cluster_id, key):
            entry = published.entries[key]
            owner = owners.get(key) or (f"{UNKNOWN_OWNER}{entry.flags or key}" if key.startswith(records) else cluster)
            found[key] = Entry(entry.value, entry.flags, owner)
    return found


def changes(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Iterator[Change]:
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if old and not new:
            yield Change("delete", key, "" if old.owner.startswith(UNKNOWN_OWNER) else old.owner, old.value, None)
        elif new and old != new:
            yield Change("update" if old else "create", key, new.owner, old.value if old else None, new.value)


def instance_changes(before: Mapping[str, Instance], after: Mapping[str, Instance]) -> Iterator[Change]:
    differing = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
    old, new = (
        {name: owned(f"{each.address} port {each.port}", each.owner) for name in differing if (each := side.get(name))}
        for side in (before, after)
    )
    return changes(old, new)


def warn_of_unclaimed(settings: Settings, leftovers: Sequence[str], orphans: Sequence[str], findings: Findings) -> None:
    for keys, what in (
        (leftovers, "leftover (written by something else, and claimed by no object)"),
        (orphans, "orphan (its object is gone, and the stack's state has lost it)"),
    ):
        if keys:
            more = f" and {len(keys) - _KEYS_NAMED} more" if len(keys) > _KEYS_NAMED else ""
            findings.warn(
                cluster_owner(settings.cluster_id),
                f"{what}: {', '.join(keys[:_KEYS_NAMED])}{more}; `service-exporter prune` lists and removes them",
            )
