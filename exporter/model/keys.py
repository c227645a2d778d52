"""The layout of keys under the prefix, and the names that derive from them."""

import hashlib
from functools import lru_cache
from typing import Literal

from exporter.frozen import frozen
from exporter.model.go_formats import survives_composing


@frozen
class BalancerKey:
    balancer: str
    cluster: str
    part: Literal["config", "groups", "routes"]
    name: str  # a group's name, or a route's kind/namespace/name


def balancer_prefix(kv_prefix: str, balancer: str) -> str:
    return f"{kv_prefix}/balancers/{balancer}/"


def config_key(kv_prefix: str, balancer: str, cluster: str) -> str:
    return f"{balancer_prefix(kv_prefix, balancer)}{cluster}/config"


def drain_key(kv_prefix: str, balancer: str, cluster: str) -> str:
    """It is no part of the model, and does not count as the cluster's, so every run leaves it alone."""
    return f"{balancer_prefix(kv_prefix, balancer)}{cluster}/drain"


def group_name(selector: str, ready_only: bool) -> str:
    base = "ready" if ready_only else "all"
    return f"{base}-{hashlib.sha256(selector.encode()).hexdigest()[:12]}" if selector else base


def group_key(kv_prefix: str, balancer: str, cluster: str, group: str) -> str:
    return f"{balancer_prefix(kv_prefix, balancer)}{cluster}/groups/{group}"


def route_key(kv_prefix: str, balancer: str, cluster: str, kind: str, namespace: str, name: str) -> str:
    return f"{balancer_prefix(kv_prefix, balancer)}{cluster}/routes/{kind.lower()}/{namespace}/{name}"


def parse_key(kv_prefix: str, key: str) -> BalancerKey | None:
    """None for a key that is not part of the model."""
    root = f"{kv_prefix}/balancers/"
    if not key.startswith(root):
        return None
    match key.removeprefix(root).split("/"):
        case [balancer, cluster, "config"]:
            return BalancerKey(balancer, cluster, "config", "")
        case [balancer, cluster, "groups", group] if group:
            return BalancerKey(balancer, cluster, "groups", group)
        case [balancer, cluster, "routes", kind, namespace, name] if name:
            return BalancerKey(balancer, cluster, "routes", f"{kind}/{namespace}/{name}")
    return None


MAX_VALUE_BYTES = 512 * 1024
MAX_KEY_BYTES = 2048
OWNER_META = "service-exporter-owner"  # does for an instance in the catalog what the flags do for a key


def service_key(kv_prefix: str, cluster_id: str, rendered: str) -> str:
    return f"{kv_prefix}/services/{rendered}/clusters/{cluster_id}"


def node_list_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/nodes/{cluster_id}"


def node_in_catalog(cluster_id: str) -> str:
    return f"service-exporter-{cluster_id}"


def marker_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/clusters/{cluster_id}"


def leader_key(kv_prefix: str, cluster_id: str) -> str:
    """The lock that kube-service-exporter's leader holds."""
    return f"{kv_prefix}/leadership/{cluster_id}-leader"


def watch_lock_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/leadership/{cluster_id}-watch"


def watch_approval_key(kv_prefix: str, cluster_id: str) -> str:
    return f"{kv_prefix}/leadership/{cluster_id}-watch-approve"


def agents_prefix(kv_prefix: str, balancer: str = "") -> str:
    """Of the keys in which a balancer's agents report back, or every balancer's. Agents do not follow it."""
    return f"{kv_prefix}/agents/{balancer}{'/' if balancer else ''}"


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


def may_name_an_owner(flags: int) -> bool:
    """Other programs leave a key's flags at 0, or use small numbers or all 64 bits."""
    return 2**24 <= flags < 2**48


def resource_name(key: str) -> str:
    """A `*` in a URN would be a glob in `--target`."""
    return key.replace("%", "%25").replace("*", "%2A")


def key_problem(key: str) -> str | None:
    """Why Consul or its provider would refuse or alter this key."""
    if not key.isprintable():
        character = next(char for char in key if not char.isprintable())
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
