"""HAProxy as a target. Its agents follow Consul, so its only resource is a DaemonSet that runs them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from exporter.consul.client import ConsulConnection
from exporter.frozen import frozen
from exporter.haproxy.backends import limit_within_budget
from exporter.model.features import Feature, Support
from exporter.model.findings import Finding
from exporter.model.resources import Resource
from exporter.model.route import Backend, BalancerConfig, Group, Route
from exporter.model.settings import InCluster, Settings
from exporter.model.targets import BalancerPlan, Built, Review, Target

# The resident memory of an idle HAProxy, for each thing in its files. The benchmark's `haproxy` measures the totals.
_BASE_BYTES = 40 << 20
_SERVER_BYTES = 6_000
_BACKEND_BYTES = 14_000
_FRONTEND_BYTES = 12_000
_CERTIFICATE_BYTES = 40_000
_ENTRY_BYTES = 1_000


@frozen
class BalancerSize:
    rules: int
    backends: int
    servers: int
    local_servers: int  # those of backends with the Local policy, which cannot do with a choice of nodes
    node_limit: int | None  # the most nodes that a backend gets without `maxBackends`, if it is fewer than all
    memory_bytes: int


def _estimate_size(routes: Iterable[Route], groups: Mapping[str, Group], config: BalancerConfig) -> BalancerSize:
    rules = frontends = certificates = ranges = 0
    backends: dict[object, Backend] = {}
    for route in routes:
        rules += sum(len(listener.rules) for listener in route.listeners)
        frontends += sum(listener.port is not None for listener in route.listeners)
        certificates += len(route.certificates)
        ranges += len(route.source_ranges) + len(route.denied_ranges)
        backends.update(_backends(route))

    free: Counter[int] = Counter()
    fixed = local = 0
    for backend in backends.values():
        nodes = len(groups[backend.group].nodes) if backend.group and backend.group in groups else 0
        if not backend.group:
            fixed += len(backend.endpoints)
        elif backend.all_nodes:
            local += nodes
        elif config.max_backends:
            fixed += min(nodes, config.max_backends)
        else:
            free[nodes] += 1
    limit = limit_within_budget(free)
    servers = fixed + local + sum(min(nodes, limit or nodes) * count for nodes, count in free.items())
    memory = _BASE_BYTES + servers * _SERVER_BYTES + len(backends) * _BACKEND_BYTES + frontends * _FRONTEND_BYTES
    memory += certificates * _CERTIFICATE_BYTES + (rules + ranges) * _ENTRY_BYTES
    return BalancerSize(rules, len(backends), servers, local, limit, memory)


def _backends(route: Route) -> Iterator[tuple[object, Backend]]:
    """Each with a key that is equal where HAProxy's backend is likely to be shared."""
    shared = route.kind == "Ingress" and not route.attributes
    user = (route.namespace, hash((route.source_ranges, route.denied_ranges))) if shared else route.object
    for name, backend in route.backends.items():
        yield (user, name, backend.read_timeout, backend.connect_timeout, backend.cookie), backend


_MOUNTS = "/etc/service-exporter"


def agent_manifests(name: str, settings: Settings, consul: ConsulConnection) -> list[dict[str, Any]]:
    """Empty unless this cluster runs the balancer. No credential of `consul` goes into them."""
    wanted = settings.in_cluster_balancers.get(name)
    if wanted is None:
        return []
    labels = {"app.kubernetes.io/name": "service-exporter-agent", "app.kubernetes.io/instance": name}
    volumes = _volumes(wanted)
    # The agent's folder then holds unsealed keys, which should not reach the node's disk.
    state = {"medium": "Memory"} if wanted.private_key_secret else {}
    pod: dict[str, Any] = {
        "hostNetwork": True,
        "dnsPolicy": "ClusterFirstWithHostNet",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "nodeSelector": {"kubernetes.io/os": "linux"} | wanted.node_selector,
        "containers": [_container(name, settings.kv_prefix, wanted, consul, list(volumes))],
        "volumes": [{"name": "state", "emptyDir": state}, *({"name": volume} | volumes[volume] for volume in volumes)],
    }
    if wanted.tolerations:
        pod["tolerations"] = [
            toleration.model_dump(by_alias=True, exclude_none=True) for toleration in wanted.tolerations
        ]
    return [
        {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": f"service-exporter-agent-{name}", "namespace": wanted.namespace, "labels": labels},
            "spec": {
                "selector": {"matchLabels": dict(labels)},
                # The new pod must be able to take over before the next one stops.
                "minReadySeconds": 10,
                "template": {"metadata": {"labels": dict(labels)}, "spec": pod},
            },
        }
    ]


def _container(
    name: str, kv_prefix: str, wanted: InCluster, consul: ConsulConnection, volumes: list[str]
) -> dict[str, Any]:
    port = wanted.status_port
    return {
        "name": "agent",
        "image": wanted.image,
        "command": [_unexpanded(word) for word in _command(name, kv_prefix, wanted)],
        "env": _environment(wanted, consul),
        "ports": [{"name": "status", "containerPort": port, "hostPort": port, "protocol": "TCP"}],
        "readinessProbe": {"httpGet": {"host": "127.0.0.1", "port": port, "path": "/healthz"}, "periodSeconds": 5},
        # Not /healthz: a restart does not help an agent that is waiting for Consul.
        "livenessProbe": {"tcpSocket": {"host": "127.0.0.1", "port": port}, "failureThreshold": 6},
        "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}},
        "securityContext": {
            # Kubernetes gives added capabilities to user 0 only.
            "runAsUser": 0,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "seccompProfile": {"type": "RuntimeDefault"},
            "capabilities": {
                "drop": ["ALL"],
                "add": ["NET_BIND_SERVICE", *(["NET_ADMIN", "NET_RAW"] if wanted.interface or wanted.bgp else [])],
            },
        },
        "volumeMounts": [
            {"name": "state", "mountPath": "/tmp"},  # with a read-only home, the agent's folder is here
            *({"name": volume, "mountPath": f"{_MOUNTS}/{volume}", "readOnly": True} for volume in volumes),
        ],
    }


def _command(name: str, kv_prefix: str, wanted: InCluster) -> list[str]:
    command = ["service-exporter", "agent", "--balancer", name, "--kv-prefix", kv_prefix]
    command += ["--listen", f"0.0.0.0:{wanted.status_port}"]
    if wanted.public_status:
        command += ["--public-status"]
    if wanted.certificates_secret:
        command += ["--certificates", f"{_MOUNTS}/certificates"]
    if wanted.private_key_secret:
        command += ["--private-key", f"{_MOUNTS}/private-keys"]
    if wanted.access_log:
        command += ["--access-log", "-"]
    if wanted.templates_config_map:
        command += ["--templates", f"{_MOUNTS}/templates"]
    if wanted.interface:
        command += ["--interface", wanted.interface, "--router-id", str(wanted.router_id)]
        for peer in wanted.peers:
            command += ["--peer", peer]
    if bgp := wanted.bgp:
        command += ["--bgp-asn", str(bgp.asn)]
        for router in bgp.peers:
            command += ["--bgp-peer", f"{router.address},{router.asn}"]
        if bgp.password_secret:
            command += ["--bgp-password-file", f"{_MOUNTS}/bgp/password"]
        if bgp.bfd:
            command += ["--bfd"]
    return command


def _environment(wanted: InCluster, consul: ConsulConnection) -> list[dict[str, Any]]:
    tls = f"{_MOUNTS}/consul" if wanted.consul_tls_secret else ""
    client = tls if wanted.consul_client_certificate else ""
    address = wanted.consul_address or consul.url
    values = {
        "CONSUL_HTTP_ADDR": address if "://" in address else f"{consul.url.partition('://')[0]}://{address}",
        "CONSUL_DATACENTER": consul.datacenter,
        "CONSUL_NAMESPACE": consul.namespace,
        "CONSUL_PARTITION": consul.partition,
        "CONSUL_TLS_SERVER_NAME": consul.server_name,
        "CONSUL_HTTP_SSL_VERIFY": "" if consul.verify else "false",
        "CONSUL_CACERT": tls and f"{tls}/ca.crt",
        "CONSUL_CLIENT_CERT": client and f"{client}/tls.crt",
        "CONSUL_CLIENT_KEY": client and f"{client}/tls.key",
    }
    variables: list[dict[str, Any]] = [
        {"name": name, "value": _unexpanded(value)} for name, value in values.items() if value
    ]
    if wanted.token_secret:
        reference = {"name": wanted.token_secret, "key": wanted.token_secret_key}
        variables.append({"name": "CONSUL_HTTP_TOKEN", "valueFrom": {"secretKeyRef": reference}})
    return variables


def _volumes(wanted: InCluster) -> dict[str, dict[str, Any]]:
    volumes: dict[str, dict[str, Any]] = {}
    if wanted.consul_tls_secret:
        volumes["consul"] = {"secret": {"secretName": wanted.consul_tls_secret, "defaultMode": 0o400}}
    if wanted.certificates_secret:
        # Plain HTTP must not wait for certificates.
        volumes["certificates"] = {
            "secret": {"secretName": wanted.certificates_secret, "defaultMode": 0o400, "optional": True}
        }
    if wanted.private_key_secret:
        volumes["private-keys"] = {"secret": {"secretName": wanted.private_key_secret, "defaultMode": 0o400}}
    if wanted.bgp and wanted.bgp.password_secret:
        entries = [{"key": "password", "path": "password"}]
        volumes["bgp"] = {"secret": {"secretName": wanted.bgp.password_secret, "defaultMode": 0o400, "items": entries}}
    if wanted.templates_config_map:
        volumes["templates"] = {"configMap": {"name": wanted.templates_config_map}}
    return volumes


def _unexpanded(text: str) -> str:
    """The kubelet expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")


_MIB = 1 << 20
# Three quarters of the 1 GiB that a balancer is meant to stay under. Connections and reloads need more.
_LARGE_BYTES = 768 * _MIB


class HAProxy(Target):
    name = "haproxy"
    support = Support(transports=frozenset({"TCP", "UDP"}), features=frozenset(Feature), trusts_proxies=True)

    def build(self, balancer: BalancerPlan) -> Built:
        if balancer.name not in balancer.settings.in_cluster_balancers:
            return Built()
        return Built(tuple(map(_daemon_set, agent_manifests(balancer.name, balancer.settings, balancer.consul()))))

    def review(self, balancer: BalancerPlan) -> Review:
        size = _estimate_size(balancer.routes, balancer.groups, balancer.config)
        figures = {"rules": size.rules, "backends": size.backends, "servers": size.servers}
        summary = f"{', '.join(f'{count:,} {name}' for name, count in figures.items())}, {_memory(size)}"
        if size.node_limit:
            summary += f", at most {size.node_limit} nodes for each backend"
        large = size.memory_bytes > _LARGE_BYTES
        findings = (Finding("warning", f"Balancer/{balancer.name}", _too_large(size)),) if large else ()
        return Review(figures | {"memoryBytes": size.memory_bytes}, summary, findings)


def _memory(size: BalancerSize) -> str:
    return f"about {round(size.memory_bytes / _MIB):,} MiB"


def _too_large(size: BalancerSize) -> str:
    remedy = "lower maxBackends, or move some routes to another balancer"
    if 2 * size.local_servers > size.servers:
        remedy = "most are nodes that are probed for externalTrafficPolicy: Local, so set backends: endpoint-nodes"
    needs = f"HAProxy needs {_memory(size)} for this cluster's {size.servers:,} servers"
    return f"{needs}, and twice that to reload; {remedy}"


def _daemon_set(manifest: dict[str, Any]) -> Resource:
    metadata = manifest["metadata"]
    return Resource("kubernetes:apps/v1:DaemonSet", f"agent/{metadata['namespace']}/{metadata['name']}", manifest)


TARGET = HAProxy()
