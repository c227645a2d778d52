"""One AS3 declaration, of one tenant. The device puts its changes in order."""

import json
from collections.abc import Iterator
from typing import Any

from exporter.model.features import Effect, Feature, Objection
from exporter.model.findings import quoted
from exporter.model.resources import Resource
from exporter.model.routes import Route
from exporter.model.settings import Balancer
from exporter.model.targets import Support
from exporter.targets.cloud.assembly import Assembly, CloudTarget, without_none
from exporter.targets.cloud.cloud_sites import SHARED, Entrance, sites_of
from exporter.targets.cloud.host_tables import host_tables
from exporter.targets.cloud.members import unusable_checks
from exporter.targets.f5.as3_pools import CHECK_PATHS, Application
from exporter.targets.f5.endpoint_policies import PATHS, answering_irule, endpoint_policy
from exporter.targets.f5.f5_options import F5Options
from exporter.targets.f5.tls_servers import KEY_AND_CERTIFICATE, add_tls_server

PROVIDER = "pulumi:providers:f5bigip"
DECLARATION = "f5bigip:index/as3:As3"
SCHEMA_VERSION = "3.47.0"  # the first that compares the Host header without its port

_LACKING = {
    Feature.PASSTHROUGH,
    Feature.STRIP_PREFIX,
    Feature.CANARY,
    Feature.BACKEND_TLS,
    Feature.BACKEND_SNI,
    Feature.BACKEND_HTTP2,
    Feature.BACKEND_H2C,
    Feature.PROXY_PROTOCOL,
    Feature.COOKIE_AFFINITY,
    Feature.TIMEOUTS,
}


class F5Target(CloudTarget):
    name = "f5"
    options = F5Options
    support = Support(
        transports=frozenset({"TCP", "UDP"}),
        features=frozenset(Feature) - _LACKING,
        most_source_ranges=100,  # on a TCP or UDP port, each is a virtual server
        one_cluster=True,
        takes_certificates=True,
    )

    def own_objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        yield from unusable_checks(route, CHECK_PATHS, "of letters, digits and -._~%+,=:@/?&")
        if route.denied_ranges and any(listener.protocol in ("tcp", "udp") for listener in route.listeners):
            yield Objection("F5 takes a list of denied clients only for HTTP; use source ranges", Effect.CLOSE)
        for path in dict.fromkeys(rule.path for listener in route.listeners for rule in listener.rules):
            if not PATHS.fullmatch(path):
                yield Objection(f"an F5 policy cannot take the path {quoted(path)}; use letters, digits and -._~+,=:@/")

    def assemble(self, assembly: Assembly) -> None:
        provider = _add_provider(assembly)
        application, sites = Application(assembly), sites_of(assembly.plan)
        # Always there: the device drops an empty tenant, and every later run would declare it again.
        sites[SHARED].entrance("http", assembly.plan.config.http_port)
        for site in sites.values():
            for entrance in site.entrances.values():
                _add_service(str(site.address), entrance, application, provider)
        tenant = assembly.cloud_name("tenant")
        inputs = {"as3Json": _declaration(tenant, application), "tenantFilter": tenant, "ignoreMetadata": True}
        uploads = [each for each in assembly.resources.values() if each.type == KEY_AND_CERTIFICATE]
        assembly.add(DECLARATION, tenant, inputs, uploads, provider=provider.id)


def _add_provider(assembly: Assembly) -> Resource:
    """The default provider would check no certificate, and send telemetry. Credentials stay in its variables."""
    options: F5Options = assembly.plan.options
    inputs = {"address": options.host, "port": str(options.port), "trustedCertPath": options.ca_file}
    return assembly.add(PROVIDER, "device", inputs | {"validateCertsDisable": False, "teemDisable": True})


def _declaration(tenant: str, application: Application) -> str:
    """With its keys sorted, as the provider reads it back. Without `updateMode`, other tenants are left alone."""
    items = {"class": "Application", "template": "generic"} | application.items
    declaration = {"class": "ADC", "schemaVersion": SCHEMA_VERSION, tenant: {"class": "Tenant", "routes": items}}
    request = {"class": "AS3", "action": "deploy", "persist": True, "declaration": declaration}
    return json.dumps(without_none(request), sort_keys=True, separators=(",", ":"))


def _add_service(address: str, entrance: Entrance, application: Application, provider: Resource) -> None:
    name = f"{address}/{entrance.name}"
    # Persistence is on unless it is turned off.
    service: dict[str, Any] = {"virtualAddresses": [address], "virtualPort": entrance.port, "persistenceMethods": []}
    if entrance.routes_requests:
        service |= _routing(name, entrance, application)
    else:
        service |= _forwarding(name, address, entrance, application)
    if entrance.protocol == "https":
        service |= {"redirect80": False, "serverTLS": add_tls_server(entrance, application, provider)["use"]}
    if service["virtualAddresses"]:
        application.add(f"Service_{entrance.protocol.upper()}", name, service)


def _routing(name: str, entrance: Entrance, application: Application) -> dict[str, Any]:
    assembly = application.assembly
    policy = endpoint_policy(host_tables(entrance, assembly), application)
    answers = answering_irule(entrance.protocol, assembly.plan.config.https_port)
    return {
        "policyEndpoint": application.add("Endpoint_Policy", name, policy),
        "iRules": [application.add("iRule", entrance.protocol, answers)],
        "profileHTTP": application.add("HTTP_Profile", "http", {"xForwardedFor": False}),
    }


def _forwarding(name: str, address: str, entrance: Entrance, application: Application) -> dict[str, Any]:
    branch = entrance.branches[0]
    service: dict[str, Any] = {"pool": application.pool_of(branch, udp=entrance.protocol == "udp")["use"]}
    if ranges := branch.route.source_ranges:
        service["virtualAddresses"] = [[address, each] for each in ranges if (":" in each) == (":" in address)]
        if not service["virtualAddresses"]:
            problem = f"none of its source ranges has the IP version of {address}, so nobody is let in there"
            application.assembly.findings.warn(branch.route.object, f"{problem}; add one")
    if seconds := branch.backend.affinity:
        sticky = {"persistenceMethod": "source-address", "duration": seconds}
        service["persistenceMethods"] = [application.add("Persist", name, sticky)]
    return service


TARGET = F5Target()
