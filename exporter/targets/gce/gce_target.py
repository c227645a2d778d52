"""One global external Application Load Balancer, for all the Ingresses and exported hosts of a balancer."""

import re
from collections.abc import Iterator
from typing import Any

from exporter.model.features import Effect, Feature, Objection
from exporter.model.findings import quoted
from exporter.model.resources import OutputOf, Resource
from exporter.model.routes import Route
from exporter.model.settings import Balancer
from exporter.model.targets import Support
from exporter.targets.cloud.assembly import Assembly, CloudTarget, without_https
from exporter.targets.cloud.cloud_sites import SHARED, Branch, Entrance, sites_of
from exporter.targets.cloud.host_tables import HostTables, host_tables
from exporter.targets.cloud.members import some_of, unusable_checks
from exporter.targets.gce.backend_services import CHECK_PATHS, SCHEME, ServiceMaker
from exporter.targets.gce.gce_options import GceOptions
from exporter.targets.gce.url_maps import UrlMapMaker

ADDRESS = "gcp:compute/globalAddress:GlobalAddress"
FORWARDING_RULE = "gcp:compute/globalForwardingRule:GlobalForwardingRule"
URL_MAP = "gcp:compute/uRLMap:URLMap"
PROXIES = {
    "http": "gcp:compute/targetHttpProxy:TargetHttpProxy",
    "https": "gcp:compute/targetHttpsProxy:TargetHttpsProxy",
}

_LACKING = {
    Feature.OWN_ADDRESS,
    Feature.REQUESTED_ADDRESS,
    Feature.TCP,
    Feature.PASSTHROUGH,
    Feature.PROXY_PROTOCOL,
    Feature.CERTIFICATES,
}
_HOST = re.compile(r"(\*\.)?[-a-z0-9.]+")
_LONGEST_PREFIX = 1023  # and a slash


class GceTarget(CloudTarget):
    name = "gce"
    options = GceOptions
    support = Support(
        features=frozenset(Feature) - _LACKING,
        most_source_ranges=200,
        allocates_addresses=True,
        one_cluster=True,
        needs_instances=True,
        takes_pre_shared=True,
    )

    def own_objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        yield from unusable_checks(route, CHECK_PATHS, "without a query or brackets")
        yield from _rule_objections(route)
        yield from _tls_objections(route, balancer)
        for backend in route.backends.values():
            if len({endpoint.weight for endpoint in backend.endpoints}) > 1:
                problem = f"GCE gives each node of {backend.service} an equal share, however many pods it holds"
                yield Objection(f"{problem}; use service-exporter/backends: pods", Effect.WARN)
            if backend.connect_timeout:
                yield Objection("GCE has no connect timeout to set; remove it", Effect.WARN)

    def assemble(self, assembly: Assembly) -> None:
        plan = assembly.plan
        site = sites_of(plan)[SHARED]
        # Always there, so that the address is in use, and Google refuses to release it.
        site.entrance("http", plan.config.http_port)
        served = [
            each
            for each in site.entrances.values()
            if each.protocol == "http" or (each.protocol == "https" and plan.options.certificates)
        ]
        hosts = {each.name: host_tables(each, assembly) for each in served}
        services = ServiceMaker(assembly, (branch for tables in hosts.values() for branch in _forwarding(tables)))
        address = site.address or _add(assembly, ADDRESS, SHARED, {}).output("address")
        rules = {
            each.name: _add_port(each, address, UrlMapMaker(assembly, services, hosts[each.name], each.port))
            for each in served
        }
        shown = address if isinstance(address, OutputOf) else next(iter(rules.values())).output("ipAddress")
        assembly.allocated |= site.allocations(shown, rules)


def _rule_objections(route: Route) -> Iterator[Objection]:
    rules = [rule for listener in route.listeners for rule in listener.rules]
    for host in dict.fromkeys(rule.host for rule in rules if rule.host):
        if not _HOST.fullmatch(host):
            yield Objection(f"a URL map takes no host such as {quoted(host)}; use letters, digits and '-'")
        elif host.startswith("*"):
            problem = f"on GCE {host} also takes names of more labels, such as a.b{host[1:]}"
            yield Objection(f"{problem}; name each host if that matters", Effect.WARN)
    if any(rule.match == "prefix" and len(rule.path) > _LONGEST_PREFIX for rule in rules):
        yield Objection(f"a URL map takes no prefix of over {_LONGEST_PREFIX} characters; shorten it")


def _tls_objections(route: Route, balancer: Balancer) -> Iterator[Objection]:
    options: GceOptions = balancer.options
    advice = "upload a certificate, and list it in the balancer's gce.certificates"
    redirected = [host for listener in route.listeners for host in listener.redirect_hosts]
    # All tenants share the proxy, so one of them must not be able to name any certificate of the project.
    if unlisted := [name for name in route.pre_shared_certificates if name not in options.certificates]:
        yield Objection(f"the certificate {some_of(unlisted)} is not served; {advice}", Effect.WARN)
    if not options.certificates:
        yield from without_https(route, advice)
    if (balancer.http_port, balancer.https_port) != (80, 443) and any(host.startswith("*") for host in redirected):
        yield Objection("GCE redirects a wildcard host only from port 80 to 443; name each host", Effect.CLOSE)


def _forwarding(hosts: HostTables) -> Iterator[Branch]:
    for table in hosts.tables.values():
        for branch in filter(None, [*table.paths, table.rest]):
            if not (branch.rule.blocked or branch.redirects):
                yield from filter(None, [branch, hosts.canary_of(branch)])


def _add(assembly: Assembly, type: str, name: str, inputs: dict[str, Any], **options: Any) -> Resource:
    common = {"name": assembly.cloud_name(name), "project": assembly.plan.options.project}
    return assembly.add(type, name, common | inputs, **options)


def _add_port(entrance: Entrance, address: str | OutputOf, maker: UrlMapMaker) -> Resource:
    assembly, name = maker.assembly, f"{entrance.protocol}-{entrance.port}"
    options: GceOptions = assembly.plan.options
    inputs: dict[str, Any] = {"urlMap": _add(assembly, URL_MAP, name, maker.inputs()).output("selfLink")}
    if entrance.protocol == "https":
        folder = f"projects/{options.project}/global/sslCertificates"
        inputs["sslCertificates"] = [f"{folder}/{each}" for each in options.certificates]
    proxy = _add(assembly, PROXIES[entrance.protocol], name, inputs)
    rule = {"ipAddress": address, "ipProtocol": "TCP", "portRange": str(entrance.port)}
    rule |= {"loadBalancingScheme": SCHEME, "target": proxy.output("selfLink")}
    return _add(assembly, FORWARDING_RULE, entrance.name, rule, delete_before_replace=True)


TARGET = GceTarget()
