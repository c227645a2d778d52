"""Which addresses a LoadBalancer Service asks for, in Kubernetes' words and in those of MetalLB and kube-vip."""

from exporter.model.annotations import METALLB, describe
from exporter.model.fields import canonical_address
from exporter.model.findings import Broken, quoted
from exporter.model.objects import Service
from exporter.model.settings import Balancer
from exporter.sources.draft import AddressWish
from exporter.sources.restrictions import is_ignored

_PINS = (*(f"{prefix}loadBalancerIPs" for prefix in METALLB), "kube-vip.io/loadbalancerIPs")
_BY_DHCP = ("0.0.0.0", "::")


def address_wish(service: Service) -> AddressWish:
    first, second = (6, 4) if service.ip_families[:1] == ("IPv6",) else (4, 6)
    pins = sorted(_requested(service), key=lambda address: (":" in address) != (first == 6))
    dual = len(pins) == 2 or service.ip_family_policy in ("PreferDualStack", "RequireDualStack")
    requested, also_requested, *_ = *pins, "", ""
    return AddressWish(
        requested,
        (first, second) if dual else (first,),
        needs_all=service.ip_family_policy == "RequireDualStack",
        also_requested=also_requested,
        sharing_key=service.annotations.get(_metallb_name(service, "allow-shared-ip"), ""),
    )


def asked_pool(service: Service) -> str:
    return service.annotations.get(_metallb_name(service, "address-pool"), "").strip()


def pool_refusals(service: Service, balancer_name: str, balancer: Balancer) -> tuple[str, ...]:
    """A pool may be an internal network, so no other balancer stands in for it."""
    name = _metallb_name(service, "address-pool")
    if asked_pool(service) in ("", balancer_name) or is_ignored(name, balancer):
        return ()
    return (
        f"{describe(service.annotations, name)}, so balancer {balancer_name} does not serve it; name a balancer after "
        "that pool, list the pool in otherClasses if MetalLB keeps it, or remove the annotation",
    )


def _metallb_name(service: Service, ending: str) -> str:
    return next((each + ending for each in METALLB if each + ending in service.annotations), METALLB[0] + ending)


def _requested(service: Service) -> set[str]:
    """At most one address of each IP version."""
    asked = [("loadBalancerIP", service.load_balancer_ip)]
    for name in _PINS:
        asked += [(f"the address of {name},", each.strip()) for each in service.annotations.get(name, "").split(",")]
    by_version: dict[bool, str] = {}
    for where, text in (each for each in asked if each[1]):
        try:
            address = canonical_address(text)
        except ValueError:
            raise Broken(f"{where} {quoted(text)} is not an IP address; correct it") from None
        if address in _BY_DHCP:
            raise Broken(f"{where} {address} asks for DHCP, which no balancer speaks; request an address of the pool")
        if (other := by_version.setdefault(":" in address, address)) != address:
            raise Broken(f"it requests both {other} and {address}; request one address of each IP version at most")
    return set(by_version.values())
