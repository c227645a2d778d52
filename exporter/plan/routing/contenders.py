"""What each draft asks for in the contest, and what each published route defends."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from exporter.model.claims import Claim, address_claim, listener_claims, rule_claims
from exporter.model.findings import Findings
from exporter.model.objects import WithStatus
from exporter.model.routes import Route
from exporter.plan.contest import Clash, Contender, ForeignOwner, Holder, Incumbents, Ledger
from exporter.plan.guards.marker import markers
from exporter.plan.routing.context import Context
from exporter.plan.routing.holding import refreshed
from exporter.plan.routing.leases import Leases, with_addresses
from exporter.plan.routing.stored import namespace_of
from exporter.sources.draft import Draft


def addressed(draft: Draft, addresses: Sequence[str], leases: Leases) -> Route:
    return with_addresses(draft.route, addresses, leases.shared[draft.balancer]) if draft.wish else draft.route


def contender(draft: Draft, route: Route, context: Context) -> Contender:
    if not draft.by_rule:
        return Contender(draft.owner, context.claims_of(draft.balancer, route))
    # It loses only if it gets none of its paths.
    where = (context.settings.cluster_id, context.claim_configs[draft.balancer])
    rules = [(rule, rule_claims(route, each, rule, *where)) for each in route.listeners for rule in each.rules]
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
    found = {
        owner: [claim for stored in routes for claim in context.stored_claims(stored)]
        for owner, routes in context.own_routes.items()
        if owner not in leases.revoked
    }
    for owner, addresses in leases.restored.items():
        claims = found.setdefault(owner, [])
        if wanted := [each for each in settled.get(owner, ()) if each in addresses]:
            claims += context.claims_of(drafts[owner].balancer, addressed(drafts[owner], wanted, leases))
        else:
            claims += [address_claim(each, namespace_of(owner), context.settings.cluster_id) for each in addresses]

    def if_broken(owner: str) -> list[Claim]:
        routes = [stored.route for stored in context.own_routes.get(owner, ()) if stored.route]
        given_up = routes and not any(refreshed(each, owner, context, Findings()) for each in routes)
        return [] if given_up else found.get(owner, [])

    return Incumbents(found, if_broken)


def facing_other_clusters(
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

    def facing(each: Contender) -> Contender:
        namespace = namespace_of(each.owner)
        barred = {
            claim: Clash(claim.resource, holder)
            for claim in each.claims
            if claim.terms not in (old := had.get((namespace, claim.resource), ()))
            for terms in old
            for holder in elsewhere.holders(Claim(claim.resource, terms))
            if namespace_of(holder if isinstance(holder, str) else holder.owner) != namespace
        }
        return replace(each, barred=barred, outlives=gone.get(namespace, ())) if barred or namespace in gone else each

    return list(map(facing, contenders))


def served_first(contenders: Sequence[Contender], context: Context) -> list[Contender]:
    """If Consul has lost an object's route, a status of ours shows that it was served. It is no mere newcomer."""

    def was_served(owner: str) -> bool:
        found = context.objects.get(owner)
        has_status = isinstance(found, WithStatus) and found.status.ours and bool(found.status.addresses)
        return has_status and owner not in context.own_routes

    return sorted(contenders, key=lambda each: not was_served(each.owner))


def heirs_first(
    contenders: Sequence[Contender], published: Mapping[str, Sequence[Claim]], broken: Collection[str]
) -> list[Contender]:
    """What an object gives up goes to an heir in its own namespace, so that a rename keeps its hosts and ports.

    The heir goes before older newcomers. Nor does the old name stop it where another cluster still publishes that.
    """
    asking = {each.owner: each for each in contenders}
    given_up: dict[str, dict[Hashable, Hashable]] = {}  # by namespace: each resource's old terms
    for owner, claims in published.items():
        asked = dict(asking[owner].claims) if owner in asking else {}
        if owner not in broken and (dropped := [claim for claim in claims if claim.resource not in asked]):
            given_up.setdefault(namespace_of(owner), {}).update(dropped)
    if not given_up:
        return list(contenders)
    heirs, others = [], []
    for each in contenders:
        estate = given_up.get(namespace_of(each.owner), {})
        wanted = [claim for claim in each.claims if claim.resource in estate] if estate else []
        # Equal terms are what every route has on a shared port, and make no heir.
        if any(estate[claim.resource] != claim.terms for claim in wanted):
            heirs.append(replace(each, inherits={claim.resource for claim in wanted}))
        else:
            others.append(each)
    return heirs + others
