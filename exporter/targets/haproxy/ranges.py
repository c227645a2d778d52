"""A route's allow and deny lists, and how HAProxy applies them."""

import ipaddress
from dataclasses import dataclass, field
from functools import cached_property

from exporter.model.routes import Route
from exporter.targets.haproxy.escaping import digest

# A longer list goes into a file, which HAProxy loads once however many sections name it.
_LONGEST_INLINE = 8


@dataclass(frozen=True)
class Ranges:
    name: str  # a digest, so that comparing two long lists is quick
    allowed: tuple[str, ...] = field(compare=False)  # none: everyone
    denied: tuple[str, ...] = field(compare=False)

    def admits(self, client: str) -> bool:
        address = ipaddress.ip_address(client)
        allowed, denied = (
            any(address in ipaddress.ip_network(each) for each in networks) for networks in (self.allowed, self.denied)
        )
        return (allowed or not self.allowed) and not denied

    @property
    def files(self) -> dict[str, str]:
        return self._rendered[1]

    @property
    def refusals(self) -> list[str]:
        """The conditions on which to refuse a client. They use the ACL `ipv6_client`."""
        return self._rendered[0]

    @cached_property
    def _rendered(self) -> tuple[list[str], dict[str, str]]:
        conditions, files = [], {}
        for keyword, networks in (("unless", self.allowed), ("if", self.denied)):
            tests = []
            # HAProxy would match one IP version against the other's ranges.
            for client, is_ipv6 in (("!ipv6_client", False), ("ipv6_client", True)):
                words = [each for each in networks if (":" in each) == is_ipv6]
                if len(words) > _LONGEST_INLINE:
                    file = f"ranges-{digest(*words)}.acl"
                    files[file] = "".join(f"{each}\n" for each in words)
                    words = ["-f", file]
                if words:
                    tests.append(f"{client} {{ src {' '.join(words)} }}")
            if tests:
                conditions.append(f"{keyword} {' || '.join(tests)}")
        return conditions, files


def ranges_of(route: Route) -> tuple[Ranges, ...]:
    """Empty for a route that admits everyone."""
    allowed, denied = route.source_ranges, route.denied_ranges
    return (Ranges(digest(*allowed, "but", *denied), allowed, denied),) if allowed or denied else ()
