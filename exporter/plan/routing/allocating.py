"""Hands out pool addresses to the routes that have none yet."""

from collections.abc import Container, Iterable, Iterator, Sequence

from exporter.model.claims import Slot
from exporter.model.findings import Broken
from exporter.plan.contest import Ledger
from exporter.plan.routing.leases import Leases, ip_version, sockets_of
from exporter.sources.draft import AddressWish, Draft


class Allocator:
    """Gives a route the address of one with the same sharing key, or else the lowest free one."""

    def __init__(self, leases: Leases, *ledgers: Ledger, taken: Container[str] = ()) -> None:
        self._leases, self._ledgers, self._taken = leases, ledgers, taken
        self._free: dict[tuple[str, int], Iterator[str]] = {}
        self._returned: dict[tuple[str, int], list[str]] = {}
        self._shared: dict[tuple[str, str, str], dict[str, None]] = {}  # addresses, by balancer, namespace and key
        self._ports: set[Slot] = set()  # in use on those

    def offer(self, draft: Draft, addresses: Iterable[str]) -> None:
        """Lets later routes with the draft's sharing key use its addresses."""
        for address in addresses if draft.wish and draft.wish.sharing_key else ():
            if address in self._leases.own[draft.balancer]:
                self._shared.setdefault(_sharing(draft), {})[address] = None
                self._ports.update(_port_slots(draft, address))

    def complete(self, draft: Draft, wish: AddressWish, settled: Sequence[str]) -> list[str]:
        pool, addresses = self._leases.own[draft.balancer], list(settled)
        if len(addresses) >= len(wish.versions) or (addresses and addresses[0] in self._leases.shared[draft.balancer]):
            return sorted(addresses, key=lambda address: ip_version(address) != wish.versions[0])
        missing = [version for version in wish.versions if version not in map(ip_version, addresses)]
        if len(wish.versions) == 1:
            # A proxy can listen on either IP version, whichever one its backends use.
            missing = [version for version in (*wish.versions, 4, 6) if pool.has_version(version)][:1]
        offers = {each: self._sharable(draft, each) or self._lowest_free(draft, each) for each in missing}
        addresses += filter(None, offers.values())
        if not addresses or (wish.needs_all and not all(offers.values())):
            self.give_back(draft, filter(None, offers.values()))
            if not pool.ranges:
                raise Broken(f"balancer {draft.balancer} has no pool in this cluster; set pools.{draft.balancer}")
            lacking = " or ".join(f"IPv{version}" for version, offer in offers.items() if not offer)
            raise Broken(
                f"the pool of balancer {draft.balancer} ({', '.join(each.text for each in pool.ranges)}) is exhausted: "
                f"it has no free {lacking} address; widen pools.{draft.balancer}, or release an address"
            )
        return sorted(addresses, key=lambda address: ip_version(address) != wish.versions[0])

    def may_add(self, draft: Draft, wish: AddressWish, addresses: Sequence[str]) -> bool:
        """Whether it would get an address of the other IP version too, once one is free."""
        missing = set(wish.versions) - set(map(ip_version, addresses)) if len(wish.versions) > 1 else ()
        return any(map(self._leases.own[draft.balancer].has_version, missing))

    def give_back(self, draft: Draft, addresses: Iterable[str]) -> None:
        """Of those that `complete` added."""
        for address in addresses:
            if address not in self._shared.get(_sharing(draft), ()):
                self._returned.setdefault((draft.balancer, ip_version(address)), []).append(address)

    def _sharable(self, draft: Draft, version: int) -> str | None:
        for address in self._shared.get(_sharing(draft), ()):
            slots = _port_slots(draft, address) if ip_version(address) == version else None
            if slots and not any(slot in self._ports or self._is_claimed(slot) for slot in slots):
                return address
        return None

    def _lowest_free(self, draft: Draft, version: int) -> str | None:
        place = (draft.balancer, version)
        if self._returned.get(place):
            return self._returned[place].pop()
        if place not in self._free:
            self._free[place] = filter(self._is_free, self._leases.own[draft.balancer].ascending(version))
        return next(self._free[place], None)

    def _is_free(self, address: str) -> bool:
        return not (
            address in self._taken or address in self._leases.fixed or self._is_claimed(Slot("address", address))
        )

    def _is_claimed(self, slot: Slot) -> bool:
        return any(slot in ledger for ledger in self._ledgers)


def _sharing(draft: Draft) -> tuple[str, str, str]:
    return draft.balancer, draft.route.namespace, draft.wish.sharing_key if draft.wish else ""


def _port_slots(draft: Draft, address: str) -> list[Slot]:
    return [Slot("udp" if is_udp else "port", address, port) for is_udp, port in sockets_of(draft.route)]
