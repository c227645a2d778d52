"""The types of single settings. Each refuses a bad value with advice on what to write."""

import difflib
import ipaddress
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter
from pydantic.alias_generators import to_camel

from exporter.model.keys import key_problem
from exporter.model.pools import parse_range
from exporter.model.selectors import LABEL_KEY, LABEL_VALUE, parse_selector
from exporter.model.values import canonical_address, canonical_network


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def checked_by(parse: Any) -> AfterValidator:
    def check(text: str) -> str:
        parse(text)
        return text

    return AfterValidator(check)


def _check_prefix(prefix: str) -> None:
    if problem := key_problem(prefix):
        raise ValueError(f"{problem}; write a path such as edge/clusters, with no slash at either end")


def checked_address(text: str) -> str:
    try:
        return canonical_address(text)
    except ValueError:
        raise ValueError("write one IPv4 or IPv6 address, such as 192.0.2.10") from None


def _check_range(text: str) -> None:
    try:
        parse_range(text)
    except ValueError as error:
        raise ValueError(f"{error}; write a CIDR or first-last") from None


def _proxy_network(text: str) -> str:
    try:
        network = ipaddress.ip_network(canonical_network(text))
    except ValueError:
        raise ValueError("write an address or a CIDR, such as 198.51.100.0/24") from None
    if not network.prefixlen:
        raise ValueError("any client could then choose its own address; list only the proxies' networks")
    if network.version == 6 and network.overlaps(ipaddress.IPv6Network("::ffff:0:0/96")):
        raise ValueError("it holds IPv4 addresses in IPv6 form; write those as IPv4")
    return str(network)


def port_span(given: int | str) -> range:
    """One port, or `first-last`."""
    bounds = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:-\s*([0-9]{1,5})\s*)?", str(given))
    first, last = (int(bounds[1]), int(bounds[2] or bounds[1])) if bounds else (0, 0)
    if not 1 <= first <= last <= 65535:
        raise ValueError("write a port from 1 to 65535, or a range such as 9000-9100")
    return range(first, last + 1)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("write a number")
    return value


one_or_many = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
empty_as_unset = BeforeValidator(lambda value: None if value == "" else value)
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_WORD = r"[A-Za-z0-9][-A-Za-z0-9_.]{0,127}"

Word = Annotated[str, matching(_WORD, "use letters, digits, '-', '_' and '.', starting with a letter or digit")]
Namespace = Annotated[str, matching(_DNS_LABEL, "write one namespace's name; several go in a list, as [shop, blog]")]
Selector = Annotated[str, checked_by(parse_selector)]
Address = Annotated[str, AfterValidator(checked_address)]
Ranges = Annotated[tuple[Annotated[str, checked_by(_check_range)], ...], one_or_many]
ProxyNetworks = Annotated[tuple[Annotated[str, AfterValidator(_proxy_network)], ...], one_or_many]
Number = Annotated[int, BeforeValidator(_no_boolean)]
Port = Annotated[Number, Field(ge=1, le=65535)]
Text = Annotated[str, Field(min_length=1)]
BalancerName = Annotated[str, matching(_DNS_LABEL, "name a balancer with lower-case letters, digits and '-'")]
ServicePort = Annotated[str, matching(rf"{_DNS_LABEL}/{_DNS_LABEL}:{_DNS_LABEL}", "write namespace/service:port")]
ObjectName = Annotated[str, matching(rf"{_DNS_LABEL}(\.{_DNS_LABEL})*", "use lower-case letters, digits, '-' and '.'")]
LabelKey = Annotated[str, matching(LABEL_KEY.pattern, "write a label's name, such as role or example.net/role")]
LabelValue = Annotated[str, matching(LABEL_VALUE.pattern, "use up to 63 letters, digits, '-', '_' and '.'")]
Digest = Annotated[str, matching(r"[a-z]+-[0-9a-f]{12}", "paste a digest that a guard printed")]


Prefix = Annotated[str, checked_by(_check_prefix)]
Namespaces = Annotated[tuple[Namespace, ...], one_or_many]
Count = Annotated[Number, Field(ge=0)]
Real = Annotated[float, BeforeValidator(_no_boolean)]
PortSpans = Annotated[tuple[Annotated[Any, checked_by(port_span)], ...], BeforeValidator(_as_list)]
PublicKey = Annotated[
    str,
    BeforeValidator(lambda value: value.strip() if isinstance(value, str) else value),
    matching(r"age1[02-9ac-hj-np-z]{58}", "paste the age1... line that `service-exporter keygen` printed"),
]
Hsts = Annotated[
    str,
    matching(
        r"(max-age=[0-9]{1,10}(; ?includeSub[Dd]omains)?(; ?preload)?)?",
        "write the header's value, such as max-age=31536000; includeSubDomains",
    ),
]
_HeaderName = Annotated[
    str,
    matching(
        r"(?!(?i:connection|content-length|host|te|transfer-encoding|upgrade)$)[A-Za-z0-9][-A-Za-z0-9_.]{0,255}",
        "write a header's name, other than Host and those that say where a message ends",
    ),
]
Headers = dict[
    _HeaderName, Annotated[str, matching(r"[ -~]{0,4096}", "write up to 4,096 ASCII characters on one line")]
]
EVERY_NAMESPACE = "*"


def _by_namespace(value: Any) -> Any:
    return value if isinstance(value, dict) else {EVERY_NAMESPACE: TypeAdapter(Ranges).validate_python(value)}


_NamespaceOrAll = Annotated[str, matching(rf"\*|{_DNS_LABEL}", "write one namespace's name, or '*' for all")]
RangesByNamespace = Annotated[dict[_NamespaceOrAll, Ranges], BeforeValidator(_by_namespace)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=to_camel, defer_build=True)


def suggestion(word: str, known: Any) -> str:
    """The end of a sentence that refuses `word`."""
    by_lower = {name.lower(): name for name in known}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"; did you mean {by_lower[near[0]]}?"
    return f"; use one of {', '.join(sorted(known))}" if by_lower else ""


# With whom an agent speaks BGP, as its options and a DaemonSet's settings both say it.

_LAST_ASN = 2**32 - 2
_AS_TRANS = 23456  # stands in for a 32-bit number in a session with an old router


def checked_asn(given: Any) -> int:
    text = str(given).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 10) or not 1 <= int(text) <= _LAST_ASN:
        raise ValueError(f"write an AS number from 1 to {_LAST_ASN}, in digits alone")
    if int(text) == _AS_TRANS:
        raise ValueError(f"the AS number {_AS_TRANS} is reserved; write the real one")
    return int(text)


def can_be_routed(address: str) -> bool:
    parsed = ipaddress.ip_address(address)
    is_link_local = parsed.version == 6 and parsed.is_link_local
    return not (parsed.is_unspecified or parsed.is_loopback or parsed.is_multicast or is_link_local)


def checked_peer_address(text: str) -> str:
    if not can_be_routed(address := checked_address(text)):
        raise ValueError("give a router's own address, which is neither loopback, multicast nor IPv6 link-local")
    return address


Asn = Annotated[int, BeforeValidator(checked_asn)]


class BgpPeer(Section):
    address: Annotated[str, AfterValidator(checked_peer_address)]
    asn: Asn


def checked_peers(peers: tuple[BgpPeer, ...]) -> tuple[BgpPeer, ...]:
    if not peers:
        raise ValueError("list at least one router")
    addresses = [peer.address for peer in peers]
    if repeated := [address for address in addresses if addresses.count(address) > 1]:
        raise ValueError(f"{repeated[0]} is listed twice; list each router once")
    return peers


class Bgp(Section):
    asn: Asn
    peers: Annotated[tuple[BgpPeer, ...], AfterValidator(checked_peers)]
    bfd: bool = False


class InClusterBgp(Bgp):
    password_secret: ObjectName | None = None  # its entry `password` is used, as in MetalLB
