"""The guards of a stack's first run, which has no marker yet to tell it that it reads the wrong cluster."""

import json
from collections.abc import Iterator, Mapping

from exporter.model.keys import marker_key, node_list_key
from exporter.model.objects import Snapshot
from exporter.model.published import Entry, Published
from exporter.model.settings import Settings
from exporter.plan.guards.marker import Marker, markers
from exporter.plan.guards.verdicts import Guards
from exporter.plan.result import Verdict

_CHECK = "Check kubernetes:context and KUBECONFIG."


def first_run_verdicts(
    guards: Guards, snapshot: Snapshot, published: Published, entries: Mapping[str, Entry]
) -> Iterator[Verdict]:
    settings = guards.settings
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    if marker_key(prefix, cluster_id) in published.entries or guards.last_cluster_id(published) != cluster_id:
        return
    for other, marker in markers(prefix, published).items():
        is_same = snapshot.cluster_uid and marker.cluster_uid == snapshot.cluster_uid
        if is_same and _shares_namespaces(settings, marker):
            reason = (
                f"this is the first run of clusterId {cluster_id}, and clusterId {other} already publishes the "
                f"cluster that it read (kube-system UID {snapshot.cluster_uid}). {_CHECK} Stacks that share a "
                "cluster need `namespaces` that do not overlap."
            )
            yield guards.verdict("first", "stop", reason, [other, snapshot.cluster_uid], [marker_key(prefix, other)])
    key = node_list_key(prefix, cluster_id)
    old, new = _nodes(published.entries.get(key)), _nodes(entries.get(key))
    if old and new and not old & new:
        reason = (
            f"this is the first run of clusterId {cluster_id}, and the cluster that it read has none of the "
            f"{len({name for name, _ in old})} nodes that are published under that id. {_CHECK}"
        )
        yield guards.verdict("first", "stop", reason, [sorted(old), snapshot.cluster_uid or sorted(new)], [key])


def _shares_namespaces(settings: Settings, other: Marker) -> bool:
    """Several stacks may divide one cluster between them with `namespaces`."""
    return not (settings.namespaces and other.namespaces) or not set(other.namespaces).isdisjoint(settings.namespaces)


def _nodes(entry: Entry | None) -> set[tuple[str, str]]:
    try:
        return {(str(each["Name"]), str(each["Address"])) for each in json.loads(entry.value if entry else "[]")}
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()
