"""Which ports of a Service can be served, and to which clients."""

from collections.abc import Sequence

from exporter.model.fields import canonical_network
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Service, ServicePort
from exporter.model.routes import HealthCheck
from exporter.sources.backends import BackendMaker

SOURCE_RANGES = "service.beta.kubernetes.io/load-balancer-source-ranges"


def carried_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    """Those that the balancer's target can carry on an address of the object's own."""
    limit = "does not serve that protocol; move that port to a Service of another class"
    return _ports_within(maker.support.transports, limit, service, ports, maker)


def tcp_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    """Those that can be served on the balancer's shared address."""
    limit = "serves only TCP for an exported Service; move that port to a Service of type LoadBalancer"
    return _ports_within(frozenset({"TCP"}), limit, service, ports, maker)


def udp_check(service: Service, port: ServicePort) -> HealthCheck:
    """UDP has no handshake, so a TCP port of the same Service shows that a node is alive. The same number is best."""
    if service.local and service.health_check_node_port:
        return HealthCheck()  # which becomes kube-proxy's own check
    return HealthCheck(port=service.tcp_node_ports.get(port.port) or next(iter(service.tcp_node_ports.values()), None))


def _ports_within(
    transports: frozenset[str], limit: str, service: Service, ports: Sequence[ServicePort], maker: BackendMaker
) -> list[ServicePort]:
    refusals = [
        f"port {port.label} of {service.ref} is {port.protocol}, and balancer {maker.balancer_name} {limit}"
        for port in ports
        if port.protocol not in transports
    ]
    if len(refusals) == len(ports):
        raise Broken(*refusals or [f"{service.ref} has no ports; add one"])
    maker.findings.error(maker.owner, *refusals)
    return [port for port in ports if port.protocol in transports]


def source_ranges(service: Service) -> tuple[str, ...]:
    annotated = service.annotations.get(SOURCE_RANGES, "").strip()
    found = set()
    for text in service.source_ranges or (annotated.split(",") if annotated else ()):
        try:
            found.add(canonical_network(text.strip() if "/" in text else ""))
        except ValueError:
            raise Broken(f"the source range {quoted(text)} is not a CIDR; write one such as 192.0.2.0/24") from None
    return tuple(sorted(found))
