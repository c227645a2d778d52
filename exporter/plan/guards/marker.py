"""The key `clusters/<clusterId>`: who publishes a cluster, and in which format."""

import json
from dataclasses import dataclass

from exporter.model.keys import cluster_owner, marker_key
from exporter.model.published import Entry, Published, json_object, owned
from exporter.model.settings import Settings

VERSION = 1
_MOST_OBJECTS = 1_000_000  # more is junk
_MOST_GONE = 1000  # so that the longest names still fit in a value


@dataclass(frozen=True)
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

    def entry(self, settings: Settings) -> dict[str, Entry]:
        fields: dict[str, object] = {"version": self.version, "stack": self.stack, "clusterUid": self.cluster_uid}
        fields |= {"weight": self.weight, "heldOf": self.held_of, "givenUp": self.given_up or None}
        fields |= {"namespaces": self.namespaces or None, "gone": self.gone[:_MOST_GONE] or None}
        value = json.dumps({name: each for name, each in fields.items() if each is not None}, separators=(",", ":"))
        return {marker_key(settings.kv_prefix, settings.cluster_id): owned(value, cluster_owner(settings.cluster_id))}


def markers(kv_prefix: str, published: Published) -> dict[str, Marker]:
    """By cluster id. Junk reads as a marker that says nothing, so that a run repairs it."""
    folder = marker_key(kv_prefix, "")
    found = {}
    for key in sorted(key for key in published.entries if key.startswith(folder)):
        fields = json_object(published.entries[key].value)
        version, stack, uid, held_of = (fields.get(name) for name in ("version", "stack", "clusterUid", "heldOf"))
        given_up = fields.get("givenUp")
        found[key.removeprefix(folder)] = Marker(
            version if isinstance(version, int) else VERSION,
            stack if isinstance(stack, str) else None,
            uid if isinstance(uid, str) else None,
            held_of=held_of if isinstance(held_of, int) and held_of > 0 else None,
            given_up=given_up if isinstance(given_up, int) and 0 < given_up < _MOST_OBJECTS else 0,
            namespaces=_names(fields.get("namespaces")),
            gone=_names(fields.get("gone")),
        )
    return found


def _names(value: object) -> tuple[str, ...]:
    return tuple(map(str, value)) if isinstance(value, list) else ()
