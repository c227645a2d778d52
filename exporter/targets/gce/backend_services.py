"""Backend services, each with its health check, its zones' endpoint groups and its Cloud Armor policy."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from exporter.model.resources import Resource
from exporter.model.routes import Backend, Route
from exporter.targets.cloud.assembly import Assembly, digest
from exporter.targets.cloud.cloud_sites import Branch
from exporter.targets.cloud.members import servers_of, some_of, usable_check
from exporter.targets.gce.gce_options import GceOptions

BACKEND_SERVICE = "gcp:compute/backendService:BackendService"
HEALTH_CHECK = "gcp:compute/healthCheck:HealthCheck"
GROUP = "gcp:compute/networkEndpointGroup:NetworkEndpointGroup"
ENDPOINTS = "gcp:compute/networkEndpointList:NetworkEndpointList"
SECURITY_POLICY = "gcp:compute/securityPolicy:SecurityPolicy"
FIREWALL = "gcp:compute/firewall:Firewall"

SCHEME = "EXTERNAL_MANAGED"
CHECK_PATHS = re.compile(r"[^?\[\]]+")
GOOGLE_RANGES = ("130.211.0.0/22", "35.191.0.0/16")  # of its proxies and health checks
_PROVIDER_ID = re.compile(r"gce://[^/]+/(?P<zone>[a-z][-a-z0-9]*-[a-z0-9]+)/(?P<instance>[a-z][-a-z0-9]{0,62})")
_RANGES_IN_A_RULE = 10
_DEFAULT_PRIORITY = 2**31 - 1
_LONGEST_CHECK = 300


class ServiceMaker:
    def __init__(self, assembly: Assembly, branches: Iterable[Branch]) -> None:
        """`branches` are all that will be asked for. The firewall rule is made for them, before any service."""
        self._assembly = assembly
        self._options: GceOptions = assembly.plan.options
        self._made: dict[str, Resource] = {}
        distinct = {each.name: each for each in branches}
        self._zones = {name: self._endpoints(each) for name, each in distinct.items()}
        self._firewall = self._add_firewall(distinct.values())

    def nowhere(self) -> Resource:
        """A URL map needs a backend service even where it answers by itself."""
        return self._add(BACKEND_SERVICE, "nowhere", {"loadBalancingScheme": SCHEME, "protocol": "HTTP"})

    def of(self, branch: Branch) -> Resource:
        """Cloud Armor guards a whole backend service, so a certificate's challenge needs one of its own."""
        restricted = bool(branch.route.source_ranges or branch.route.denied_ranges)
        name = branch.name + ("/challenge" if restricted and not branch.limits_clients else "")
        if name not in self._made:
            self._made[name] = self._add_service(name, branch)
        return self._made[name]

    def _add(self, type: str, name: str, inputs: dict[str, Any], after: Iterable[Resource] = ()) -> Resource:
        common = {"name": self._assembly.cloud_name(name), "project": self._options.project}
        return self._assembly.add(type, name, common | inputs, after)

    def _endpoints(self, branch: Branch) -> dict[str, list[dict[str, Any]]]:
        by_zone: dict[str, list[dict[str, Any]]] = {}
        left_out = []
        for server in servers_of(branch.backend, self._assembly.plan, 1, "IPv4"):
            found = _PROVIDER_ID.fullmatch(server.provider_id)
            if found and ":" not in server.address:
                endpoint = {"instance": found["instance"], "ipAddress": server.address, "port": server.port}
                by_zone.setdefault(found["zone"], []).append(endpoint)
            else:
                left_out.append(server.label)
        if left_out:
            report = self._assembly.findings.warn if by_zone else self._assembly.findings.error
            report(
                self._assembly.owner_of(branch.route),
                f"{branch.backend.service} gets no traffic at {some_of(left_out)}: a GCE endpoint needs an IPv4 "
                "address, and a node whose providerID is gce://PROJECT/ZONE/INSTANCE; see the balancer's nodeSelector",
            )
        return by_zone

    def _add_firewall(self, branches: Iterable[Branch]) -> list[Resource]:
        """Its name follows its ports, so new ports open before the traffic moves, and old ones close after."""
        ports = set()
        for branch in branches:
            used = {endpoint["port"] for zone in self._zones[branch.name].values() for endpoint in zone}
            ports |= used | ({usable_check(branch.backend.check, CHECK_PATHS).port} if used else set())
        listed = [str(port) for port in sorted(filter(None, ports))]
        if not listed:
            return []
        options = self._options
        inputs = {
            "project": options.network_project or options.project,
            "network": options.network_path,
            "direction": "INGRESS",
            "sourceRanges": GOOGLE_RANGES,
            "targetTags": options.node_tags,
            "allows": [{"protocol": "tcp", "ports": listed}],
        }
        return [self._add(FIREWALL, f"ports/{digest(options.network_path, listed, length=6)}", inputs)]

    def _add_service(self, name: str, branch: Branch) -> Resource:
        backend = branch.backend
        groups = [self._add_group(branch, *zone) for zone in sorted(self._zones[branch.name].items())]
        inputs = {
            "loadBalancingScheme": SCHEME,
            "protocol": _protocol(backend),
            "timeoutSec": backend.read_timeout or 60,
            "connectionDrainingTimeoutSec": 30,
            "healthChecks": self._add(HEALTH_CHECK, branch.name, _health_check(backend)).output("selfLink"),
            # Every endpoint has the same capacity, which is a target and no limit.
            "backends": [
                {"group": group.output("selfLink"), "balancingMode": "RATE", "maxRatePerEndpoint": 100}
                for group, _ in groups
            ],
            "securityPolicy": self._add_policy(branch.route).output("selfLink") if branch.limits_clients else None,
            "tlsSettings": {"sni": backend.sni} if backend.sni else None,
        }
        after = [*self._firewall, *(endpoints for _, endpoints in groups)]
        return self._add(BACKEND_SERVICE, name, inputs | _affinity(backend), after)

    def _add_group(self, branch: Branch, zone: str, endpoints: list[dict[str, Any]]) -> tuple[Resource, Resource]:
        fixed = {"zone": zone, "network": self._options.network_path, "subnetwork": self._options.subnetwork_path(zone)}
        # Nothing of a group can change in place. Pods get their own, which is filled before the nodes' is dropped.
        name = f"{branch.name}/{zone}-{digest(fixed, branch.backend.pods, length=6)}"
        group = self._add(GROUP, name, fixed | {"networkEndpointType": "GCE_VM_IP_PORT"})
        inputs = {"project": self._options.project, "zone": zone, "networkEndpointGroup": group.output("name")}
        return group, self._assembly.add(
            ENDPOINTS, name, inputs | {"networkEndpoints": endpoints}, deleted_with=group.id
        )

    def _add_policy(self, route: Route) -> Resource:
        """Under a new name for other ranges, since the provider would change a policy's rules one by one."""
        lists = [("deny(403)", route.denied_ranges), ("allow", route.source_ranges)]
        chunks = [
            (action, ranges[start : start + _RANGES_IN_A_RULE])
            for action, ranges in lists
            for start in range(0, len(ranges), _RANGES_IN_A_RULE)
        ]
        rules = [_armor_rule(priority, *chunk) for priority, chunk in enumerate(chunks, 1)]
        rules.append(_armor_rule(_DEFAULT_PRIORITY, "deny(403)" if route.source_ranges else "allow", ["*"]))
        name = f"{route.object.lower()}/{digest(lists, length=6)}"
        return self._add(SECURITY_POLICY, name, {"type": "CLOUD_ARMOR", "rules": rules})


def _armor_rule(priority: int, action: str, ranges: Sequence[str]) -> dict[str, Any]:
    match = {"versionedExpr": "SRC_IPS_V1", "config": {"srcIpRanges": ranges}}
    return {"priority": priority, "action": action, "match": match}


def _protocol(backend: Backend) -> str:
    if backend.http2:
        return "HTTP2" if backend.tls else "H2C"
    return "HTTPS" if backend.tls else "HTTP"


def _affinity(backend: Backend) -> dict[str, Any]:
    if cookie := backend.cookie:
        hashed = {"name": cookie.name, "path": "/", "ttl": {"seconds": cookie.max_age} if cookie.max_age else None}
        return {
            "sessionAffinity": "HTTP_COOKIE",
            "localityLbPolicy": "MAGLEV",
            "consistentHash": {"httpCookie": hashed},
        }
    if backend.affinity:
        return {"sessionAffinity": "CLIENT_IP", "localityLbPolicy": "MAGLEV"}
    return {"sessionAffinity": "NONE"}


def _health_check(backend: Backend) -> dict[str, Any]:
    check = usable_check(backend.check, CHECK_PATHS)
    interval = min(check.interval or 5, _LONGEST_CHECK)
    probe: dict[str, Any] = {"portSpecification": "USE_FIXED_PORT" if check.port else "USE_SERVING_PORT"}
    probe |= {"port": check.port, "requestPath": check.path, "host": check.host if check.path else None}
    secure = backend.tls and not check.plain
    kind = "tcp" if not check.path else "http" if not secure else "http2" if backend.http2 else "https"
    timing = {"checkIntervalSec": interval, "timeoutSec": min(check.timeout or 3, interval)}
    return timing | {"healthyThreshold": 2, "unhealthyThreshold": 3, f"{kind}HealthCheck": probe}
