"""One Octavia load balancer for the hosts that share an address, and one for each route with its own."""

import ipaddress
from collections.abc import Iterator
from functools import cache
from typing import Any

from exporter.model.features import Effect, Feature, Objection
from exporter.model.findings import quoted
from exporter.model.resources import OutputOf, Resource
from exporter.model.routes import Route
from exporter.model.settings import Balancer
from exporter.model.targets import CLOUD_ADDRESS, Support
from exporter.targets.cloud.assembly import Assembly, CloudTarget, without_https
from exporter.targets.cloud.cloud_sites import SHARED, Branch, CloudSite, Entrance, sites_of
from exporter.targets.cloud.host_tables import host_tables
from exporter.targets.cloud.members import unusable_checks
from exporter.targets.octavia.l7_policies import MOST_CHARACTERS, PolicyMaker, host_pattern, path_pattern, rule_value
from exporter.targets.octavia.octavia_options import OctaviaOptions
from exporter.targets.octavia.octavia_pools import CHECK_PATHS, FilledPool, PoolMaker

LOAD_BALANCER = "openstack:loadbalancer/loadBalancer:LoadBalancer"
LISTENER = "openstack:loadbalancer/listener:Listener"
FLOATING_IP = "openstack:networking/floatingIp:FloatingIp"

_LACKING = {
    Feature.HOST_SOURCE_RANGES,
    Feature.DENIED_RANGES,
    Feature.PASSTHROUGH,
    Feature.STRIP_PREFIX,
    Feature.CANARY,
    Feature.BACKEND_SNI,
    Feature.BACKEND_H2C,
    Feature.CERTIFICATES,
    Feature.COOKIE_AFFINITY,
    Feature.TIMEOUTS,
}
_PROTOCOLS = {"tcp": "TCP", "udp": "UDP", "http": "HTTP", "https": "TERMINATED_HTTPS"}
# A change of any of these would replace the balancer and lose its address, so they count only for new ones.
_FIXED = ("vipSubnetId", "loadbalancerProvider", "flavorId", "availabilityZone")


class OctaviaTarget(CloudTarget):
    name = "octavia"
    options = OctaviaOptions
    support = Support(
        transports=frozenset({"TCP", "UDP"}),
        features=frozenset(Feature) - _LACKING,
        allocates_addresses=True,
        one_cluster=True,
    )

    def own_objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        options: OctaviaOptions = balancer.options
        yield from unusable_checks(route, CHECK_PATHS, "without %, &, ' or brackets")
        yield from _address_objections(route, options)
        yield from _tls_objections(route, options)
        for rule in (rule for listener in route.listeners for rule in listener.rules):
            values = {rule.path: rule_value("PATH", [path_pattern(rule)])}
            values |= {rule.host: rule_value("HOST_NAME", [host_pattern(rule.host)])} if rule.host else {}
            for text in (text for text, value in values.items() if len(value) > MOST_CHARACTERS):
                yield Objection(
                    f"{quoted(text)} makes an Octavia rule of over {MOST_CHARACTERS} characters; shorten it"
                )

    def assemble(self, assembly: Assembly) -> None:
        for site in sites_of(assembly.plan).values():
            if site.name != SHARED or assembly.plan.options.shared_address:
                balancer, address = _add_address(site, assembly)
                pools = PoolMaker(assembly, site, balancer)
                listeners = {name: _add_listener(each, pools) for name, each in site.entrances.items()}
                assembly.allocated |= site.allocations(address, listeners)


def _address_objections(route: Route, options: OctaviaOptions) -> Iterator[Objection]:
    addresses = {listener.address for listener in route.listeners}
    if None in addresses and not options.shared_address:
        yield Objection("it needs the balancer's shared address; set octavia.sharedAddress, or use type: LoadBalancer")
    for address in addresses - {None, CLOUD_ADDRESS}:
        if ipaddress.ip_address(str(address)).version != options.ip_version:
            yield Objection(f"it asks for {address}, and this balancer has IPv{options.ip_version}; remove the request")
    if route.source_ranges and not _ranges(route, options):
        problem = f"none of its source ranges is IPv{options.ip_version}, as this balancer is, so nobody is let in"
        yield Objection(f"{problem}; add one", Effect.CLOSE)


def _tls_objections(route: Route, options: OctaviaOptions) -> Iterator[Objection]:
    redirected = [host for listener in route.listeners for host in listener.redirect_hosts]
    if not options.certificates:
        yield from without_https(route, "store a certificate in Barbican, and list it in octavia.certificates")
    if wild := [host for host in redirected if host.startswith("*")]:
        yield Objection(f"Octavia cannot redirect the wildcard host {wild[0]}; name each host", Effect.CLOSE)


def _ranges(route: Route, options: OctaviaOptions) -> list[str]:
    """Octavia refuses a range of the other IP version."""
    return [each for each in route.source_ranges if ipaddress.ip_network(each).version == options.ip_version]


def _add_address(site: CloudSite, assembly: Assembly) -> tuple[Resource, OutputOf]:
    options: OctaviaOptions = assembly.plan.options
    inputs = {
        "name": assembly.cloud_name(site.name, 255),
        "vipSubnetId": options.subnet_id,
        "vipAddress": None if options.floating_network else site.address,
        "loadbalancerProvider": options.provider,
        "flavorId": options.flavor_id,
        "availabilityZone": options.availability_zone,
    }
    balancer = assembly.add(LOAD_BALANCER, site.name, inputs, ignore_changes=_FIXED)
    if not options.floating_network:
        return balancer, balancer.output("vipAddress")
    floating = {"pool": options.floating_network, "address": site.address, "portId": balancer.output("vipPortId")}
    # A port has one floating address at a time.
    made = assembly.add(FLOATING_IP, site.name, floating, ignore_changes=("pool",), delete_before_replace=True)
    return balancer, made.output("address")


def _add_listener(entrance: Entrance, pools: PoolMaker) -> Resource | None:
    """None if it cannot be served."""
    assembly, options = pools.assembly, pools.assembly.plan.options
    # Only a port that is one route's own can have source ranges.
    only = entrance.routes[0] if len(entrance.routes) == 1 else None
    ranges = _ranges(only, options) if only else []
    if (only and only.source_ranges and not ranges) or (entrance.protocol == "https" and not options.certificates):
        return None

    @cache
    def pool_named(name: str) -> FilledPool:
        return pools.of(branches[name], entrance.protocol)

    def pool_of(branch: Branch | None) -> FilledPool:
        if branch is None or (entrance.routes_requests and (branch.rule.blocked or branch.redirects)):
            return pools.nowhere()
        return pool_named(branch.name)

    branches = {each.name: each for each in entrance.branches}
    tables = host_tables(entrance, assembly).tables if entrance.routes_requests else {}
    # Never without one: the provider would leave the last default pool in place.
    default = pool_of(tables[None].rest if tables else entrance.branches[0])
    name = f"{pools.site.name}/{entrance.name}"
    inputs = {
        "name": assembly.cloud_name(name, 255),
        "loadbalancerId": pools.balancer.output(),
        "defaultPoolId": default.pool.output(),
        "allowedCidrs": ranges,
    }
    listener = assembly.add(
        LISTENER, name, inputs | _listening(entrance, options), default.contents, delete_before_replace=True
    )
    https_port = assembly.plan.config.https_port if options.certificates else None
    PolicyMaker(assembly, name, listener, default, pool_of, https_port).add_all(tables)
    return listener


def _listening(entrance: Entrance, options: OctaviaOptions) -> dict[str, Any]:
    inputs: dict[str, Any] = {"protocol": _PROTOCOLS[entrance.protocol], "protocolPort": entrance.port}
    if entrance.protocol != "udp":
        inputs |= dict.fromkeys(("timeoutClientData", "timeoutMemberData"), options.idle_seconds * 1000)
    if entrance.routes_requests:
        inputs["insertHeaders"] = {f"X-Forwarded-{name}": "true" for name in ("For", "Port", "Proto")}
    if entrance.protocol == "https":
        inputs |= {"defaultTlsContainerRef": options.certificates[0], "sniContainerRefs": options.certificates[1:]}
    return inputs


TARGET = OctaviaTarget()
