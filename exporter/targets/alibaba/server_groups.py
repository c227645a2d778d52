"""An NLB's server groups, and their servers."""

import re
from collections.abc import Iterator
from typing import Any

from exporter.model.resources import Resource
from exporter.model.routes import Backend
from exporter.targets.alibaba.alibaba_options import AlibabaOptions
from exporter.targets.cloud.assembly import Assembly, digest
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.members import servers_of, some_of, usable_check

SERVER_GROUP = "alicloud:nlb/serverGroup:ServerGroup"
ATTACHMENT = "alicloud:nlb/serverGroupServerAttachment:ServerGroupServerAttachment"

CHECK_PATHS = re.compile(r"[-A-Za-z0-9/.%?#&=_;~!()*\[\]@$^:',+]{1,80}")
_CHECK_DOMAIN = re.compile(r"[-a-z0-9.]{1,80}")
_PROVIDER_ID = re.compile(r"(alicloud://)?[-a-z0-9]+\.(?P<instance>i-[a-z0-9]+)")
_MOST_WEIGHT = 100


def add_server_group(branch: Branch, transport: str, assembly: Assembly) -> tuple[Resource, list[Resource]]:
    """The group, and an attachment for each server."""
    options: AlibabaOptions = assembly.plan.options
    backend = branch.backend
    fixed = {"vpcId": options.vpc_id, "protocol": transport, "serverGroupType": "Ip" if backend.pods else "Instance"}
    # A change of these needs another group. Under a new name, it is filled before the listener moves to it.
    name = f"{branch.name}/{digest(fixed, length=6)}"
    inputs = {
        "serverGroupName": assembly.cloud_name(name, 128),
        "resourceGroupId": options.resource_group_id,
        "scheduler": "Sch" if backend.affinity else "Wrr",
        "preserveClientIpEnabled": not backend.pods,
        "connectionDrainEnabled": True,
        "connectionDrainTimeout": 30,
        "healthCheck": _health_check(backend, transport),
    }
    group = assembly.add(SERVER_GROUP, name, fixed | inputs)
    return group, [
        assembly.add(ATTACHMENT, f"{name}/{each['serverId']}/{each['port']}", {"serverGroupId": group.output()} | each)
        for each in _servers(branch, assembly)
    ]


def _servers(branch: Branch, assembly: Assembly) -> Iterator[dict[str, Any]]:
    backend, left_out = branch.backend, []
    servers = servers_of(backend, assembly.plan, _MOST_WEIGHT, "IPv4")
    for server in servers:
        found = _PROVIDER_ID.fullmatch(server.provider_id)
        # A node that holds pods weighs as many as it holds.
        sized = {
            "port": server.port,
            "weight": server.weight if backend.endpoints and not backend.pods else _MOST_WEIGHT,
        }
        if backend.pods and ":" not in server.address:
            yield {"serverType": "Ip", "serverId": server.address, "serverIp": server.address} | sized
        elif found and not backend.pods:
            yield {"serverType": "Ecs", "serverId": found["instance"]} | sized
        else:
            left_out.append(server.label)
    if left_out:
        report = assembly.findings.warn if len(left_out) < len(servers) else assembly.findings.error
        needs = "an IPv4 address" if backend.pods else "a providerID such as eu-central-1.i-gw8abc"
        report(branch.route.object, f"{backend.service} gets no traffic at {some_of(left_out)}: an NLB needs {needs}")


def _health_check(backend: Backend, transport: str) -> dict[str, Any]:
    """The provider keeps the last value of whatever is left out, so the port is always given."""
    check = usable_check(backend.check, CHECK_PATHS)
    inputs: dict[str, Any] = {
        "healthCheckEnabled": True,
        "healthCheckType": "HTTP" if check.path else "TCP" if check.port else transport,
        "healthCheckConnectPort": check.port or 0,
        "healthCheckInterval": min(max(check.interval or 5, 5), 50),
        "healthCheckConnectTimeout": min(check.timeout or 3, 300),
        "healthyThreshold": 2,
        "unhealthyThreshold": 3,
    }
    if check.path:
        inputs |= {"healthCheckUrl": check.path, "httpCheckMethod": "GET"}
        inputs["healthCheckHttpCodes"] = ["http_2xx", "http_3xx"]
        inputs["healthCheckDomain"] = check.host if _CHECK_DOMAIN.fullmatch(check.host or "") else "$SERVER_IP"
    return inputs
