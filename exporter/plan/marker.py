"""The key `clusters/<clusterId>`: who publishes a cluster, and in which format."""

import json
from dataclasses import dataclass

from exporter.plan.keys import marker_key
from exporter.plan.published import Published, json_object

VERSION = 1


@dataclass(frozen=True)
class Marker:
    version: int = VERSION
    stack: str | None = None
    cluster_uid: str | None = None
    weight: int = 100

    @property
    def value(self) -> str:
        fields = {"version": self.version, "stack": self.stack, "clusterUid": self.cluster_uid, "weight": self.weight}
        return json.dumps({name: value for name, value in fields.items() if value is not None}, separators=(",", ":"))


def markers(kv_prefix: str, published: Published) -> dict[str, Marker]:
    """By cluster id. Junk reads as a marker that says nothing, so that a run repairs it."""
    folder = marker_key(kv_prefix, "")
    found = {}
    for key in sorted(key for key in published.entries if key.startswith(folder)):
        fields = json_object(published.entries[key].value)
        version, stack, uid = (fields.get(name) for name in ("version", "stack", "clusterUid"))
        found[key.removeprefix(folder)] = Marker(
            version if isinstance(version, int) else VERSION,
            stack if isinstance(stack, str) else None,
            uid if isinstance(uid, str) else None,
        )
    return found
