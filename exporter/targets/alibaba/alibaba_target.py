"""One Network Load Balancer for each route."""

from collections.abc import Iterator

from exporter.model.features import Effect, Feature, Objection
from exporter.model.resources import Resource
from exporter.model.routes import Route
from exporter.model.settings import Balancer
from exporter.model.targets import Support
from exporter.targets.alibaba.alibaba_options import AlibabaOptions
from exporter.targets.alibaba.server_groups import CHECK_PATHS, add_server_group
from exporter.targets.cloud.assembly import Assembly, CloudTarget
from exporter.targets.cloud.cloud_sites import SHARED, CloudSite, Entrance, sites_of
from exporter.targets.cloud.members import unusable_checks

LOAD_BALANCER = "alicloud:nlb/loadBalancer:LoadBalancer"
LISTENER = "alicloud:nlb/listener:Listener"
SECURITY_GROUP = "alicloud:ecs/securityGroup:SecurityGroup"
SECURITY_RULE = "alicloud:ecs/securityGroupRule:SecurityGroupRule"

_FEATURES = {
    Feature.SOURCE_RANGES,
    Feature.FORBIDDEN,
    Feature.OWN_ADDRESS,
    Feature.TCP,
    Feature.POD_BACKENDS,
    Feature.PROXY_PROTOCOL,
    Feature.CLIENT_AFFINITY,
}
_SERVER_QUOTA = 400
_BALANCER_QUOTA = 60


class AlibabaTarget(CloudTarget):
    name = "alibaba"
    options = AlibabaOptions
    support = Support(
        transports=frozenset({"TCP", "UDP"}),
        features=frozenset(_FEATURES),
        most_ports=50,
        most_source_ranges=150,
        allocates_addresses=True,
        one_cluster=True,
        needs_instances=True,
        weighs_local=True,
    )

    def own_objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        yield from unusable_checks(route, CHECK_PATHS, "of at most 80 characters, as a URL has them")
        if any(listener.address is None for listener in route.listeners):
            yield Objection("an NLB has no address for objects to share; use a Service of type: LoadBalancer")
        if route.source_ranges and not _ranges(route):
            yield Objection(
                "none of its source ranges is IPv4, as an NLB is, so nobody is let in; add one", Effect.CLOSE
            )

    def assemble(self, assembly: Assembly) -> None:
        sites = [site for site in sites_of(assembly.plan).values() if site.name != SHARED]
        for site in sites:
            _add_site(site, assembly)
        if len(sites) > _BALANCER_QUOTA:
            problem = f"it has {len(sites)} NLBs, and a region's default quota is {_BALANCER_QUOTA}"
            assembly.findings.warn(assembly.owner, f"{problem}; have the quota raised")


def _ranges(route: Route) -> list[str]:
    return [each for each in route.source_ranges if ":" not in each]


def _add_site(site: CloudSite, assembly: Assembly) -> None:
    options: AlibabaOptions = assembly.plan.options
    (route,) = site.routes.values()
    name = assembly.cloud_name(site.name, 128)
    placed = {"vpcId": options.vpc_id, "resourceGroupId": options.resource_group_id}
    # Always there: the provider cannot take the last security group off an NLB.
    group = assembly.add(SECURITY_GROUP, site.name, placed | {"securityGroupName": name})
    inputs = {
        "loadBalancerName": name,
        "loadBalancerType": "Network",
        "addressType": options.address_type,
        "zoneMappings": [{"zoneId": zone, "vswitchId": switch} for zone, switch in sorted(options.zones.items())],
        "securityGroupIds": [group.output()],
    }
    balancer = assembly.add(LOAD_BALANCER, site.name, placed | inputs)
    barrier = _add_rules(route, group, site, assembly)
    served = [each for each in site.entrances.values() if not each.routes_requests]
    made = {each.name: _add_listener(each, balancer, barrier, site, assembly) for each in served}
    listeners = {name: listener for name, (listener, _) in made.items()}
    assembly.allocated |= site.allocations(balancer.output("dnsName"), listeners, is_hostname=True)
    if (servers := sum(count for _, count in made.values())) > _SERVER_QUOTA:
        problem = f"its NLB has {servers} servers over all ports, and the default quota is {_SERVER_QUOTA}"
        assembly.findings.warn(route.object, f"{problem}; set the balancer's maxBackends, or have the quota raised")


def _add_rules(route: Route, group: Resource, site: CloudSite, assembly: Assembly) -> list[Resource]:
    """An NLB lets everyone in until its group has a rule that drops. Returns that rule, which comes last."""

    def add(policy: str, priority: int, cidr: str, after: list[Resource]) -> Resource:
        inputs = {"securityGroupId": group.output(), "type": "ingress", "ipProtocol": "all", "portRange": "-1/-1"}
        inputs |= {"nicType": "intranet", "policy": policy, "cidrIp": cidr}
        return assembly.add(SECURITY_RULE, f"{site.name}/{policy}/{cidr}", inputs | {"priority": priority}, after)

    if not route.source_ranges:
        return []
    return [add("drop", 90, "0.0.0.0/0", [add("accept", 10, each, []) for each in _ranges(route)])]


def _add_listener(
    entrance: Entrance, balancer: Resource, barrier: list[Resource], site: CloudSite, assembly: Assembly
) -> tuple[Resource, int]:
    """The listener, and how many servers it has."""
    transport, branch = entrance.protocol.upper(), entrance.branches[0]
    group, servers = add_server_group(branch, transport, assembly)
    inputs = {
        "loadBalancerId": balancer.output(),
        "listenerProtocol": transport,
        "listenerPort": entrance.port,
        "serverGroupId": group.output(),
        "proxyProtocolEnabled": branch.backend.proxy_protocol,
    }
    name = f"{site.name}/{entrance.name}"
    return assembly.add(LISTENER, name, inputs, [*barrier, *servers], delete_before_replace=True), len(servers)


TARGET = AlibabaTarget()
