"""Plans every key under `balancers/`."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from exporter.model.balancer_keys import config_key, group_name
from exporter.model.findings import Findings
from exporter.model.go_json import without_decomposed
from exporter.model.keys import cluster_owner, size_problem
from exporter.model.published import Entry, owned
from exporter.model.routes import Route, encode
from exporter.plan.result import ServedRoute, Status, Verdict, WriteBack
from exporter.plan.routing.balancer_guards import balancer_verdicts
from exporter.plan.routing.certifying import certified, expiries
from exporter.plan.routing.context import Context
from exporter.plan.routing.drafting import Drafts, draft_routes
from exporter.plan.routing.feedback import plan_feedback
from exporter.plan.routing.groups import Groups
from exporter.plan.routing.holding import last_good
from exporter.plan.routing.leases import Leases
from exporter.plan.routing.other_clusters import warn_of_disagreements
from exporter.plan.routing.placing import Placer


@dataclass(frozen=True)
class Balancing:
    entries: dict[str, Entry]
    owners: dict[str, str]  # of published routes
    routes: list[ServedRoute]
    statuses: list[Status]
    write_backs: list[WriteBack]
    verdicts: list[Verdict]
    approvals: set[str]  # the digests that were used
    findings: Findings
    drafted: Drafts = field(default_factory=Drafts)
    allocated: Collection[str] = ()  # the owners whose every address was just handed out
    expiries: Mapping[str, datetime] = field(default_factory=dict)  # by owner: when time alone changes its plan


def plan_balancers(context: Context, staying: Collection[str] = ()) -> Balancing:
    """`staying` are published keys that a guard keeps although nothing asks for them."""
    findings = Findings()
    groups = {name: Groups(context, name, findings) for name in context.configs}

    # Draft: each object's route as it asks for it, within its balancer's policy and its target's support.
    drafted = draft_routes(context, groups, findings)

    # Place: addresses, contests and limits.
    leases = Leases(context, findings)
    leases.restore_all(drafted.claimed, {draft.owner: draft for draft in drafted.drafts})
    placer = Placer(context, leases, findings)
    routes, stuck = placer.place(drafted.drafts, drafted.broken, staying)
    leases.report_renumbered(drafted.claimed, routes)

    # Fall back: an object that is broken or has lost keeps its last good route.
    entries: dict[str, Entry] = {}
    routes += _last_good_routes(context, stuck - leases.revoked, entries, findings)

    # Certify: a certificate serves only the hosts that its own route has won.
    routes = sorted(certified(context, routes, findings), key=lambda each: each.key)

    # Write: the keys, and what goes back to the cluster.
    entries = _storable(_documents(context, routes, groups, placer.values), context, findings) | entries
    statuses, write_backs = plan_feedback(context, drafted.claimed, routes, leases.restored, findings)
    warn_of_disagreements(context, findings)
    owners = {stored.key: owner for owner, found in context.own_routes.items() for stored in found}
    verdicts = list(balancer_verdicts(context))
    return Balancing(
        entries,
        owners,
        routes,
        statuses,
        write_backs,
        verdicts,
        leases.approvals,
        findings,
        drafted,
        placer.allocated,
        expiries(context, routes),
    )


def _last_good_routes(
    context: Context, owners: Collection[str], untouched: dict[str, Entry], findings: Findings
) -> Iterator[ServedRoute]:
    """Adds to `untouched` the values that this release cannot write again. Agents would drop a route whose key went."""
    for stored in (each for owner in owners for each in context.own_routes.get(owner, ())):
        if stored.balancer not in context.configs:
            continue
        route = last_good(stored, stored.route, context, findings) if stored.route else None
        if route:
            yield ServedRoute(stored.balancer, stored.key, stored.owner, route, held=True)
        if stored.route is None or (stored.outline and route == stored.route):
            untouched[stored.key] = owned(context.published.entries[stored.key].value, stored.owner, held=True)


def _documents(
    context: Context,
    routes: Sequence[ServedRoute],
    groups: Mapping[str, Groups],
    encoded: Mapping[str, tuple[Route, str]],
) -> Iterator[tuple[str, Entry]]:
    settings = context.settings
    cluster = cluster_owner(settings.cluster_id)
    for name, config in context.configs.items():
        yield config_key(settings.kv_prefix, name, settings.cluster_id), owned(encode(config), cluster)
    used = {(name, group_name("", ready_only=False)) for name in groups} | set(context.scope.rest.groups)
    for each in routes:
        known, value = encoded.get(each.key, (None, ""))
        value = value if known is each.route else without_decomposed(encode(each.route))
        yield each.key, owned(value, cluster if each.route.kind == "Default" else each.owner, each.held)
        used |= groups_of(each.balancer, each.route)
    for key, route in context.kept.items():
        used |= groups_of(context.stored_keys[key].balancer, route)
    for balancer, name in used:
        if balancer in groups and (entry := groups[balancer].entry(name)):
            yield groups[balancer].key(name), entry


def groups_of(balancer: str, route: Route) -> set[tuple[str, str]]:
    return {(balancer, backend.group) for backend in route.backends.values() if backend.group}


def _storable(documents: Iterator[tuple[str, Entry]], context: Context, findings: Findings) -> dict[str, Entry]:
    entries = {}
    for key, entry in documents:
        if problem := size_problem(entry.value):
            findings.error(entry.owner, f"the value of {key} {problem}; select fewer nodes or pods")
            # Old node addresses are harmless, but old pod addresses may be another tenant's by now.
            if (last := context.published.entries.get(key)) and not entry.held:
                entries[key] = owned(last.value, entry.owner, held=True)
        else:
            entries[key] = entry
    return entries
