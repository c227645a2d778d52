"""The guards: changes that need a person's approval, each tied to a digest of exactly that change."""

import hashlib
import json
import shlex
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from exporter.model.keys import belongs_to_cluster, leader_key, marker_key, node_list_key
from exporter.model.objects import Snapshot
from exporter.model.published import Entry, Published, StackState
from exporter.model.settings import Settings
from exporter.plan.guards.losses import Deletions
from exporter.plan.guards.marker import VERSION, Marker, markers
from exporter.plan.result import Verdict

FEW_OBJECTS = 3


def digest(guard: str, *subject: Any) -> str:
    return f"{guard}-{hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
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
        total = max(1, total + sum(each not in also_published for each in recent - deletions.published))
        limit = self.settings.max_delete_percent
        if going >= total >= 2:
            measure = f"all {going} published objects"
        elif going > FEW_OBJECTS and going * 100 > limit * total:
            measure = f"{going} of {total} published objects ({going / total:.0%}, over maxDeletePercent {limit:g})"
        else:
            return None
        return f"{measure}, counting {earlier} that went shortly before," if earlier else measure

    def deletions(self, deletions: Deletions, total: int, recent: frozenset[int]) -> Iterator[Verdict]:
        """For deletions that are all losses, and are all held as they are."""
        if measure := self.too_many(deletions, total, recent):
            reason = f"{len(deletions.values)} keys of {measure} would be deleted."
            yield self.verdict("delete", "hold", reason, deletions.values, list(deletions.values))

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
        found = markers(prefix, published)
        marker = found.get(cluster_id) or found.get(self.last_cluster_id(published), Marker())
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
        cluster_id, found = self.settings.cluster_id, markers(self.settings.kv_prefix, published)
        if self.stack.outputs or not self.stack.name or cluster_id in found:
            return str(self.stack.outputs.get("clusterId", cluster_id))
        return next((other for other, marker in found.items() if marker.stack == self.stack.name), cluster_id)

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
