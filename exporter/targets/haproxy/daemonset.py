"""Runs a balancer's agent inside the cluster."""

from typing import Any

from exporter.consul.connection import ConsulConnection
from exporter.model.settings import InCluster, Settings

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
        "volumes": [{"name": "state", "emptyDir": state}, *({"name": each} | volumes[each] for each in volumes)],
    }
    if wanted.tolerations:
        pod["tolerations"] = [each.model_dump(by_alias=True, exclude_none=True) for each in wanted.tolerations]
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
        "command": [_unexpanded(each) for each in _command(name, kv_prefix, wanted)],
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
                "add": ["NET_BIND_SERVICE", *(["NET_ADMIN", "NET_RAW"] if wanted.interface else [])],
            },
        },
        "volumeMounts": [
            {"name": "state", "mountPath": "/tmp"},  # holds the agent's default folder
            *({"name": each, "mountPath": f"{_MOUNTS}/{each}", "readOnly": True} for each in volumes),
        ],
    }


def _command(name: str, kv_prefix: str, wanted: InCluster) -> list[str]:
    command = ["service-exporter", "agent", "--balancer", name, "--kv-prefix", kv_prefix]
    command += ["--listen", f"0.0.0.0:{wanted.status_port}"]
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
    if wanted.templates_config_map:
        volumes["templates"] = {"configMap": {"name": wanted.templates_config_map}}
    return volumes


def _unexpanded(text: str) -> str:
    """The kubelet expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$")
