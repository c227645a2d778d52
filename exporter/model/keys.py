"""The layout of keys under the prefix, and the names that derive from them. All of it is a stored format."""

import hashlib
from functools import lru_cache

from exporter.model.balancer_keys import parse_key
from exporter.model.go_json import survives_composing

MAX_VALUE_BYTES = 512 * 1024
MAX_KEY_BYTES = 2048


def service_key(kv_prefix: str, cluster_id: str, rendered: str) -> str:
    return f"{kv_prefix}/services/{rendered}/clusters/{cluster_id}"


def node_list_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/nodes/{cluster_id}"


def marker_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/clusters/{cluster_id}"


def leader_key(kv_prefix: str, cluster_id: str) -> str:
    """The lock that kube-service-exporter's leader holds."""
    return f"{kv_prefix}/leadership/{cluster_id}-leader"


def watch_lock_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/leadership/{cluster_id}-watch"


def watch_approval_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/leadership/{cluster_id}-watch-approve"


def is_service_key(kv_prefix: str, cluster_id: str, key: str) -> bool:
    start, end = f"{kv_prefix}/services/", f"/clusters/{cluster_id}"
    return key.startswith(start) and key.endswith(end) and len(key) > len(start) + len(end)


def belongs_to_cluster(kv_prefix: str, cluster_id: str, key: str) -> bool:
    if is_service_key(kv_prefix, cluster_id, key):
        return True
    if parsed := parse_key(kv_prefix, key):
        return parsed.cluster == cluster_id
    return key in (node_list_key(kv_prefix, cluster_id), marker_key(kv_prefix, cluster_id))


def cluster_owner(cluster_id: str) -> str:
    return f"Cluster/{cluster_id}"


@lru_cache(maxsize=65536)
def owner_flags(owner: str) -> int:
    """48 bits survive the doubles that Pulumi passes numbers in."""
    return int.from_bytes(hashlib.sha256(owner.encode()).digest()[:6], "big")


def resource_name(key: str) -> str:
    """A `*` in a URN would be a glob in `--target`."""
    return key.replace("%", "%25").replace("*", "%2A")


def key_problem(key: str) -> str | None:
    """Why Consul or its provider would refuse or alter this key."""
    if not key.isprintable():
        character = next(each for each in key if not each.isprintable())
        return f"it holds the control or invisible character U+{ord(character):04X}"
    for segment in key.split("/"):
        if segment in ("", ".", ".."):
            return f"it has {f'a {segment!r}' if segment else 'an empty'} path segment"
    if len(key.encode()) > MAX_KEY_BYTES:
        return f"it is longer than {MAX_KEY_BYTES} bytes"
    if not survives_composing(key):
        return "it is not in Unicode's composed form (NFC)"
    return None


def size_problem(value: str) -> str | None:
    size = len(value.encode())
    return f"is {size} bytes, over Consul's limit of {MAX_VALUE_BYTES} (512 KiB)" if size > MAX_VALUE_BYTES else None
