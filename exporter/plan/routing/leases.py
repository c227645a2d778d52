"""Pool addresses. A published route is its own lease; if Consul has lost it, the object's status restores it."""

import itertools
from collections.abc import Iterator, Sequence

from exporter.model.claims import address_claim
from exporter.model.fields import canonical_address, is_address
from exporter.model.findings import Broken, Findings
from exporter.model.objects import Namespaced
from exporter.model.pools import Pool
from exporter.model.routes import Route
from exporter.plan.contest import Ledger
from exporter.plan.routing.context import Context
from exporter.sources.classes import Choice
from exporter.sources.draft import AddressWish, Draft
from exporter.sources.interface import ShownLease
from exporter.sources.registry import SOURCES


class Leases:
    """Which addresses each object already has a right to."""

    def __init__(self, context: Context, findings: Findings) -> None:
        self._context, self._findings = context, findings
        self.own = {name: Pool(config.pool) for name, config in context.configs.items()}
        self.shared = {name: Pool(config.shared_pool) for name, config in context.configs.items()}
        self.fixed = {config.address for config in context.configs.values()}
        self.fixed |= {config.address for _, config in context.stored_configs.values()}
        self.approvals: set[str] = set()
        self.revoked: set[str] = set()  # owners whose lease an approval has ended
        self.restored: dict[str, tuple[str, ...]] = {}
        # Who is on each address: the cluster and namespace, and the port.
        self._users: dict[str, set[tuple[str, str, int | None]]] = {}
        for stored in context.stored_routes:
            for each in stored.route.listeners if stored.route else ():
                if stored.route and each.address:
                    self._users.setdefault(each.address, set()).add((stored.cluster, stored.route.namespace, each.port))

    def restore(self, target: Namespaced, balancer: str) -> None:
        if shown := SOURCES[target.kind].shown_lease(target, Choice(balancer, "")):
            self.restore_shown(target, shown, balancer)

    def restore_shown(self, target: Namespaced, shown: ShownLease, balancer: str) -> None:
        """Call it for the oldest object first, broken or not."""
        if self._stored(target.owner, balancer):
            return
        tenant = (self._context.settings.cluster_id, target.namespace)
        for address in self._believable(target, shown, balancer):
            users = self._users.setdefault(address, set())
            if all(shown.ours and user[:2] == tenant and user[2] not in shown.ports for user in users):
                users.update((*tenant, port) for port in shown.ports or [0])
                self.restored[target.owner] = (*self.restored.get(target.owner, ()), address)

    def _believable(self, target: Namespaced, shown: ShownLease, balancer: str) -> list[str]:
        valid = map(canonical_address, filter(is_address, shown.addresses))
        addresses = [each for each in valid if each not in self.fixed]
        if shown.tenant_can_write:
            return [each for each in addresses if each in self.own[balancer]]
        # A status that we wrote was a lease, even if the pool has since shrunk past it.
        was_leased = shown.ours and target.owner not in self._context.own_routes
        return [each for each in addresses if was_leased or self._is_leasable(each, balancer)]

    def settled(self, draft: Draft, wish: AddressWish) -> list[str]:
        """The addresses that need no allocation: the requested one, and those already leased."""
        had = self._stored(draft.owner, draft.balancer) or self.restored.get(draft.owner, ())
        needed = [
            a for a in had if not wish.requested or a == wish.requested or _version(a) != _version(wish.requested)
        ]
        kept = [address for address in needed if self._may_keep(address, draft)]
        if wish.requested:
            if wish.requested not in kept and not self._is_leasable(wish.requested, draft.balancer):
                pools = self.own[draft.balancer].ranges + self.shared[draft.balancer].ranges
                why = "a balancer's own address" if wish.requested in self.fixed else "outside the pools"
                raise Broken(
                    f"loadBalancerIP {wish.requested} is {why}; pick one from balancer {draft.balancer}'s "
                    f"({', '.join(each.text for each in pools) or 'it has none'}), or remove it"
                )
            if wish.requested in self.shared[draft.balancer]:
                return [wish.requested]
            kept = [wish.requested, *(address for address in kept if address != wish.requested)]
        else:
            kept.sort(key=lambda address: _version(address) != wish.versions[0])
        return kept[: len(wish.versions)]

    def _stored(self, owner: str, balancer: str) -> tuple[str, ...]:
        routes = [each.route for each in self._context.own_routes.get(owner, ()) if each.balancer == balancer]
        return routes[0].leases if routes and routes[0] else ()

    def _is_leasable(self, address: str, balancer: str) -> bool:
        return address not in self.fixed and (address in self.own[balancer] or address in self.shared[balancer])

    def _may_keep(self, address: str, draft: Draft) -> bool:
        if self._is_leasable(address, draft.balancer):
            return True
        verdict = self._context.guards.verdict("lease", "hold", "", [draft.owner, address])
        if verdict.approved and verdict.digest:
            self.approvals.add(verdict.digest)
            self.revoked.add(draft.owner)
            return False
        self._findings.error(
            draft.owner,
            f"{draft.owner} holds {address}, which is no longer in a pool of balancer {draft.balancer}, and keeps it; "
            f"restore the pool, or take the address away with: {verdict.command}",
        )
        return True


class Allocator:
    """Hands out the lowest free addresses."""

    def __init__(self, leases: Leases, *ledgers: Ledger) -> None:
        self._leases, self._ledgers = leases, ledgers
        self._free: dict[tuple[str, int], Iterator[str]] = {}

    def complete(self, draft: Draft, wish: AddressWish, settled: Sequence[str]) -> list[str]:
        pool, addresses = self._leases.own[draft.balancer], list(settled)
        if addresses and addresses[0] in self._leases.shared[draft.balancer]:
            return addresses
        missing = [version for version in wish.versions if version not in map(_version, addresses)]
        if len(wish.versions) == 1:
            # A proxy can listen on either IP version, whichever one its backends use.
            missing = [] if addresses else [v for v in (*wish.versions, 4, 6) if pool.has_version(v)][:1]
        offers = {version: next(self._candidates(draft.balancer, version), None) for version in missing}
        addresses += filter(None, offers.values())
        if not addresses or (wish.needs_all and not all(offers.values())):
            self._put_back(draft.balancer, offers)
            if not pool.ranges:
                raise Broken(f"balancer {draft.balancer} has no pool in this cluster; set pools.{draft.balancer}")
            lacking = " or ".join(f"IPv{version}" for version, offer in offers.items() if not offer)
            raise Broken(
                f"the pool of balancer {draft.balancer} ({', '.join(each.text for each in pool.ranges)}) is exhausted: "
                f"it has no free {lacking} address; widen pools.{draft.balancer}, or release an address"
            )
        return sorted(addresses, key=lambda address: _version(address) != wish.versions[0])

    def _candidates(self, balancer: str, version: int) -> Iterator[str]:
        if (balancer, version) not in self._free:
            self._free[balancer, version] = filter(self._is_free, self._leases.own[balancer].ascending(version))
        return self._free[balancer, version]

    def _put_back(self, balancer: str, offers: dict[int, str | None]) -> None:
        for version, offer in offers.items():
            if offer:
                self._free[balancer, version] = itertools.chain([offer], self._free[balancer, version])

    def _is_free(self, address: str) -> bool:
        resource = address_claim(address, "", None).resource
        return address not in self._leases.fixed and not any(resource in ledger for ledger in self._ledgers)


def with_addresses(route: Route, addresses: Sequence[str], shared_pool: Pool) -> Route:
    listeners = [each.model_copy(update={"address": address}) for address in addresses for each in route.listeners]
    shared = any(address in shared_pool for address in addresses)
    return route.model_copy(update={"listeners": tuple(listeners), "shared": shared})


def _version(address: str) -> int:
    return 6 if ":" in address else 4
