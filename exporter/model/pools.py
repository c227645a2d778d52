"""Address pools, kept as ranges: an IPv6 pool is too large to list."""

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from exporter.model.fields import canonical_address


@dataclass(frozen=True, order=True)
class AddressRange:
    version: int
    first: int
    last: int
    text: str

    def overlaps(self, other: "AddressRange") -> bool:
        return self.version == other.version and self.first <= other.last and other.first <= self.last


def parse_range(text: str) -> AddressRange:
    """A CIDR, `first-last`, or one address."""
    if "/" in text:
        network = ipaddress.ip_network(text.strip())
        return AddressRange(network.version, int(network.network_address), int(network.broadcast_address), text)
    start, dash, end = text.partition("-")
    first, last = (ipaddress.ip_address(canonical_address(part.strip())) for part in (start, end if dash else start))
    if first.version != last.version:
        raise ValueError("its ends are of different IP versions")
    if int(first) > int(last):
        raise ValueError("its first address comes after its last")
    return AddressRange(first.version, int(first), int(last), text)


class Pool:
    def __init__(self, ranges: Iterable[str]) -> None:
        self.ranges = sorted(parse_range(text) for text in ranges)

    def __contains__(self, address: str) -> bool:
        return self.has(ipaddress.ip_address(address))

    def has(self, parsed: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
        return any(each.version == parsed.version and each.first <= int(parsed) <= each.last for each in self.ranges)

    def has_version(self, version: int) -> bool:
        return any(each.version == version for each in self.ranges)

    def ascending(self, version: int) -> Iterator[str]:
        make = ipaddress.IPv4Address if version == 4 else ipaddress.IPv6Address
        for each in self.ranges:
            if each.version == version:
                yield from (str(make(number)) for number in range(each.first, each.last + 1))

    def overlap(self, other: "Pool") -> tuple[str, str] | None:
        """The first two ranges that share an address."""
        pairs = ((ours.text, theirs.text) for ours in self.ranges for theirs in other.ranges if ours.overlaps(theirs))
        return next(pairs, None)
