"""The least that a stack needs of Kubernetes and of Consul: to preview, and to write."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from exporter.model.balancer_keys import balancer_prefix
from exporter.model.keys import marker_key, node_list_key
from exporter.model.settings import Settings
from exporter.plan.needs import listed_kinds
from exporter.plan.records import catalog
from exporter.sources.ingress import parse_default_backend

Manifest = dict[str, Any]
Rule = dict[str, list[str]]

NAMESPACE = "service-exporter"
_RBAC_GROUP = "rbac.authorization.k8s.io"
_CLUSTER_WIDE = ""
_READ = ("get", "list", "watch")


def account_name(*, write: bool) -> str:
    return "service-exporter" if write else "service-exporter-preview"


def rbac_manifests(settings: Settings, *, write: bool) -> list[Manifest]:
    """A ServiceAccount in NAMESPACE, with its roles and their bindings."""
    name = account_name(write=write)
    rules: dict[str, list[Rule]] = defaultdict(list)
    for namespace, rule in _rules(settings, write):
        if rule not in rules[namespace]:
            rules[namespace].append(rule)
    manifests: list[Manifest] = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name, "namespace": NAMESPACE}},
    ]
    for namespace in sorted(rules):
        kind = "Role" if namespace else "ClusterRole"
        metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
        manifests += [
            {"apiVersion": f"{_RBAC_GROUP}/v1", "kind": kind, "metadata": metadata, "rules": rules[namespace]},
            {
                "apiVersion": f"{_RBAC_GROUP}/v1",
                "kind": f"{kind}Binding",
                "metadata": dict(metadata),
                "roleRef": {"apiGroup": _RBAC_GROUP, "kind": kind, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": NAMESPACE}],
            },
        ]
    return manifests


def consul_policy(settings: Settings, *, write: bool) -> str:
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    rules = [("key_prefix", f"{prefix}/", "read")]
    if write:
        rules += [
            # The cluster's name ends these keys, and an ACL can only match how a key starts.
            ("key_prefix", f"{prefix}/services/", "write"),
            ("key", node_list_key(prefix, cluster_id), "write"),
            ("key", marker_key(prefix, cluster_id), "write"),
        ]
        rules += [("key_prefix", f"{balancer_prefix(prefix, b)}{cluster_id}/", "write") for b in settings.balancers]
    if settings.catalog:
        access = "write" if write else "read"
        # Tenants' annotations decide how a service's name starts.
        rules += [("node", catalog.node_name(cluster_id), access), ("service_prefix", "", access)]
    return _hcl(rules)


def agent_policy(kv_prefix: str, balancer: str) -> str:
    return _hcl([("key_prefix", balancer_prefix(kv_prefix, balancer), "read")])


def _hcl(rules: Sequence[tuple[str, str, str]]) -> str:
    return "".join(
        f'{kind} {json.dumps(name, ensure_ascii=False)} {{ policy = "{access}" }}\n' for kind, name, access in rules
    )


def _rules(settings: Settings, write: bool) -> Iterator[tuple[str, Rule]]:
    """Each rule, with the namespace that it is for."""
    yield _CLUSTER_WIDE, _rule("", "nodes", _READ)
    # Its UID tells one cluster from another.
    yield _CLUSTER_WIDE, _rule("", "namespaces", ["get"], "kube-system")
    for namespace in settings.namespaces or [_CLUSTER_WIDE]:
        yield from ((namespace, rule) for rule in _tenant_rules(settings, write))
    for balancer in settings.balancers.values():
        if balancer.default_backend:
            namespace, backend = parse_default_backend(balancer.default_backend)
            if not settings.covers(namespace):
                yield namespace, _rule("", "services", ["get"], backend.service)
                yield namespace, _rule("discovery.k8s.io", "endpointslices", _READ)
                yield namespace, _rule("", "pods", _READ)
    for name, agent in settings.in_cluster_balancers.items():
        yield agent.namespace, _rule("apps", "daemonsets", _READ)
        if write:
            # Server-side apply names the object, so even `create` can be limited to it.
            verbs = ["create", "patch", "delete"]
            yield agent.namespace, _rule("apps", "daemonsets", verbs, f"service-exporter-agent-{name}")


def _tenant_rules(settings: Settings, write: bool) -> Iterator[Rule]:
    kinds = listed_kinds(settings)
    yield _rule("", "services", _READ)
    if settings.balancers:
        yield _rule("discovery.k8s.io", "endpointslices", _READ)
        if write:
            yield _rule("", "services/status", ["patch"])
    if "Ingress" in kinds:
        yield _rule("networking.k8s.io", "ingresses", _READ)
        if write:
            yield _rule("networking.k8s.io", "ingresses/status", ["patch"])
    if "Ingress" in kinds or any(balancer.default_backend for balancer in settings.balancers.values()):
        yield _rule("", "pods", _READ)  # for their readiness probes
    if "ConfigMap" in kinds:
        yield _rule("", "configmaps", [*_READ, "patch"] if write else _READ)


def _rule(group: str, resource: str, verbs: Sequence[str], name: str = "") -> Rule:
    named = {"resourceNames": [name]} if name else {}
    return {"apiGroups": [group], "resources": [resource]} | named | {"verbs": list(verbs)}
