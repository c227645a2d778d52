"""Gives drafts their addresses, and settles their clashes within the cluster and with other clusters."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace

from exporter.frozen import frozen
from exporter.model.claims import Claim, Slot, address_claim, listener_claims, rule_claim, rule_claims
from exporter.model.codec import encode
from exporter.model.findings import Broken, Findings
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import size_problem
from exporter.model.objects import WithStatus
from exporter.model.route import Route, backends_of, login_backends
from exporter.planner.contest import Clash, Contender, ForeignOwner, Holder, Incumbents, Ledger, Settlement, settle
from exporter.planner.context import Context, namespace_of
from exporter.planner.drafting import Capacity, Groups
from exporter.planner.guards import markers
from exporter.planner.hosts import Bars, within_own_paths
from exporter.planner.last_good import refreshed
from exporter.planner.leases import Allocator, Leases, OverLimit, PoolShares, Quotas, with_addresses
from exporter.planner.result import ServedRoute
from exporter.sources.base import Draft


def addressed(draft: Draft, addresses: Sequence[str], leases: Leases) -> Route:
    return with_addresses(draft.route, addresses, leases.shared[draft.balancer]) if draft.wish else draft.route


def contender(draft: Draft, route: Route, context: Context) -> Contender:
    if not draft.by_rule:
        return Contender(draft.owner, context.claims_of(draft.balancer, route))
    # It loses only if it gets none of its paths.
    where = (context.settings.cluster_id, context.claim_configs[draft.balancer])
    rules = [
        (rule, rule_claims(route, listener, rule, *where)) for listener in route.listeners for rule in listener.rules
    ]
    paths = [claims for rule, claims in rules if rule.match != "default"]
    defaults = [claims for rule, claims in rules if rule.match == "default"]
    needs = [claim for listener in route.listeners for claim in listener_claims(route, listener, *where)]
    return Contender(draft.owner, needs, paths or defaults, defaults if paths else ())


def claims_elsewhere(context: Context, staying: Collection[str]) -> Iterator[tuple[Holder, Claim]]:
    """Those of other clusters, and of the routes that a guard keeps."""
    for stored in context.stored_routes:
        if stored.cluster != context.settings.cluster_id:
            holder = ForeignOwner(stored.owner, stored.cluster)
            yield from ((holder, claim) for claim in context.stored_claims(stored))
        elif stored.key in staying:
            yield from ((stored.owner, claim) for claim in context.stored_claims(stored))


def incumbents(
    context: Context, leases: Leases, drafts: Mapping[str, Draft], settled: Mapping[str, Sequence[str]]
) -> Incumbents:
    """A lease that a status has restored counts as published."""
    claims_by_owner = {
        owner: [claim for stored in routes for claim in context.stored_claims(stored)]
        for owner, routes in context.own_routes.items()
        if owner not in leases.revoked
    }
    for owner, addresses in leases.restored.items():
        claims = claims_by_owner.setdefault(owner, [])
        if wanted := [address for address in settled.get(owner, ()) if address in addresses]:
            claims += context.claims_of(drafts[owner].balancer, addressed(drafts[owner], wanted, leases))
        else:
            claims += [
                address_claim(address, namespace_of(owner), context.settings.cluster_id) for address in addresses
            ]

    def if_broken(owner: str) -> list[Claim]:
        routes = [stored.route for stored in context.own_routes.get(owner, ()) if stored.route]
        given_up = routes and not any(refreshed(route, owner, context, Findings()) for route in routes)
        return [] if given_up else claims_by_owner.get(owner, [])

    return Incumbents(claims_by_owner, if_broken)


def _facing_other_clusters(
    contenders: Sequence[Contender], published: Mapping[str, Sequence[Claim]], context: Context, elsewhere: Ledger
) -> list[Contender]:
    """Adds to each what it may take from other clusters' routes, and what it may not.

    It may take from an object of its own namespace that is gone. It may not turn what its namespace shares with
    another, such as an HTTP port, into its own, although an incumbent or an heir is otherwise free to change its terms.
    """
    if elsewhere.is_empty:
        return list(contenders)
    gone: dict[str, set[Holder]] = {}
    for cluster, marker in markers(context.settings.kv_prefix, context.published).items():
        for owner in marker.gone:
            gone.setdefault(namespace_of(owner), set()).add(ForeignOwner(owner, cluster))
    had: dict[tuple[str, Hashable], set[Hashable]] = {}
    for owner, claims in published.items():
        for claim in claims:
            had.setdefault((namespace_of(owner), claim.resource), set()).add(claim.terms)

    def facing(candidate: Contender) -> Contender:
        namespace = namespace_of(candidate.owner)
        barred = {
            claim: Clash(claim.resource, holder)
            for claim in candidate.claims
            if claim.terms not in (old := had.get((namespace, claim.resource), ()))
            for terms in old
            for holder in elsewhere.holders(Claim(claim.resource, terms))
            if namespace_of(holder if isinstance(holder, str) else holder.owner) != namespace
        }
        return (
            replace(candidate, barred=barred, outlives=gone.get(namespace, ()))
            if barred or namespace in gone
            else candidate
        )

    return list(map(facing, contenders))


def _served_first(contenders: Sequence[Contender], context: Context) -> list[Contender]:
    """If Consul has lost an object's route, a status of ours shows that it was served. It is no mere newcomer."""

    def was_served(owner: str) -> bool:
        subject = context.objects.get(owner)
        has_status = isinstance(subject, WithStatus) and subject.status.ours and bool(subject.status.addresses)
        return has_status and owner not in context.own_routes

    return sorted(contenders, key=lambda candidate: not was_served(candidate.owner))


def _heirs_first(
    contenders: Sequence[Contender], published: Mapping[str, Sequence[Claim]], broken: Collection[str]
) -> list[Contender]:
    """What an object gives up goes to an heir in its own namespace, so that a rename keeps its hosts and ports.

    The heir goes before older newcomers. Nor does the old name stop it where another cluster still publishes that.
    """
    asking = {candidate.owner: candidate for candidate in contenders}
    given_up: dict[str, dict[Hashable, Hashable]] = {}  # by namespace: each resource's old terms
    for owner, claims in published.items():
        asked = dict(asking[owner].claims) if owner in asking else {}
        if owner not in broken and (dropped := [claim for claim in claims if claim.resource not in asked]):
            given_up.setdefault(namespace_of(owner), {}).update(dropped)
    if not given_up:
        return list(contenders)
    heirs, others = [], []
    for candidate in contenders:
        estate = given_up.get(namespace_of(candidate.owner), {})
        wanted = [claim for claim in candidate.claims if claim.resource in estate] if estate else []
        # Equal terms are what every route has on a shared port, and make no heir.
        if any(estate[claim.resource] != claim.terms for claim in wanted):
            heirs.append(replace(candidate, inherits={claim.resource for claim in wanted}))
        else:
            others.append(candidate)
    return heirs + others


@frozen
class Placer:
    context: Context
    leases: Leases
    groups: Mapping[str, Groups]  # by balancer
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
        contenders = _facing_other_clusters(contenders, defending.claims, context, elsewhere)
        contenders = _heirs_first(_served_first(contenders, context), defending.claims, stuck)
        bars = Bars(context)
        while True:
            contenders = [candidate for candidate in contenders if candidate.owner not in stuck]
            outcome = settle([bars.on(candidate) for candidate in contenders], defending, stuck, elsewhere)
            winners = [by_owner[candidate.owner] for candidate in contenders if candidate.owner not in outcome.losers]
            last_good = {
                stored.key: owner for owner in (*stuck, *outcome.losers) for stored in context.own_routes.get(owner, ())
            }
            keeping = {*staying, *last_good}
            capacity = Capacity(context, self.groups)
            served, failed = self._complete(winners, routes, outcome, elsewhere, keeping, capacity)
            # A last good route that has lost every node port goes, and so keeps no host.
            if bars.revise(
                served, {*staying, *(key for key, owner in last_good.items() if defending.if_broken(owner))}
            ):
                continue
            # A newcomer that finds no address has won nothing, and may find one once these are out of the way.
            decisive = {o: why for o, why in failed.items() if defending.claims.get(o) or isinstance(why, OverLimit)}
            for owner, failure in (decisive or failed).items():
                self.findings.error(owner, *failure.reasons)
                stuck.add(owner)
            if not decisive:
                self._report(served, outcome, elsewhere)
                for owner, reason in capacity.closings.items():
                    self.findings.error(owner, reason)
                return within_own_paths(context, served, self.findings), stuck | set(outcome.losers)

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
        capacity: Capacity,
    ) -> tuple[list[ServedRoute], dict[str, Broken]]:
        """Gives each winner the addresses that it lacks, and checks it against the limits."""
        context, served = self.context, []
        failed: dict[str, Broken] = {}
        winners = [self._without(draft, outcome.denied[draft.owner]) for draft in winners]
        shares = PoolShares(context, winners, routes, keeping)
        allocator = Allocator(context, self.leases, shares, outcome.ledger, elsewhere)
        quotas = Quotas(context, winners, {*keeping, *(stored.key for stored in context.joined_routes)})
        self.allocated.clear()
        for draft in (draft for draft in winners if draft.wish):
            try:
                shares.request(draft, routes[draft.owner].leases)
                allocator.offer(draft, routes[draft.owner].leases)
            except OverLimit as problem:
                failed[draft.owner] = problem
        # Requests go first. Were one refused for an allocation's sake, that could then get the very address, and
        # the next run would find room for both. Next come the objects that an address waits for.
        in_turn = sorted(
            winners, key=lambda draft: (_requests_no_address(draft), not allocator.is_awaited(draft.owner))
        )
        for draft in (draft for draft in in_turn if draft.owner not in failed):
            had = routes[draft.owner].leases if draft.wish else ()
            route, addresses, key = draft.route, list(had), context.key_of(draft.balancer, draft.route)
            try:
                if draft.wish:
                    addresses = allocator.complete(draft, draft.wish, had)
                    is_ready = tuple(addresses) == had and not outcome.denied[draft.owner]
                    route = routes[draft.owner] if is_ready else addressed(draft, addresses, self.leases)
                self._encode(key, route)
                quotas.take(draft.owner, draft.balancer, route)
                route = capacity.take(draft.owner, draft.balancer, route)
            except Broken as problem:
                allocator.give_back(draft, (address for address in addresses if address not in had))
                failed[draft.owner] = problem
                continue
            allocator.offer(draft, addresses)
            shares.take(draft, addresses)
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
        used = backends_of(listeners) | login_backends(route.filters)
        backends = {name: backend for name, backend in route.backends.items() if name in used}
        return replace(draft, route=route.model_copy(update={"listeners": tuple(listeners), "backends": backends}))

    def _report(self, served: Sequence[ServedRoute], outcome: Settlement, elsewhere: Ledger) -> None:
        for owner, clash in outcome.losers.items():
            self.findings.error(owner, _refusal(owner, clash), rival=clash.local_holder)
        for winner in served:
            for claim, clash in outcome.denied[winner.owner].items():
                if isinstance(claim.resource, Slot) and claim.resource.kind == "default":
                    self.findings.warn(winner.owner, _refusal(winner.owner, clash))
                else:
                    self.findings.error(winner.owner, _refusal(winner.owner, clash), rival=clash.local_holder)
            claims = () if elsewhere.is_empty else self.context.claims_of(winner.balancer, winner.route)
            if both := next(filter(None, (elsewhere.clash(winner.owner, claim) for claim in claims)), None):
                self.findings.warn(winner.owner, self._disagreement(winner, both))

    def _disagreement(self, winner: ServedRoute, clash: Clash) -> str:
        ours, holder = winner.route, clash.holder
        twins = (
            stored.occupant
            for stored in self.context.foreign_routes
            if (stored.owner, stored.cluster) == holder
            and (stored.owner, stored.balancer) == (winner.owner, winner.balancer)
        )
        theirs = next(twins, None)
        is_udp = isinstance(clash.resource, Slot) and clash.resource.kind == "udp"
        lists = {(route.source_ranges, route.denied_ranges) for route in (ours, theirs or ours)}
        if theirs and theirs.shared and ours.shared and not is_udp and len(lists) > 1:
            return (
                f"{holder} has other source ranges. Each cluster applies its own to its share of the traffic, so a "
                "client that only one admits is refused part of the time; make the two agree"
            )
        return (
            f"{clash.resource} is also published by {holder}, and the lowest undrained clusterId gets it; "
            "make the two agree, or move one"
        )


def _requests_no_address(draft: Draft) -> bool:
    return not (draft.wish and draft.wish.requested)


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
