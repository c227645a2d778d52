"""The guards: changes that need a person's approval, each tied to a digest."""

import hashlib
import json
import shlex
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from datetime import date
from typing import Any, Literal, NamedTuple

from exporter.frozen import frozen
from exporter.model.keys import (
    belongs_to_cluster,
    cluster_owner,
    leader_key,
    marker_key,
    node_list_key,
    owner_flags,
    parse_key,
)
from exporter.model.objects import Snapshot
from exporter.model.published import Entry, Instance, Published, StackState, json_object, owned
from exporter.model.record import EMPTY_LIST
from exporter.model.settings import Settings
from exporter.model.values import canonical_address
from exporter.planner.result import Verdict

VERSION = 1
_MOST_OBJECTS = 1_000_000  # more is junk
_LATEST = date(9000, 1, 1)  # and so is a later day
_MOST_LISTED = 1000  # so that the longest names still fit in a value
_MOST_FREED = 256


class Freed(NamedTuple):
    """Until when an address waits, and for whom."""

    last_day: date
    owner: str


@frozen
class Marker:
    version: int = VERSION
    stack: str | None = None
    cluster_uid: str | None = None
    weight: int = 100
    # While deletions are held: how many objects were published when the hold began. Without it, the objects that
    # a held run creates would dilute the percentage, and the next run would delete unattended.
    held_of: int | None = None
    given_up: int = 0  # how many of the held objects have kept nothing. They still count, for the same reason.
    namespaces: tuple[str, ...] = ()  # those that the stack reads; none: all of them, or it is not known
    gone: tuple[str, ...] = ()  # the owners whose routes only a hold keeps. Their namespaces may take over elsewhere.
    # The next two keep a later run from judging the hold more kindly because of what the hold itself has written.
    waiting: tuple[str, ...] = ()  # the namespaces whose losses wait
    serverless: tuple[str, ...] = ()  # the flags of live objects whose routes a hold keeps with no server left
    freed: Mapping[str, Freed] = field(default_factory=dict)  # by address
    defaults: tuple[str, ...] = ()  # of several balancers, those that are or have been the default

    def is_waiting(self, namespace: str) -> bool:
        """A list that may have been cut short stands for every namespace."""
        return len(self.waiting) >= _MOST_LISTED or namespace in self.waiting

    def is_serverless(self, owner: str) -> bool:
        return str(owner_flags(owner)) in self.serverless

    def entry(self, settings: Settings) -> dict[str, Entry]:
        fields: dict[str, object] = {"version": self.version, "stack": self.stack, "clusterUid": self.cluster_uid}
        fields |= {"weight": self.weight, "heldOf": self.held_of, "givenUp": self.given_up or None}
        fields |= {"namespaces": self.namespaces or None, "gone": self.gone[:_MOST_LISTED] or None}
        fields |= {"waiting": self.waiting[:_MOST_LISTED] or None, "serverless": self.serverless[:_MOST_LISTED] or None}
        fields |= {"defaults": self.defaults or None}
        newest = sorted(self.freed.items(), key=lambda pair: (pair[1], pair[0]))[-_MOST_FREED:]
        fields |= {"freed": {address: [freed.last_day.isoformat(), freed.owner] for address, freed in newest} or None}
        value = json.dumps(
            {name: setting for name, setting in fields.items() if setting is not None}, separators=(",", ":")
        )
        return {marker_key(settings.kv_prefix, settings.cluster_id): owned(value, cluster_owner(settings.cluster_id))}


def markers(kv_prefix: str, published: Published) -> dict[str, Marker]:
    """By cluster id. Junk reads as a marker that says nothing, so that a run repairs it."""
    folder = marker_key(kv_prefix, "")
    by_cluster = {}
    for key in sorted(key for key in published.entries if key.startswith(folder)):
        fields = json_object(published.entries[key].value)
        version, stack, uid, held_of = (fields.get(name) for name in ("version", "stack", "clusterUid", "heldOf"))
        given_up = fields.get("givenUp")
        by_cluster[key.removeprefix(folder)] = Marker(
            version if isinstance(version, int) else VERSION,
            stack if isinstance(stack, str) else None,
            uid if isinstance(uid, str) else None,
            held_of=held_of if isinstance(held_of, int) and held_of > 0 else None,
            given_up=given_up if isinstance(given_up, int) and 0 < given_up < _MOST_OBJECTS else 0,
            namespaces=_names(fields.get("namespaces")),
            gone=_names(fields.get("gone")),
            waiting=_names(fields.get("waiting")),
            serverless=_names(fields.get("serverless")),
            freed=_freed(fields.get("freed")),
            defaults=_names(fields.get("defaults")),
        )
    return by_cluster


def _freed(value: object) -> dict[str, Freed]:
    by_address = {}
    for address, noted in value.items() if isinstance(value, dict) else ():
        with suppress(ValueError, TypeError):
            last_day, owner = noted
            by_address[canonical_address(address)] = Freed(min(date.fromisoformat(last_day), _LATEST), str(owner))
    return by_address


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else ()


@frozen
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
    one_per_name = {catalog_name(instance): instance for _, instance in sorted(instances.items())}
    names = {name: owned(str(instance.port), instance.owner) for name, instance in one_per_name.items()}
    cluster = cluster_owner(cluster_id)
    return {key: entry for key, entry in {**entries, **names}.items() if entry.owner != cluster}


FEW_OBJECTS = 3
EXPOSURE = "exposure"  # It stops only a strict review, so the report judges its digests.


def digest(guard: str, *subject: Any) -> str:
    return f"{guard}-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:12]}"


@frozen
class Guards:
    settings: Settings
    stack: StackState
    datacenter: str = ""

    def verdict(
        self,
        guard: str,
        action: Literal["stop", "stop-up", "hold"],
        reason: str,
        subject: Any,
        keys: Sequence[str] = (),
    ) -> Verdict:
        code = digest(guard, self.settings.kv_prefix, self.settings.cluster_id, subject)
        command = approval_command([code], self.stack)
        return Verdict(guard, action, reason, tuple(keys), code, command, code in self.settings.approve)

    def too_many(
        self, deletions: Deletions, total: int, recent: frozenset[int], also_published: Container[int] = ()
    ) -> str | None:
        """How many objects would lose a key, in words, if that needs an approval. `total` is how many were published.

        The `recent` objects lost a key shortly before, and count as if they were going now.
        """
        if not deletions.losing:
            return None
        earlier = len(recent - deletions.losing)
        going = len(deletions.losing) + earlier
        total = max(1, total + sum(flags not in also_published for flags in recent - deletions.published))
        limit = self.settings.max_delete_percent
        if going >= total >= 2:
            measure = f"all {going} published objects"
        elif going > FEW_OBJECTS and going * 100 > limit * total:
            measure = f"{going} of {total} published objects ({going / total:.0%}, over maxDeletePercent {limit:g})"
        else:
            return None
        return f"{measure}, counting {earlier} that went shortly before," if earlier else measure

    def emptied_lists(self, emptied: Mapping[str, str]) -> Iterator[Verdict]:
        """`emptied` holds the published value of each node list or group that would have no node left."""
        if emptied:
            count = "a published node list" if len(emptied) == 1 else f"{len(emptied)} published node lists"
            reason = f"{count} would become empty."
            yield self.verdict("nodes", "hold", reason, sorted(emptied.items()), sorted(emptied))

    def identity(self, snapshot: Snapshot, published: Published, entries: Mapping[str, Entry]) -> Iterator[Verdict]:
        """Is this the stack and the cluster that published these keys, and the only one?"""
        prefix, cluster_id = self.settings.kv_prefix, self.settings.cluster_id
        yield from self._moved(published, entries)
        by_cluster = markers(prefix, published)
        marker = by_cluster.get(cluster_id) or by_cluster.get(self.last_cluster_id(published), Marker())
        key = [marker_key(prefix, cluster_id)]
        if marker.version > VERSION:
            reason = f"a newer release published {cluster_id} in format {marker.version}. Upgrade service-exporter."
            yield Verdict("format", "stop", reason, tuple(key))
        if marker.stack and self.stack.name and marker.stack != self.stack.name:
            reason = (
                f"clusterId {cluster_id} is published by the stack {marker.stack}, and this is {self.stack.name}. "
                "Give each stack its own clusterId."
            )
            yield self.verdict("stack", "stop", reason, [marker.stack, self.stack.name], key)
        if marker.cluster_uid and snapshot.live and marker.cluster_uid != snapshot.cluster_uid:
            here = snapshot.cluster_uid or "not readable (grant get on the namespace kube-system)"
            reason = (
                f"clusterId {cluster_id} was published from another cluster: its kube-system UID is "
                f"{marker.cluster_uid}, and this one's is {here}. Check kubernetes:context and KUBECONFIG."
            )
            yield self.verdict("cluster", "stop", reason, [marker.cluster_uid, snapshot.cluster_uid], key)
        if published.leader_locked:
            reason = "kube-service-exporter still holds its leader lock, and would write the same keys. Stop it first."
            yield self.verdict("leader", "stop-up", reason, None, [leader_key(prefix, cluster_id)])

    def last_cluster_id(self, published: Published) -> str:
        """The id that this stack last published under: from its outputs, or else from a marker that names it."""
        cluster_id, by_cluster = self.settings.cluster_id, markers(self.settings.kv_prefix, published)
        if self.stack.outputs or not self.stack.name or cluster_id in by_cluster:
            return str(self.stack.outputs.get("clusterId", cluster_id))
        return next((other for other, marker in by_cluster.items() if marker.stack == self.stack.name), cluster_id)

    def _moved(self, published: Published, entries: Mapping[str, Entry]) -> Iterator[Verdict]:
        """The other guards cannot see the old keys, so the digest covers the keys and nodes that replace them."""
        prefix, cluster_id = self.settings.kv_prefix, self.settings.cluster_id
        now = {"clusterId": cluster_id, "kvPrefix": prefix, "datacenter": self.datacenter}
        last = {name: self.stack.outputs.get(name, value) for name, value in now.items()}
        last["clusterId"] = self.last_cluster_id(published)
        strays = sorted(stray_keys(self.settings, self.stack.keys or ()))
        signs = [f"{name} was {last[name]!r} and is now {now[name]!r}" for name in now if last[name] != now[name]]
        if strays:
            signs.append(f"{len(strays)} keys in the stack's state are of another clusterId or kvPrefix")
        if not signs:
            return
        nodes = entries[key].value if (key := node_list_key(prefix, cluster_id)) in entries else ""
        addresses = nodes.count('"Address"')
        reason = (
            f"{', '.join(signs)}. Every key of this stack would be deleted, and {len(entries)} written anew, with "
            f"{addresses} node addresses. Correct the stack's config."
        )
        yield self.verdict("move", "stop", reason, [last, sorted(entries), nodes], strays if last == now else ())


def stray_keys(settings: Settings, keys: Iterable[str]) -> set[str]:
    """Those of another clusterId or kvPrefix."""
    return {key for key in keys if not belongs_to_cluster(settings.kv_prefix, settings.cluster_id, key)}


def approval_command(digests: Sequence[str], stack: StackState) -> str:
    if stack.approve_with:
        return f"{stack.approve_with.rstrip()} {','.join(digests)}"
    selection = f" --stack {shlex.quote(stack.name.rpartition('/')[2])}" if stack.name else ""
    return f"EXPORTER_APPROVE={','.join(digests)} {stack.rerun or f'pulumi up{selection}'}"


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
        return {(str(node["Name"]), str(node["Address"])) for node in json.loads(entry.value if entry else "[]")}
    except (ValueError, TypeError, KeyError, RecursionError):
        return set()
