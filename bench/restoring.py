"""Fills a large cluster as the restore of a backup does, through etcd.

The API server counts all its addresses for each Service that it creates, so 50,000 would take it about an hour.
"""

import base64
import copy
import json
import uuid
from ipaddress import IPv4Address

import urllib3

from bench.objects import NODE_PORTS, application
from tests.sandbox.network import send
from tests.waiting import wait_for

MOST_CREATED = 5000
_FOLDERS = {"Service": "services/specs", "Pod": "pods", "EndpointSlice": "endpointslices", "Ingress": "ingress"}
_SHAPES = 10  # as `application` has
_PER_TRANSACTION = 128  # etcd's limit


def restore(kube, numbers):
    """Each object gets what the API server has added to a created one of the same shape."""
    if not numbers:
        return
    models = [[_read_back(kube, body) for body in application(shape)] for shape in range(_SHAPES)]
    addresses = kube.request("GET", "/apis/networking.k8s.io/v1/ipaddresses")["items"]
    taken = {held["metadata"]["name"] for held in addresses}
    free = (address for at in range(256, 65535) if (address := str(IPv4Address("10.96.0.0") + at)) not in taken)
    puts = []
    for number in numbers:
        for body, model in zip(application(number), models[number % _SHAPES], strict=True):
            stored = _like(model, body)
            namespace, name = (stored["metadata"][field] for field in ("namespace", "name"))
            if body["kind"] == "Service":
                address = next(free)
                stored["spec"] |= {"clusterIP": address, "clusterIPs": [address]}
                puts.append(_put(f"ipaddresses/{address}", _held(address, namespace, name)))
            puts.append(_put(f"{_FOLDERS[body['kind']]}/{namespace}/{name}", stored))
    puts.insert(0, _put("ranges/servicenodeports", _node_ports(range(numbers.stop))))
    pool = urllib3.PoolManager()
    for start in range(0, len(puts), _PER_TRANSACTION):
        send(pool, "POST", f"{kube.etcd_url}/v3/kv/txn", {"success": puts[start : start + _PER_TRANSACTION]}, {})
    wait_for(lambda: _read_back(kube, body), 120)


def _read_back(kube, body):
    return kube.get(body["kind"], body["metadata"]["name"], body["metadata"]["namespace"])


def _like(model, body):
    """Defaults need no copying, since the API server applies them to what it reads from etcd."""
    stored = copy.deepcopy(body) | {"apiVersion": model["apiVersion"]}
    added = {field: value for field, value in model["metadata"].items() if field != "resourceVersion"}
    stored["metadata"] = added | body["metadata"] | {"uid": str(uuid.uuid4())}
    if "spec" in model:
        stored["spec"] = model["spec"] | body["spec"]
    return stored


def _held(address, namespace, name):
    """Without it, the API server would be busy repairing its list of addresses."""
    labels = {"ipaddress.kubernetes.io/ip-family": "IPv4", "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io"}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": address, "uid": str(uuid.uuid4()), "labels": labels},
        "spec": {"parentRef": {"resource": "services", "namespace": namespace, "name": name}},
    }


def _node_ports(numbers):
    """The same for its bitmap of node ports."""
    services = (body for number in numbers for body in application(number) if body["kind"] == "Service")
    used = {port["nodePort"] for body in services for port in body["spec"]["ports"] if port.get("nodePort")}
    first, last = map(int, NODE_PORTS.split("-"))
    bitmap = sum(1 << (port - first) for port in used).to_bytes((last - first) // 8 + 1)
    return {
        "apiVersion": "v1",
        "kind": "RangeAllocation",
        "range": NODE_PORTS,
        "data": base64.b64encode(bitmap).decode(),
    }


def _put(path, body):
    key, value = (base64.b64encode(text.encode()).decode() for text in (f"/registry/{path}", json.dumps(body)))
    return {"requestPut": {"key": key, "value": value}}
