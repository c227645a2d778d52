"""Makes a plan, in these phases.

1. Nodes: which of them are listed.
2. Records: each exported Service's keys, and the catalog.
3. Routes: each claimed object's route, with its addresses and whatever it wins.
4. Guards: what a person must approve of the difference from what is published.
5. Hold: if deletions must wait, they are kept, and the routes are planned again around them.
6. Review: the findings that take the whole plan to see.

A *hold* is a guard's verdict that deletions must wait. A *broken* object is one that cannot be published as it stands.
Both keep keys that nothing asks for as they are, and such a key is marked `held`. contest.py has a worked example.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

from exporter.frozen import frozen
from exporter.model.findings import Finding, Findings
from exporter.model.keys import (
    balancer_prefix,
    cluster_owner,
    may_name_an_owner,
    node_list_key,
    parse_key,
    size_problem,
)
from exporter.model.objects import KeyPair, Snapshot
from exporter.model.published import (
    Entry,
    Published,
    StackState,
    agent_findings,
    changes,
    drains_among,
    instance_changes,
    json_object,
    owned,
)
from exporter.model.settings import Settings
from exporter.model.targets import no_consul, target_named
from exporter.planner.contest import Holder
from exporter.planner.context import Context, Scope, StoredRoute
from exporter.planner.deletions import DeletionGuard, Wanted, warn_of_leftovers, while_waiting
from exporter.planner.guards import (
    EXPOSURE,
    Guards,
    Marker,
    approval_command,
    emptied_lists,
    first_run_verdicts,
    markers,
    object_of,
)
from exporter.planner.hosts import HostRule, HostTable, broader, host_rules, stored_rules
from exporter.planner.moves import defaults_so_far, rename_verdicts, renames_under_way, under_new_names, with_old_names
from exporter.planner.nodes import Nodes
from exporter.planner.records import Exports, plan_catalog, plan_exports, published_by_this_cluster, takeover_of
from exporter.planner.result import Plan, ServedRoute, Verdict, balancer_plans
from exporter.planner.routes import Balancing, kept_addresses, plan_balancers
from exporter.sources.gateway.totals import with_totals
from exporter.sources.tls import key_pairs


@frozen
class Inputs:
    settings: Settings
    snapshot: Snapshot
    published: Published
    now: datetime
    stack: StackState = StackState()
    datacenter: str = ""
    recently_deleted: frozenset[int] = frozenset()  # the flags of objects that count towards the deletion guard


@frozen
class Decided:
    """A plan that has yet to be reviewed, and what went into it."""

    plan: Plan
    context: Context
    exports: Exports
    balancing: Balancing
    before: dict[str, Entry]  # this cluster's published keys, each with its owner


def make_plan(inputs: Inputs) -> Plan:
    return across_renames(inputs, whole_plan)


def across_renames(inputs: Inputs, planner: Callable[[Inputs], Plan]) -> Plan:
    """`planner` sees each balancer under one name."""
    settings = inputs.settings
    if not (renames := renames_under_way(settings, inputs.published)):
        return planner(inputs)
    guards = Guards(settings, inputs.stack, inputs.datacenter)
    of_renames = {verdict.digest for verdict in rename_verdicts(renames, guards).values()}
    other_approvals = tuple(digest for digest in settings.approve if digest not in of_renames)
    renamed = replace(
        inputs,
        settings=settings.model_copy(update={"approve": other_approvals}),
        published=under_new_names(inputs.published, renames, settings.kv_prefix),
    )
    return with_old_names(planner(renamed), renames, guards, inputs.published)


def whole_plan(inputs: Inputs) -> Plan:
    decided = decide(inputs, Scope(inputs.snapshot, Nodes(inputs.settings, inputs.snapshot.nodes, inputs.now)))
    return reviewed(decided.plan, inputs.snapshot, decided.context, decided.context.foreign_routes)


def decide(inputs: Inputs, scope: Scope) -> Decided:
    """Phases 1 to 5, for the objects of `scope`."""
    settings, snapshot, published, findings = inputs.settings, inputs.snapshot, inputs.published, Findings()
    guards = Guards(settings, inputs.stack, inputs.datacenter)
    last_marker = markers(settings.kv_prefix, published).get(settings.cluster_id)
    marker = _marker(inputs, last_marker, findings)

    # 1. Nodes
    nodes, node_list = scope.nodes, scope.nodes.listed
    findings.update(nodes.findings)

    # 2. Records
    exports = plan_exports(settings, snapshot, published, findings, scope)
    instances = plan_catalog(settings, exports, nodes, published, findings)

    # 3. Routes
    context = Context(settings, snapshot, _after_renaming(guards, published), guards, inputs.now, scope)
    balancing = plan_balancers(context)
    marker = replace(marker, freed=balancing.freed, defaults=defaults_so_far(context))
    common = exports.entries | _node_list_entry(inputs, node_list.value, findings) | marker.entry(settings)
    wanted = Wanted(common, instances, balancing)

    # 4. Guards
    entries = wanted.entries
    before = published_by_this_cluster(settings, published, exports.owners | wanted.balancing.owners)
    leftovers = _take_leftovers(before, entries, inputs)
    emptied = emptied_lists(settings, before, entries)
    contents = (before, published.instances), (entries, instances)
    deleting = DeletionGuard(context, wanted.balancing, *contents, last_marker or Marker(), inputs.recently_deleted)
    verdicts = [
        *guards.identity(snapshot, published, entries),
        *first_run_verdicts(guards, snapshot, published, entries),
        *wanted.balancing.verdicts,
        *guards.emptied_lists(emptied),
        *deleting.verdicts(),
    ]

    # 5. Hold
    if holds := [verdict for verdict in verdicts if verdict.action == "hold" and not verdict.approved]:
        wanted = while_waiting(wanted, holds, deleting, marker, findings)

    plan = _as_plan(inputs, wanted, before, leftovers, verdicts, findings)
    deleted = {change.key for change in plan.changes if change.action == "delete"} & deleting.losses.values.keys()
    plan = replace(
        plan,
        nodes=node_list.choices,
        expires=min([*nodes.pretending.values(), *wanted.balancing.expiries.values()], default=None),
        losses=frozenset(object_of(before[key]) for key in deleted),
    )
    return Decided(plan, context, exports, wanted.balancing, before)


def _take_leftovers(before: dict[str, Entry], entries: dict[str, Entry], inputs: Inputs) -> list[str]:
    """Takes out of `before` the keys that something else wrote and no object claims. They are not ours to delete."""
    stack, records = inputs.stack, f"{inputs.settings.kv_prefix}/services/"

    def is_ours(key: str) -> bool:
        entry = before[key]
        if key in stack.users_keys or not key.startswith(records):
            return key not in stack.users_keys and bool(entry.flags)
        # Other programs write records too, and may set flags of their own.
        return may_name_an_owner(entry.flags) and {"hash", "ClusterName"} <= json_object(entry.value).keys()

    unclaimed = (key for key in before if key not in entries and key not in (stack.keys or ()))
    leftovers = [key for key in unclaimed if not is_ours(key)]
    for key in leftovers:
        del before[key]
    return leftovers


def _as_plan(
    inputs: Inputs,
    wanted: Wanted,
    before: dict[str, Entry],
    leftovers: list[str],
    verdicts: list[Verdict],
    findings: Findings,
) -> Plan:
    stack, balancing, published = inputs.stack, wanted.balancing, inputs.published
    entries = dict(sorted(wanted.entries.items()))
    orphans = [] if stack.keys is None else [key for key in before if key not in entries and key not in stack.keys]
    unwanted = published.instances.keys() - wanted.instances.keys()
    lost_instances = [] if stack.instances is None else sorted(unwanted - stack.instances)
    warn_of_leftovers(inputs.settings, leftovers, findings)
    _warn_of_verdicts(inputs.settings, verdicts, balancing, findings)
    return Plan(
        settings=inputs.settings,
        entries=entries,
        changes=tuple(changes(before, entries)),
        findings=tuple({*findings, *balancing.findings}),
        verdicts=_with_joint_command(verdicts, balancing, stack),
        instances=dict(sorted(wanted.instances.items())),
        instance_changes=tuple(instance_changes(published.instances, wanted.instances)),
        routes=tuple(balancing.routes),
        statuses=tuple(balancing.statuses),
        write_backs=tuple(balancing.write_backs),
        nodes=(),
        takeover=takeover_of(before, entries),
        leftovers=tuple(leftovers),
        orphans=(*orphans, *lost_instances),
        withheld=wanted.withheld,
        expires=None,
        gateway_statuses=tuple(balancing.attached.statuses),
    )


def _after_renaming(guards: Guards, published: Published) -> Published:
    """A cluster that is being renamed keeps its leases and hosts, instead of clashing with its old self."""
    prefix, old, new = guards.settings.kv_prefix, guards.last_cluster_id(published), guards.settings.cluster_id
    if old == new:
        return published
    entries = dict(published.entries)
    for key in published.entries:
        if (place := parse_key(prefix, key)) and place.cluster == old:
            folder = balancer_prefix(prefix, place.balancer)
            entries.setdefault(folder + new + key.removeprefix(folder + old), entries.pop(key))
    return replace(published, entries=entries)


def _marker(inputs: Inputs, last: Marker | None, findings: Findings) -> Marker:
    settings, snapshot = inputs.settings, inputs.snapshot
    if snapshot.live and not snapshot.cluster_uid:
        message = "a kubeconfig for the wrong cluster would go unnoticed; grant get on namespace kube-system"
        findings.warn(cluster_owner(settings.cluster_id), message)
    # A marker that was written without `namespaces` stays so, or an upgrade would rewrite it.
    lists_namespaces = snapshot.cluster_uid and (last is None or last.namespaces)
    return Marker(
        stack=inputs.stack.name or (last.stack if last else None),
        cluster_uid=snapshot.cluster_uid,
        weight=settings.weight,
        namespaces=tuple(sorted(settings.namespaces)) if lists_namespaces else (),
    )


def _node_list_entry(inputs: Inputs, value: str, findings: Findings) -> dict[str, Entry]:
    owner = cluster_owner(inputs.settings.cluster_id)
    key = node_list_key(inputs.settings.kv_prefix, inputs.settings.cluster_id)
    if problem := size_problem(value):
        findings.error(owner, f"the node list {problem}; narrow it with nodeSelectors")
        last = inputs.published.entries.get(key)
        return {key: owned(last.value, owner, held=True)} if last else {}
    return {key: owned(value, owner)}


def _warn_of_verdicts(settings: Settings, verdicts: list[Verdict], balancing: Balancing, findings: Findings) -> None:
    owner = cluster_owner(settings.cluster_id)
    for unused in set(settings.approve) - {verdict.digest for verdict in verdicts} - balancing.approvals:
        if not unused.startswith(f"{EXPOSURE}-"):
            advice = "remove it, or it may pass the same one later"
            findings.warn(owner, f"the approval {unused} matches no change; {advice}")
    for verdict in verdicts:
        if verdict.action == "stop-up" and not verdict.approved:
            findings.warn(owner, verdict.reason)


def _with_joint_command(verdicts: list[Verdict], balancing: Balancing, stack: StackState) -> tuple[Verdict, ...]:
    """A command that approved one guard alone would only trip the next."""
    digests = dict.fromkeys([*(verdict.digest for verdict in verdicts if verdict.digest), *sorted(balancing.approvals)])
    command = approval_command(list(digests), stack)
    return tuple(replace(verdict, command=command) if verdict.digest else verdict for verdict in verdicts)


# The review: findings that take the whole plan to see.


def _warn_of_drains(
    context: Context, routes: Sequence[ServedRoute], foreign: Sequence[StoredRoute], findings: Findings
) -> None:
    """Of a cluster that is drained, by `drain` or by its weight. No key depends on `drain`."""
    settings, cluster_id = context.settings, context.settings.cluster_id
    drains = drains_among(settings.kv_prefix, context.published.entries)
    drained = {name for name, cluster in drains if cluster == cluster_id}
    alone = {name for name, balancer in settings.balancers.items() if balancer.support.one_cluster}
    for name in settings.balancers.keys() - alone if drained else ():
        text = "is drained; `service-exporter undrain` puts it back"
        if name not in drained:
            text = "takes traffic here, although it is drained elsewhere; run `service-exporter drain` or `undrain`"
        findings.warn(f"Balancer/{name}", f"cluster {cluster_id} {text}")
    for name in () if settings.weight else alone:
        findings.warn(
            f"Balancer/{name}",
            f"weight is 0, but the target {settings.balancers[name].target} serves this cluster alone, so its "
            "traffic still comes here; move that by DNS before taking this cluster down",
        )
    if not (idle := (drained if settings.weight else set(settings.balancers)) - alone):
        return
    served_elsewhere = {
        claim
        for stored in foreign
        if (config := context.config_of(stored)) and config.weight and (stored.balancer, stored.cluster) not in drains
        for claim in context.stored_claims(stored)
    }
    cause = "this cluster is drained" if settings.weight else "weight is 0"
    for served in (served for served in routes if served.balancer in idle):
        if not served_elsewhere.issuperset(context.claims_of(served.balancer, served.route)):
            findings.warn(
                served.owner,
                f"{cause}, but no other cluster can serve its route on balancer {served.balancer}, so its traffic "
                "still comes here; share it from another cluster before taking this one down",
            )


def _warn_of_shared_hosts(
    context: Context, routes: Sequence[ServedRoute], foreign: Sequence[StoredRoute], findings: Findings
) -> None:
    """On both objects, where one namespace's rule gets requests that would otherwise reach another's."""
    if len({served.route.namespace for served in routes} | {stored.namespace for stored in foreign}) < 2:
        return
    rules = [
        rule
        for served in routes
        for rule in host_rules(served.route, served.owner, context.claim_configs[served.balancer])
    ]
    rules += [rule for stored in foreign for rule in stored_rules(stored, context)]
    table = HostTable(rules)
    others: dict[Holder, dict[Holder, tuple[HostRule, HostRule]]] = {}
    for rule in rules:
        for site in (rule.site, broader(rule.site)):
            if other := table.neighbour(site, rule.namespace):
                others.setdefault(rule.holder, {}).setdefault(other.holder, (rule, other))
                others.setdefault(other.holder, {}).setdefault(rule.holder, (other, rule))
    for owner, overlaps in others.items():
        if isinstance(owner, str):
            ours, theirs = next(iter(overlaps.values()))
            more = f" (and with {len(overlaps) - 1} more)" if len(overlaps) > 1 else ""
            findings.warn(
                owner,
                f"its rule for {_named(ours)} overlaps the rule for {_named(theirs)} of {theirs.holder}{more}, so "
                "another namespace gets some of these requests; give each its own hosts, unless that is intended",
            )


def _named(rule: HostRule) -> str:
    return f"{rule.slot.host}{rule.slot.path}" if rule.slot.host else f"{rule.slot.path} on any host"


def reviewed(plan: Plan, snapshot: Snapshot, context: Context, foreign: Sequence[StoredRoute]) -> Plan:
    """`snapshot` is the whole cluster, and `foreign` all of the other clusters' routes."""
    settings, findings = plan.settings, Findings()
    if settings.namespaces:
        for namespace in set(settings.namespaces) - {service.namespace for service in snapshot.services.values()}:
            message = f"the namespace {namespace} has no Services; check its name"
            findings.warn(cluster_owner(settings.cluster_id), message)
    _warn_of_shared_hosts(context, plan.routes, foreign, findings)
    _warn_of_drains(context, plan.routes, foreign, findings)
    if agents := context.published.agents:
        owners = {served.key: served.owner for served in plan.routes}
        findings.update(agent_findings(agents, set(settings.balancers), owners))
        plan = replace(plan, statuses=(*plan.statuses, *kept_addresses(plan, snapshot, agents)))
    gateway_statuses = with_totals(plan.gateway_statuses, settings, snapshot, findings)
    plan = replace(plan, key_pairs=_key_pairs(plan, snapshot), gateway_statuses=gateway_statuses)
    reviews = {
        balancer_plan.name: target_named(balancer_plan.balancer.target).review(balancer_plan)
        for balancer_plan in balancer_plans(plan, no_consul)
    }
    combined = {
        *plan.findings,
        *findings,
        *(finding for review in reviews.values() for finding in review.findings),
    }
    placed = {_placed(finding, snapshot) for finding in combined}
    return replace(plan, findings=tuple(sorted(placed)), reviews=reviews)


def _placed(finding: Finding, snapshot: Snapshot) -> Finding:
    place = snapshot.sources.get(finding.object)
    return replace(finding, file=place[0], line=place[1]) if place else finding


def _key_pairs(plan: Plan, snapshot: Snapshot) -> dict[str, KeyPair]:
    taking = {name for name, balancer in plan.settings.balancers.items() if balancer.support.takes_certificates}
    return key_pairs((served.route for served in plan.routes if served.balancer in taking), snapshot) if taking else {}
