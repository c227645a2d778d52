"""Which ports of a Service can be served, and to which clients."""

from collections.abc import Sequence

from exporter.model.fields import canonical_network
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Service, ServicePort
from exporter.sources.backends import BackendMaker

SOURCE_RANGES = "service.beta.kubernetes.io/load-balancer-source-ranges"


def tcp_ports(service: Service, ports: Sequence[ServicePort], maker: BackendMaker) -> list[ServicePort]:
    """Those that the balancer's target can carry."""
    transports = maker.support.transports
    refusals = [
        f"port {port.label} of {service.ref} is {port.protocol}, and balancer {maker.balancer_name} serves only "
        f"{' and '.join(sorted(transports))}; move that port to a Service of another class"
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
