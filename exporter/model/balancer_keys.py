"""Where the model is stored in Consul."""

import hashlib
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BalancerKey:
    balancer: str
    cluster: str
    part: Literal["config", "groups", "routes"]
    name: str  # a group's name, or a route's kind/namespace/name


def balancer_prefix(kv_prefix: str, balancer: str) -> str:
    return f"{kv_prefix}/balancers/{balancer}/"


def config_key(kv_prefix: str, balancer: str, cluster: str) -> str:
    return f"{balancer_prefix(kv_prefix, balancer)}{cluster}/config"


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
