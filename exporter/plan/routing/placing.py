"""Gives drafts their addresses, and settles their clashes within the cluster and with other clusters."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from exporter.model.claims import Claim, Slot, address_claim, listener_claims, route_claims, rule_claim, rule_claims
from exporter.model.findings import Broken, Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import size_problem
from exporter.model.routes import Route, encode
from exporter.plan.contest import Clash, Contender, ForeignOwner, Holder, Incumbents, Ledger, Settlement, settle
from exporter.plan.result import ServedRoute
from exporter.plan.routing.context import Context, StoredRoute
from exporter.plan.routing.holding import refreshed
from exporter.plan.routing.leases import Allocator, Leases, with_addresses
from exporter.sources.draft import Draft


@dataclass(frozen=True)
class Placer:
    context: Context
    leases: Leases
    findings: Findings

    def place(
        self, drafts: Sequence[Draft], broken: Collection[str], staying: Collection[str]
    ) -> tuple[list[ServedRoute], set[str]]:
        """The routes that can be served, and the owners that must hold. `staying` are keys that a guard keeps."""
        held, settled = set(broken), {}
        for draft in drafts:
            try:
                settled[draft.owner] = self.leases.settled(draft, draft.wish) if draft.wish else []
            except Broken as problem:
                self.findings.error(draft.owner, *problem.reasons)
                held.add(draft.owner)
        elsewhere = Ledger(self._claims_elsewhere(staying))
        incumbents = self._incumbents(drafts, settled)
        while True:
            active = [draft for draft in drafts if draft.owner not in held]
            outcome = settle(
                [self._contender(each, settled[each.owner]) for each in active], incumbents, held, elsewhere
            )
            winners = [draft for draft in active if draft.owner not in outcome.losers]
            served, failed = self._finish(winners, settled, outcome, elsewhere)
            # One that fails this late keeps its old route, whose place may have gone to another.
            late = {owner: problem for owner, problem in failed.items() if incumbents.claims.get(owner)}
            for owner, failure in (late or failed).items():
                self.findings.error(owner, *failure.reasons)
                held.add(owner)
            if not late:
                self._report(served, outcome, elsewhere)
                return served, held | set(outcome.losers)

    def _claims(self, stored: StoredRoute) -> list[Claim]:
        config = self.context.config_of(stored)
        if stored.route and config:
            return route_claims(stored.route, stored.cluster, config)
        leases = stored.route.leases if stored.route else ()
        return [address_claim(address, "", stored.cluster) for address in leases]

    def _claims_elsewhere(self, staying: Collection[str]) -> Iterator[tuple[Holder, Claim]]:
        for stored in self.context.stored_routes:
            if stored.cluster != self.context.settings.cluster_id:
                yield from ((ForeignOwner(stored.owner, stored.cluster), claim) for claim in self._claims(stored))
            elif stored.key in staying:
                yield from ((stored.owner, claim) for claim in self._claims(stored))

    def _incumbents(self, drafts: Sequence[Draft], settled: Mapping[str, Sequence[str]]) -> Incumbents:
        found = {
            owner: [claim for stored in routes for claim in self._claims(stored)]
            for owner, routes in self.context.own_routes.items()
            if owner not in self.leases.revoked
        }
        by_owner = {draft.owner: draft for draft in drafts}
        for owner, addresses in self.leases.restored.items():
            claims = found.setdefault(owner, [])
            if set(addresses) & set(settled.get(owner, ())):
                claims += self._contender(by_owner[owner], [each for each in settled[owner] if each in addresses]).needs
            else:
                namespace, cluster = owner.split("/")[1], self.context.settings.cluster_id
                claims += [address_claim(address, namespace, cluster) for address in addresses]

        def if_broken(owner: str) -> list[Claim]:
            routes = [stored.route for stored in self.context.own_routes.get(owner, ()) if stored.route]
            given_up = routes and not any(refreshed(each, owner, self.context, Findings()) for each in routes)
            return [] if given_up else found.get(owner, [])

        return Incumbents(found, if_broken)

    def _addressed(self, draft: Draft, addresses: Sequence[str]) -> Route:
        return with_addresses(draft.route, addresses, self.leases.shared[draft.balancer]) if draft.wish else draft.route

    def _contender(self, draft: Draft, addresses: Sequence[str]) -> Contender:
        route = self._addressed(draft, addresses)
        where = (self.context.settings.cluster_id, self.context.configs[draft.balancer])
        if not draft.by_rule:
            return Contender(draft.owner, route_claims(route, *where))
        # It loses only if it gets none of its paths.
        rules = [(rule, rule_claims(route, each, rule, *where)) for each in route.listeners for rule in each.rules]
        paths = [claims for rule, claims in rules if rule.match != "default"]
        defaults = [claims for rule, claims in rules if rule.match == "default"]
        needs = [claim for listener in route.listeners for claim in listener_claims(route, listener, *where)]
        return Contender(draft.owner, needs, paths or defaults, defaults if paths else ())

    def _finish(
        self, winners: Sequence[Draft], settled: Mapping[str, Sequence[str]], outcome: Settlement, elsewhere: Ledger
    ) -> tuple[list[ServedRoute], dict[str, Broken]]:
        allocator = Allocator(self.leases, outcome.ledger, elsewhere)
        served, failed = [], {}
        for draft in winners:
            try:
                addresses = allocator.complete(draft, draft.wish, settled[draft.owner]) if draft.wish else []
                route = self._without(self._addressed(draft, addresses), draft.balancer, outcome.denied[draft.owner])
                if problem := size_problem(without_decomposed(encode(route))):
                    raise Broken(f"its route {problem}; use fewer rules, attributes or pod backends")
                served.append(
                    ServedRoute(draft.balancer, self.context.key_of(draft.balancer, route), draft.owner, route)
                )
            except Broken as problem:
                failed[draft.owner] = problem
        return served, failed

    def _without(self, route: Route, balancer: str, denied: Mapping[Claim, Clash]) -> Route:
        if not denied:
            return route
        where = (self.context.settings.cluster_id, self.context.configs[balancer])
        listeners = []
        for listener in route.listeners:
            if rules := tuple(r for r in listener.rules if rule_claim(route, listener, r, *where) not in denied):
                listeners.append(listener.model_copy(update={"rules": rules}))
        used = {rule.backend for listener in listeners for rule in listener.rules}
        backends = {name: backend for name, backend in route.backends.items() if name in used}
        return route.model_copy(update={"listeners": tuple(listeners), "backends": backends})

    def _report(self, served: Sequence[ServedRoute], outcome: Settlement, elsewhere: Ledger) -> None:
        for owner, clash in outcome.losers.items():
            self.findings.error(owner, _refusal(owner, clash))
        for each in served:
            for claim, clash in outcome.denied[each.owner].items():
                is_default = isinstance(claim.resource, Slot) and claim.resource.kind == "default"
                report = self.findings.warn if is_default else self.findings.error
                report(each.owner, _refusal(each.owner, clash))
            claims = route_claims(each.route, self.context.settings.cluster_id, self.context.configs[each.balancer])
            if both := next(filter(None, (elsewhere.clash(each.owner, claim) for claim in claims)), None):
                self.findings.warn(
                    each.owner,
                    f"{both.resource} is also published by {both.holder}, and the lowest undrained clusterId gets it; "
                    "make the two agree, or move one",
                )


def _refusal(owner: str, clash: Clash) -> str:
    if isinstance(clash.holder, ForeignOwner) and clash.holder.owner == owner:
        remedy = (
            "to serve it from both, give both the same source ranges and protocol, and share it "
            '(load-balancer-service-per-cluster: "false", or a loadBalancerIP from sharedPool)'
        )
    else:
        remedy = "choose another, or have the holder give it up"
    return f"{clash.resource} is held by {clash.holder}, so {owner} does not get it; {remedy}"
