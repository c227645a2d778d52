"""Gives drafts their addresses, and settles their clashes within the cluster and with other clusters."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from exporter.model.claims import Claim, Slot, rule_claim
from exporter.model.findings import Broken, Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import size_problem
from exporter.model.routes import Route, encode
from exporter.plan.contest import Clash, Contender, ForeignOwner, Ledger, Settlement, settle
from exporter.plan.result import ServedRoute
from exporter.plan.routing.allocating import Allocator
from exporter.plan.routing.contenders import (
    addressed,
    claims_elsewhere,
    contender,
    facing_other_clusters,
    heirs_first,
    incumbents,
    served_first,
)
from exporter.plan.routing.context import Context
from exporter.plan.routing.host_sharing import intrusions
from exporter.plan.routing.leases import Leases
from exporter.plan.routing.quotas import OverLimit, Quotas
from exporter.sources.draft import Draft


@dataclass(frozen=True)
class Placer:
    context: Context
    leases: Leases
    findings: Findings
    allocated: set[str] = field(default_factory=set)  # the owners whose every address was just handed out
    values: dict[str, tuple[Route, str]] = field(default_factory=dict)  # by key: a route, and its encoding

    def place(
        self, drafts: Sequence[Draft], broken: Collection[str], staying: Collection[str]
    ) -> tuple[list[ServedRoute], set[str]]:
        """The routes that can be served, and the owners that are stuck with their last good ones.

        `staying` are keys that a guard keeps. A draft that wins its contest can still fail a later step. What it had
        won is then free again, and what it had published is not, so the contest is repeated without it.
        """
        context, stuck = self.context, set(broken)
        by_owner = {draft.owner: draft for draft in drafts}
        settled = self._settle_addresses(drafts, stuck)
        routes = {owner: addressed(by_owner[owner], addresses, self.leases) for owner, addresses in settled.items()}
        elsewhere = Ledger(claims_elsewhere(context, staying))
        defending = incumbents(context, self.leases, by_owner, settled)
        contenders = [contender(by_owner[owner], route, context) for owner, route in routes.items()]
        contenders = facing_other_clusters(contenders, defending.claims, context, elsewhere)
        contenders = heirs_first(served_first(contenders, context), defending.claims, stuck)
        while True:
            contenders = [each for each in contenders if each.owner not in stuck]
            outcome = settle(contenders, defending, stuck, elsewhere)
            winners = [by_owner[each.owner] for each in contenders if each.owner not in outcome.losers]
            keeping = {*staying, *(s.key for o in (*stuck, *outcome.losers) for s in context.own_routes.get(o, ()))}
            served, failed = self._complete(winners, routes, outcome, elsewhere, keeping)
            if barred := self._barred(contenders, served, keeping):
                contenders = [barred.get(each.owner, each) for each in contenders]
                continue
            # A newcomer that finds no address has won nothing, and may find one once these are out of the way.
            decisive = {o: why for o, why in failed.items() if defending.claims.get(o) or isinstance(why, OverLimit)}
            for owner, failure in (decisive or failed).items():
                self.findings.error(owner, *failure.reasons)
                context.scope.unsettle(owner)
                stuck.add(owner)
            if not decisive:
                self._report(served, outcome, elsewhere)
                return served, stuck | set(outcome.losers)

    def _settle_addresses(self, drafts: Sequence[Draft], stuck: set[str]) -> dict[str, list[str]]:
        settled = {}
        for draft in drafts:
            try:
                settled[draft.owner] = self.leases.settled(draft, draft.wish) if draft.wish else []
            except Broken as problem:
                self.findings.error(draft.owner, *problem.reasons)
                stuck.add(draft.owner)
        return settled

    def _complete(
        self,
        winners: Sequence[Draft],
        routes: Mapping[str, Route],
        outcome: Settlement,
        elsewhere: Ledger,
        keeping: Collection[str],
    ) -> tuple[list[ServedRoute], dict[str, Broken]]:
        """Gives each winner the addresses that it lacks, and checks it against the limits."""
        context, served, failed = self.context, [], {}
        winners = [self._without(draft, outcome.denied[draft.owner]) for draft in winners]
        allocator = Allocator(self.leases, outcome.ledger, elsewhere, taken=context.scope.rest.leases)
        quotas = Quotas(context, winners, keeping)
        self.allocated.clear()
        for draft in winners:
            allocator.offer(draft, routes[draft.owner].leases if draft.wish else ())
        for draft in winners:
            had = routes[draft.owner].leases if draft.wish else ()
            route, addresses, key = draft.route, list(had), context.key_of(draft.balancer, draft.route)
            try:
                if draft.wish:
                    addresses = allocator.complete(draft, draft.wish, had)
                    is_ready = tuple(addresses) == had and not outcome.denied[draft.owner]
                    route = routes[draft.owner] if is_ready else addressed(draft, addresses, self.leases)
                    if allocator.may_add(draft, draft.wish, addresses):
                        context.scope.unsettle(draft.owner)
                self._encode(key, route)
                quotas.take(draft.owner, draft.balancer, route)
            except Broken as problem:
                allocator.give_back(draft, (each for each in addresses if each not in had))
                failed[draft.owner] = problem
                continue
            allocator.offer(draft, addresses)
            if addresses and not had:
                self.allocated.add(draft.owner)
            served.append(ServedRoute(draft.balancer, key, draft.owner, route))
        return served, failed

    def _encode(self, key: str, route: Route) -> None:
        if key not in self.values or self.values[key][0] is not route:
            self.values[key] = (route, without_decomposed(encode(route)))
        if problem := size_problem(self.values[key][1]):
            raise Broken(f"its route {problem}; use fewer rules, attributes or pod backends")

    def _without(self, draft: Draft, denied: Mapping[Claim, Clash]) -> Draft:
        if not denied:
            return draft
        route, where = draft.route, (self.context.settings.cluster_id, self.context.claim_configs[draft.balancer])
        listeners = []
        for listener in route.listeners:
            if rules := tuple(r for r in listener.rules if rule_claim(route, listener, r, *where) not in denied):
                listeners.append(listener.model_copy(update={"rules": rules}))
        used = {rule.backend for listener in listeners for rule in listener.rules}
        backends = {name: backend for name, backend in route.backends.items() if name in used}
        return replace(draft, route=route.model_copy(update={"listeners": tuple(listeners), "backends": backends}))

    def _barred(
        self, contenders: Sequence[Contender], served: Sequence[ServedRoute], keeping: Collection[str]
    ) -> dict[str, Contender]:
        """The contenders that `hostSharing` refuses more of their rules, with those rules barred."""
        refused: dict[str, dict[object, Clash]] = {}
        for owner, slot, victim in intrusions(self.context, served, keeping):
            refused.setdefault(owner, {})[slot] = Clash(slot, victim.holder, by_policy=True)
        barred = {}
        for each in (each for each in contenders if each.owner in refused):
            clashes = refused[each.owner]
            more = {claim: clashes[claim.resource] for claim in each.claims if claim.resource in clashes}
            if more.keys() - each.barred.keys():
                barred[each.owner] = replace(each, barred={**each.barred, **more})
        return barred

    def _report(self, served: Sequence[ServedRoute], outcome: Settlement, elsewhere: Ledger) -> None:
        scope = self.context.scope
        for owner, clash in outcome.losers.items():
            self.findings.error(owner, _refusal(owner, clash), rival=clash.local_holder)
            scope.unsettle(owner)
        for each in served:
            for claim, clash in outcome.denied[each.owner].items():
                if isinstance(claim.resource, Slot) and claim.resource.kind == "default":
                    self.findings.warn(each.owner, _refusal(each.owner, clash))
                else:
                    self.findings.error(each.owner, _refusal(each.owner, clash), rival=clash.local_holder)
                scope.unsettle(each.owner)
            claims = () if elsewhere.is_empty else self.context.claims_of(each.balancer, each.route)
            if both := next(filter(None, (elsewhere.clash(each.owner, claim) for claim in claims)), None):
                scope.unsettle(each.owner)
                self.findings.warn(
                    each.owner,
                    f"{both.resource} is also published by {both.holder}, and the lowest undrained clusterId gets it; "
                    "make the two agree, or move one",
                )


def _refusal(owner: str, clash: Clash) -> str:
    if clash.by_policy:
        return (
            f"{clash.resource} would take requests from {clash.holder}, and hostSharing keeps a host within one "
            f"namespace, so {owner} does not get it; choose another host, or move it to that namespace"
        )
    if isinstance(clash.holder, ForeignOwner) and clash.holder.owner == owner:
        remedy = (
            "to serve it from both, give both the same source ranges and protocol, and share it "
            '(load-balancer-service-per-cluster: "false", or a loadBalancerIP from sharedPool)'
        )
    else:
        remedy = "choose another, or have the holder give it up"
    return f"{clash.resource} is held by {clash.holder}, so {owner} does not get it; {remedy}"
