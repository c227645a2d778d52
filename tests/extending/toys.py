"""A source and a target that the product knows nothing of. Importing this module registers them."""

from dataclasses import dataclass
from typing import ClassVar

from exporter import Built, Resource, Source, Target, register_source, register_target
from exporter.model.kinds import Kind
from exporter.model.objects import WithStatus
from exporter.model.routes import HealthCheck, Listener, Route, Rule
from exporter.model.schema.common import address_status, identity
from exporter.model.settings import Section
from exporter.sources.classes import by_class
from exporter.sources.draft import Draft, checked_host


@dataclass(frozen=True, kw_only=True)
class Site(WithStatus):
    kind: ClassVar[str] = "Site"
    host: str
    service: str


def decode_site(body):
    return Site(**identity(body), status=address_status(body), **body["spec"])


class SiteSource(Source):
    kind = Kind("Site", "toys.example.net/v1", "sites", decode_site)

    def choose(self, found, settings):
        return by_class("", settings)

    def services(self, found, settings):
        return [f"{found.namespace}/{found.service}"]

    def draft(self, found, choice, settings, maker):
        service = maker.snapshot.services[f"{found.namespace}/{found.service}"]
        rule = Rule(backend="web", host=checked_host(found.host, "its host"))
        route = Route(
            version=1,
            kind=found.kind,
            namespace=found.namespace,
            name=found.name,
            listeners=(Listener(protocol="http", rules=(rule,)),),
            backends={"web": maker.make(service, service.ports[0], HealthCheck())},
        )
        return Draft(found.owner, maker.balancer_name, route)


class BookOptions(Section):
    folder: str


class PhoneBook(Target):
    """Writes a Consul key for each host, with the node port behind it."""

    name = "book"
    options = BookOptions

    def build(self, balancer):
        ports = {
            rule.host: route.backends[rule.backend].node_port
            for route in balancer.routes
            for listener in route.listeners
            for rule in listener.rules
        }
        keys = [{"path": f"{balancer.options.folder}/{host}", "value": str(port)} for host, port in ports.items()]
        return Built(
            tuple(Resource("consul:index/keys:Keys", key["path"], {"keys": [key | {"delete": True}]}) for key in keys)
        )


register_source(SiteSource())
register_target(PhoneBook())
