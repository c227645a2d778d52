"""Services and Nodes as large as a real cluster's. The API server adds their managed fields."""

import hashlib
import json

from tests.builders import node, service

IMAGES = 50  # the most that a kubelet reports
NAMESPACES = 50
_STAMP = "2030-01-01T00:00:00Z"


def _hex(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def bench_service(number):
    name = f"app-{number}"
    labels = {f"app.kubernetes.io/{key}": name for key in ("name", "instance", "part-of")}
    annotations = {"load-balancer-dns-name": f"{name}.example", "load-balancer-class": "internal"}
    body = service(f"team-{number % NAMESPACES}/{name}", 20000 + number, annotations, selector=labels)
    body["metadata"]["labels"] = labels
    body["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"] = json.dumps(body)
    return body


def bench_node(number):
    name, zone = f"worker-{number}", f"zone-{number % 3}"
    labels = {
        "kubernetes.io/hostname": name,
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/os": "linux",
        "node.kubernetes.io/instance-type": "general-16",
        "topology.kubernetes.io/region": "region-1",
        "topology.kubernetes.io/zone": zone,
    } | {f"example.com/feature-{each}": "true" for each in range(8)}
    annotations = {
        "node.alpha.kubernetes.io/ttl": "0",
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    }
    address = f"127.1.{number // 250}.{number % 250 + 1}"
    body = node(name, address, labels=labels, annotations=annotations, providerID=f"example://{zone}/{name}")
    resources = {"cpu": "16", "memory": "65842000Ki", "pods": "110", "ephemeral-storage": "209702892Ki"}
    times = {"lastHeartbeatTime": _STAMP, "lastTransitionTime": _STAMP}
    kinds = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable", "Ready")
    repositories = [f"registry.example/team-{each}/service-{(number + each) % 400}" for each in range(IMAGES)]
    body["status"] |= {
        "capacity": resources,
        "allocatable": resources,
        "conditions": [
            {"type": kind, "status": str(kind == "Ready"), "reason": f"Kubelet{kind}", "message": "as reported"} | times
            for kind in kinds
        ],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "nodeInfo": {key: _hex(number, key)[:32] for key in ("machineID", "systemUUID", "bootID")}
        | {"kernelVersion": "6.1.0", "osImage": "Debian 12", "kubeletVersion": "v1.34.3", "architecture": "amd64"},
        "images": [
            {"names": [f"{each}@sha256:{_hex(each)}", f"{each}:v1.{at}.0"], "sizeBytes": 90_000_000 + at}
            for at, each in enumerate(repositories)
        ],
    }
    return body
