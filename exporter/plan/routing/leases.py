"""Pool addresses. A published route is its own lease; if Consul has lost it, the object's status restores it."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from exporter.model.fields import canonical_address, is_address
from exporter.model.findings import Broken, Findings
from exporter.model.objects import Namespaced
from exporter.model.pools import Pool
from exporter.model.routes import Route
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context
from exporter.sources.classes import Choice
from exporter.sources.draft import AddressWish, Draft
from exporter.sources.interface import ShownLease
from exporter.sources.registry import SOURCES

Socket = tuple[bool, int | None]  # whether it is UDP, and the port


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
        # By address, then by cluster, namespace and owner: the sockets that each has there.
        self._users: dict[str, dict[tuple[str, str, str], set[Socket]]] = {}
        cluster_id = context.settings.cluster_id
        for stored in context.stored_routes:
            is_gone = stored.cluster == cluster_id and stored.owner not in context.objects
            route = context.kept.get(stored.key) or (None if is_gone else stored.occupant)
            for each in route.listeners if route else ():
                if each.address:
                    user = (stored.cluster, stored.namespace, stored.owner)
                    sockets = self._users.setdefault(each.address, {}).setdefault(user, set())
                    sockets.add((each.protocol == "udp", each.port))

    def restore_all(self, claimed: Sequence[tuple[Namespaced, Choice]], drafts: Mapping[str, Draft]) -> None:
        """`claimed` comes the oldest first. What only we could have written goes before what a tenant could have."""
        found = [
            (target, shown, choice.balancer)
            for target, choice in claimed
            if choice.balancer and choice.balancer not in self._context.allocating
            if (shown := SOURCES[target.kind].shown_lease(target, choice)) and shown.addresses
        ]
        for target, shown, balancer in found:
            if self._is_outdated(target, shown, balancer):
                for address in self._stored(target.owner, balancer):
                    self._users[address].pop(self._user(target), None)
        for target, shown, balancer in sorted(found, key=lambda each: each[1].tenant_can_write):
            self.restore_shown(target, shown, balancer, drafts.get(target.owner))

    def restore(self, target: Namespaced, balancer: str) -> None:
        if shown := SOURCES[target.kind].shown_lease(target, Choice(balancer, "")):
            self.restore_shown(target, shown, balancer)

    def restore_shown(self, target: Namespaced, shown: ShownLease, balancer: str, draft: Draft | None = None) -> None:
        """Call it for the oldest object first, broken or not."""
        if self._stored(target.owner, balancer) and not self._is_outdated(target, shown, balancer):
            return
        user = self._user(target)
        sockets: set[Socket] = sockets_of(draft.route) if draft else {(False, port) for port in shown.ports}
        may_share = shown.ours or bool(draft and draft.wish and draft.wish.sharing_key)
        for address in self._believable(target, shown, balancer):
            self._context.scope.unsettle(target.owner)
            users = self._users.setdefault(address, {})
            # Whether another cluster's object is gone cannot be seen from here, and a status of ours outranks it.
            outranks = shown.ours and address in self.shared[balancer]
            rivals = {other: theirs for other, theirs in users.items() if other[0] == user[0] or not outranks}
            if all(may_share and other[:2] == user[:2] and not theirs & sockets for other, theirs in rivals.items()):
                users[user] = sockets
                self.restored[target.owner] = (*self.restored.get(target.owner, ()), address)

    def settled(self, draft: Draft, wish: AddressWish) -> list[str]:
        """The addresses that need no allocation: the requested ones, and those already leased."""
        requested = [each for each in (wish.requested, wish.also_requested) if each]
        had = self.restored.get(draft.owner) or self._stored(draft.owner, draft.balancer)
        needed = [each for each in had if each in requested or ip_version(each) not in map(ip_version, requested)]
        kept = [address for address in needed if self._may_keep(address, draft)]
        for address in requested:
            if address not in kept and not self._is_leasable(address, draft.balancer):
                pools = self.own[draft.balancer].ranges + self.shared[draft.balancer].ranges
                why = "a balancer's own address" if address in self.fixed else "outside the pools"
                raise Broken(
                    f"the requested address {address} is {why}; pick one from balancer {draft.balancer}'s "
                    f"({', '.join(each.text for each in pools) or 'it has none'}), or remove it"
                )
        if in_shared_pool := [address for address in requested if address in self.shared[draft.balancer]]:
            if in_shared_pool != requested:
                raise Broken(f"of its requested addresses, only {in_shared_pool[0]} is in sharedPool; use one pool")
            return requested
        kept.sort(key=lambda address: ip_version(address) != wish.versions[0])
        return list(dict.fromkeys([*requested, *kept]))[: max(len(wish.versions), len(requested))]

    def report_renumbered(self, claimed: Sequence[tuple[Namespaced, Choice]], served: Iterable[ServedRoute]) -> None:
        """Clients and DNS records still use the address that another controller gave an object."""
        leased = {each.owner: each.route.leases for each in served if each.balancer not in self._context.allocating}
        for target, choice in claimed:
            new = leased.get(target.owner)
            shown = SOURCES[target.kind].shown_lease(target, choice) if new else None
            if not (new and shown) or shown.ours or shown.tenant_can_write:
                continue
            if lost := [
                each for each in map(canonical_address, filter(is_address, shown.addresses)) if each not in new
            ]:
                self._findings.warn(
                    target.owner,
                    f"its status shows {', '.join(lost)}, and it is served at {', '.join(new)} instead; to keep an "
                    f"address, have it free and in pools.{choice.balancer} before the first run",
                )

    def _user(self, target: Namespaced) -> tuple[str, str, str]:
        return self._context.settings.cluster_id, target.namespace, target.owner

    def _is_outdated(self, target: Namespaced, shown: ShownLease, balancer: str) -> bool:
        """Whether its route has another address than we last gave its status, as after Consul was restored."""
        stored = self._stored(target.owner, balancer)
        if not (stored and shown.ours) or any(address in stored for address in shown.addresses):
            return False
        return bool(self._believable(target, shown, balancer))

    def _believable(self, target: Namespaced, shown: ShownLease, balancer: str) -> list[str]:
        valid = map(canonical_address, filter(is_address, shown.addresses))
        addresses = [each for each in valid if each not in self.fixed]
        if shown.tenant_can_write:
            return [each for each in addresses if each in self.own[balancer]]
        # A status that we wrote was a lease, even if the pool has since shrunk past it.
        was_leased = shown.ours and target.owner not in self._context.own_routes
        return [each for each in addresses if was_leased or self._is_leasable(each, balancer)]

    def _stored(self, owner: str, balancer: str) -> tuple[str, ...]:
        routes = [each.occupant for each in self._context.own_routes.get(owner, ()) if each.balancer == balancer]
        return routes[0].leases if routes and routes[0] else ()

    def _is_leasable(self, address: str, balancer: str) -> bool:
        return address not in self.fixed and (address in self.own[balancer] or address in self.shared[balancer])

    def _may_keep(self, address: str, draft: Draft) -> bool:
        if self._is_leasable(address, draft.balancer):
            return True
        self._context.scope.unsettle(draft.owner)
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


def with_addresses(route: Route, addresses: Collection[str], shared_pool: Pool) -> Route:
    listeners = [each.model_copy(update={"address": address}) for address in addresses for each in route.listeners]
    shared = bool(shared_pool.ranges) and any(address in shared_pool for address in addresses)
    return route.model_copy(update={"listeners": tuple(listeners), "shared": shared})


def sockets_of(route: Route) -> set[Socket]:
    return {(each.protocol == "udp", each.port) for each in route.listeners}


def ip_version(address: str) -> int:
    return 6 if ":" in address else 4
