"""Routes for exported Services and for `type: LoadBalancer` Services."""

import ipaddress
from collections.abc import Sequence

from exporter.model import annotations
from exporter.model.annotations import Options
from exporter.model.exported_service import find_target
from exporter.model.fields import canonical_address, canonical_network
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Service, ServicePort
from exporter.model.routes import VERSION, Backend, HealthCheck, Listener, Protocol, Route, Rule
from exporter.model.settings import Balancer
from exporter.sources.backends import BackendMaker
from exporter.sources.draft import AddressWish, Draft, checked_host, checked_path, checked_port, route_attributes

SOURCE_RANGES = "service.beta.kubernetes.io/load-balancer-source-ranges"


def exported_draft(service: Service, maker: BackendMaker) -> Draft:
    annotations.is_exported(service)
    options = annotations.parse_options(service.annotations)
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
    backends = {port.label: _backend(service, port, options, maker)}
    route = _route(service, options, [listener], backends, maker, shared=not options.per_cluster)
    return Draft(service.owner, maker.balancer_name, route)


def load_balancer_draft(service: Service, maker: BackendMaker) -> Draft:
    options = annotations.parse_options(service.annotations)
    protocol: Protocol = "http" if service.annotations.get(annotations.BACKEND_PROTOCOL) == "http" else "tcp"
    ports = tcp_ports(service, service.ports, maker)
    wish = address_wish(service)
    listeners = [Listener(protocol=protocol, port=port.port, rules=(Rule(backend=port.label),)) for port in ports]
    backends = {port.label: _backend(service, port, options, maker) for port in ports}
    return Draft(service.owner, maker.balancer_name, _route(service, options, listeners, backends, maker), wish)


def tcp_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    refusals = [
        f"port {port.label} of {service.ref} is {port.protocol}, and balancer {maker.balancer_name} serves only TCP; "
        "move that port to a Service of another class"
        for port in ports
        if port.protocol != "TCP"
    ]
    if len(refusals) == len(ports):
        raise Broken(*refusals or [f"{service.ref} has no ports; add one"])
    maker.findings.error(maker.owner, *refusals)
    return [port for port in ports if port.protocol == "TCP"]


def source_ranges(service: Service) -> tuple[str, ...]:
    annotated = service.annotations.get(SOURCE_RANGES, "").strip()
    found = set()
    for text in service.source_ranges or (annotated.split(",") if annotated else ()):
        try:
            found.add(canonical_network(text.strip() if "/" in text else ""))
        except ValueError:
            raise Broken(f"the source range {quoted(text)} is not a CIDR; write one such as 192.0.2.0/24") from None
    return tuple(sorted(found))


def address_wish(service: Service) -> AddressWish:
    try:
        requested = canonical_address(service.load_balancer_ip) if service.load_balancer_ip else ""
    except ValueError:
        raise Broken(f"loadBalancerIP {quoted(service.load_balancer_ip)} is not an IP address; correct it") from None
    versions = (6, 4) if service.ip_families[:1] == ("IPv6",) else (4, 6)
    dual = service.ip_family_policy in ("PreferDualStack", "RequireDualStack")
    return AddressWish(requested, versions if dual else versions[:1], service.ip_family_policy == "RequireDualStack")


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
    )


def _allowed_clients(service: Service, backends: dict[str, Backend], maker: BackendMaker) -> tuple[str, ...]:
    """A route through an ingress Service is no way around that Service's own source ranges."""
    own, target = source_ranges(service), maker.snapshot.services[next(iter(backends.values())).service]
    limit = [ipaddress.ip_network(text) for text in source_ranges(target)]
    for network in map(ipaddress.ip_network, own if limit else ()):
        if not any(network.network_address in each and network.broadcast_address in each for each in limit):
            raise Broken(f"its source range {network} is outside those of its ingress Service {target.ref}; narrow it")
    return own or source_ranges(target)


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
        source_ranges=_allowed_clients(service, backends, maker),
        listeners=tuple(listeners),
        backends=backends,
        attributes=route_attributes(options.attributes),
    )
