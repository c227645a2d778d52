"""Routes for exported Services and for `type: LoadBalancer` Services."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from exporter.model import annotations
from exporter.model.annotations import Options
from exporter.model.exported_service import find_target
from exporter.model.findings import Broken
from exporter.model.kinds import KINDS
from exporter.model.objects import Service, ServicePort, Snapshot
from exporter.model.routes import VERSION, Backend, HealthCheck, Listener, Protocol, Route, Rule
from exporter.model.settings import Balancer, Settings
from exporter.sources.addresses import address_wish, asked_pool, pool_refusals
from exporter.sources.backends import BackendMaker
from exporter.sources.classes import Choice, by_class
from exporter.sources.draft import Draft, checked_host, checked_path, checked_port, route_attributes
from exporter.sources.interface import ShownLease, Source
from exporter.sources.restrictions import Access, annotated_access, attribute_warnings, blocked_rule, is_within
from exporter.sources.service_ports import carried_ports, source_ranges, tcp_ports, udp_check
from exporter.sources.tuning import timeouts

FOREIGN_CLASS = "service.beta.kubernetes.io/class"


class ServiceSource(Source[Service]):
    kind = KINDS["Service"]
    short_names = ("svc",)

    def choose(self, found: Service, settings: Settings) -> Choice:
        return _for_exported(found, settings)

    def services(self, found: Service, settings: Settings) -> Iterator[str]:
        yield found.ref
        if reference := annotations.ingress_reference(found):
            yield reference[0]

    def draft(self, found: Service, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        return exported_draft(found, maker) if choice.as_exported else load_balancer_draft(found, maker)

    def restricted(
        self, found: Service, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot
    ) -> Route:
        access = annotated_access(found, balancer)
        try:
            access = replace(access, allowed=_allowed_clients(found, _behind(found, route.backends, snapshot)))
        except Broken as problem:
            access = replace(access, refusals=problem.reasons)
        name = next((name for name, each in settings.balancers.items() if each is balancer), "")
        misplaced = pool_refusals(found, name, balancer) if route.leases else ()
        return replace(access, refusals=access.refusals + misplaced).applied_to(route)

    def unclaimed_warning(self, found: Service, settings: Settings) -> str | None:
        notes = found.annotations
        if notes.get(annotations.CLASS) in settings.balancers and annotations.EXPORTED not in notes:
            return f'it names a balancer, but is not exported; add {annotations.EXPORTED}: "true"'
        return None

    def shown_lease(self, found: Service, choice: Choice) -> ShownLease | None:
        ports = tuple(port.port for port in found.ports)
        return None if choice.as_exported else ShownLease(found.status.addresses, ports, found.status.ours)

    def has_status(self, found: Service, settings: Settings) -> bool:
        return as_load_balancer(found, settings).balancer is not None


def _for_exported(service: Service, settings: Settings) -> Choice:
    # An `exported` that is not a boolean still claims the Service, so that its route is held.
    exported = annotations.BOOLEANS.get(service.annotations.get(annotations.EXPORTED, "false"), True)
    name = service.annotations.get(annotations.CLASS, "")
    if not (name and exported and service.type in ("NodePort", "LoadBalancer")):
        return as_load_balancer(service, settings)
    if name in settings.balancers:
        return Choice(name, f"it is exported with the class {name}", as_exported=True)
    other = as_load_balancer(service, settings)
    return other if other.balancer else Choice(None, by_class(name, settings).reason, (name, *other.asked))


def as_load_balancer(service: Service, settings: Settings) -> Choice:
    if service.type != "LoadBalancer":
        return Choice(None, f"it is a {service.type} that is not exported with a balancer's class")
    if service.annotations.get(FOREIGN_CLASS):
        return Choice(None, f"its annotation {FOREIGN_CLASS} gives it to another controller")
    if not service.load_balancer_class and service.annotations.get(annotations.CLASS):
        return Choice(None, f"its annotation {annotations.CLASS} keeps it from the default balancer")
    pool = "" if service.load_balancer_class else asked_pool(service)
    if pool in settings.balancers:
        return Choice(pool, f"its address pool is {pool}")
    if pool in settings.other_classes:
        return Choice(None, f"its address pool {pool!r} is in otherClasses")
    return by_class(service.load_balancer_class, settings)


def exported_draft(service: Service, maker: BackendMaker) -> Draft:
    annotations.is_exported(service)
    options = annotations.parse_options(service.annotations)
    access = _reported_access(service, options, maker)
    ports = tcp_ports(service, service.ports, maker)
    # The annotations name one host and one port, whatever the number of the Service's ports.
    port = next((each for each in ports if each.port == options.listen_port), ports[0])
    if others := [each.label for each in ports if each is not port]:
        maker.findings.warn(
            service.owner,
            f"balancer {maker.balancer_name} serves only its port {port.label}, not {', '.join(others)}; "
            "split the Service, or use type: LoadBalancer, to serve them all",
        )
    listener = _shared_listener(options, port, maker.balancer)
    if access.refusals:
        maker.findings.error(service.owner, *access.refusals)
        rule = blocked_rule(listener.rules[0])
        listener = listener.model_copy(update={"rules": (rule,)})
        backends = {rule.backend: Backend(service=service.ref, service_port=port.label)}
    else:
        backends = {port.label: _backend(service, port, options, maker)}
    route = _route(service, options, [listener], backends, maker, shared=not options.per_cluster)
    return Draft(service.owner, maker.balancer_name, route)


def load_balancer_draft(service: Service, maker: BackendMaker) -> Draft:
    options = annotations.parse_options(service.annotations)
    access = _reported_access(service, options, maker)
    if refusals := access.refusals + pool_refusals(service, maker.balancer_name, maker.balancer):
        raise Broken(*refusals)
    over_tcp: Protocol = "http" if service.annotations.get(annotations.BACKEND_PROTOCOL) == "http" else "tcp"
    ports = carried_ports(service, service.ports, maker)
    wish = address_wish(service)
    listeners, backends = [], {}
    for port in ports:
        is_udp = port.protocol == "UDP"
        listeners.append(
            Listener(protocol="udp" if is_udp else over_tcp, port=port.port, rules=(Rule(backend=port.label),))
        )
        backends[port.label] = (_udp_backend if is_udp else _backend)(service, port, options, maker)
    return Draft(service.owner, maker.balancer_name, _route(service, options, listeners, backends, maker), wish)


def _reported_access(service: Service, options: Options, maker: BackendMaker) -> Access:
    access = annotated_access(service, maker.balancer)
    maker.findings.warn(service.owner, *access.warnings, *attribute_warnings(options.attributes, maker.balancer))
    return access


def _shared_listener(options: Options, port: ServicePort, balancer: Balancer) -> Listener:
    listen = checked_port(options.listen_port, f"annotation {annotations.LISTEN_PORT}") if options.listen_port else None
    by_name = options.protocol == "http" and options.dns_name
    host = checked_host(options.dns_name, f"annotation {annotations.DNS_NAME}") if by_name else None
    rules = (Rule(backend=port.label, host=host),)
    if listen in (None, balancer.http_port, balancer.https_port):
        if host:
            return Listener(protocol="https" if listen == balancer.https_port else "http", rules=rules)
        if listen:
            raise Broken(f"listen port {listen} is shared by HTTP host names; give it a DNS name, or another port")
        needed = annotations.LISTEN_PORT + ("" if options.protocol == "tcp" else f" or {annotations.DNS_NAME}")
        raise Broken(f"it has a balancer's class but nothing to listen on; set {needed}")
    return Listener(protocol="tcp" if options.protocol == "tcp" else "http", port=listen, rules=rules)


def _backend(service: Service, port: ServicePort, options: Options, maker: BackendMaker) -> Backend:
    target = find_target(service, port, maker.snapshot, maker.findings)
    if target.sni and not (target.port.node_port or target.service.allocates_node_ports):
        # Or any tenant could publish the pods of another namespace's internal Service.
        raise Broken(f"the ingress Service {target.service.ref} has no node port; make it a NodePort")
    path, number = options.health_check_path, options.health_check_port
    own_port = not number or number == target.port.node_port
    names_host = path and options.protocol == "http" and options.dns_name and not options.dns_name.startswith("*")
    check = HealthCheck(
        path=checked_path(path, f"annotation {annotations.HEALTH_CHECK_PATH}", query=True) if path else None,
        host=checked_host(options.dns_name, f"annotation {annotations.DNS_NAME}") if names_host else None,
        port=None if own_port else checked_port(number or 0, f"annotation {annotations.HEALTH_CHECK_PORT}"),
        plain=not own_port,
    )
    return maker.make(
        target.service,
        target.port,
        check,
        asker=service,
        tls=bool(target.sni),
        sni=target.sni or None,
        proxy_protocol=options.proxy_protocol,
        **timeouts(service.annotations, maker),
    )


def _udp_backend(service: Service, port: ServicePort, options: Options, maker: BackendMaker) -> Backend:
    if options.proxy_protocol or annotations.ingress_reference(service):
        maker.findings.warn(
            service.owner,
            "UDP goes straight to this Service, with no PROXY protocol and no ingress Service; if that is not meant, "
            "remove its UDP ports",
        )
    return maker.make(service, port, udp_check(service, port), **timeouts(service.annotations, maker))


def _allowed_clients(service: Service, target: Service) -> tuple[str, ...]:
    """A route through an ingress Service is no way around that Service's own source ranges."""
    own, limit = source_ranges(service), source_ranges(target) if target is not service else ()
    for network in own if limit else ():
        if not is_within(network, limit):
            raise Broken(f"its source range {network} is outside those of its ingress Service {target.ref}; narrow it")
    return own or limit


def _behind(service: Service, backends: Mapping[str, Backend], snapshot: Snapshot) -> Service:
    """The ingress Service that takes its traffic, or else itself."""
    other = next((each.service for each in backends.values() if each.service != service.ref), service.ref)
    return snapshot.services.get(other, service)


def _route(
    service: Service,
    options: Options,
    listeners: list[Listener],
    backends: dict[str, Backend],
    maker: BackendMaker,
    shared: bool = False,
) -> Route:
    return Route(
        version=VERSION,
        kind="Service",
        namespace=service.namespace,
        name=service.name,
        shared=shared,
        source_ranges=_allowed_clients(service, _behind(service, backends, maker.snapshot)),
        listeners=tuple(listeners),
        backends=backends,
        attributes=route_attributes(options.attributes),
    )
