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

from dataclasses import dataclass, replace
from datetime import datetime

from exporter.model.balancer_keys import balancer_prefix, parse_key
from exporter.model.findings import Findings
from exporter.model.keys import cluster_owner, node_list_key, size_problem
from exporter.model.node_list import NodeList
from exporter.model.objects import Snapshot
from exporter.model.published import Entry, Published, StackState, owned
from exporter.model.settings import Settings
from exporter.plan import comparing
from exporter.plan.guards.deleting import DeletionGuard
from exporter.plan.guards.first_run import first_run_verdicts
from exporter.plan.guards.losses import emptied_lists, object_of
from exporter.plan.guards.marker import Marker, markers
from exporter.plan.guards.verdicts import Guards, approval_command
from exporter.plan.guards.waiting import Wanted, while_waiting
from exporter.plan.records import takeover
from exporter.plan.records.catalog import plan_catalog
from exporter.plan.records.exports import Exports, plan_exports
from exporter.plan.records.nodes import plan_node_list, pretending_nodes
from exporter.plan.result import Plan, Verdict
from exporter.plan.review import reviewed
from exporter.plan.routing.balancing import Balancing, plan_balancers
from exporter.plan.routing.context import Context
from exporter.plan.routing.orphans import emptied_orphans
from exporter.plan.scope import Scope


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    snapshot: Snapshot
    published: Published
    now: datetime
    stack: StackState = StackState()  # noqa: RUF009
    datacenter: str = ""
    recently_deleted: frozenset[int] = frozenset()  # the flags of objects that count towards the deletion guard


@dataclass(frozen=True)
class Decided:
    """A plan that has yet to be reviewed, and what went into it."""

    plan: Plan
    context: Context
    exports: Exports
    balancing: Balancing
    before: dict[str, Entry]  # this cluster's published keys, each with its owner


def make_plan(inputs: Inputs) -> Plan:
    decided = decide(inputs, Scope(inputs.snapshot))
    return reviewed(decided.plan, inputs.snapshot, decided.context, decided.context.foreign_routes)


def decide(inputs: Inputs, scope: Scope) -> Decided:
    """Phases 1 to 5, for the objects of `scope`."""
    settings, snapshot, published, findings = inputs.settings, inputs.snapshot, inputs.published, Findings()
    guards = Guards(settings, inputs.stack, inputs.datacenter)
    last_marker = markers(settings.kv_prefix, published).get(settings.cluster_id)
    marker = _marker(inputs, last_marker, findings)

    # 1. Nodes
    node_list, pretending = _plan_nodes(inputs, scope, findings)

    # 2. Records
    exports = plan_exports(settings, snapshot, published, findings, scope)
    instances = plan_catalog(settings, exports, node_list.nodes, published, findings, scope)

    # 3. Routes
    context = Context(settings, snapshot, _after_renaming(guards, published), guards, pretending, inputs.now, scope)
    common = exports.entries | _node_list_entry(inputs, node_list.value, findings) | marker.entry(settings)
    wanted = Wanted(common, instances, plan_balancers(context))

    # 4. Guards
    entries = wanted.entries
    before = comparing.published_by_this_cluster(settings, published, exports.owners | wanted.balancing.owners)
    leftovers = _take_leftovers(before, entries, inputs.stack)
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
    if guards.last_cluster_id(published) == settings.cluster_id:
        wanted = replace(wanted, common=wanted.common | emptied_orphans(context, wanted.entries))

    plan = _as_plan(inputs, wanted, before, leftovers, verdicts, findings)
    deleted = {change.key for change in plan.changes if change.action == "delete"} & deleting.losses.values.keys()
    plan = replace(
        plan,
        nodes=node_list.choices,
        expires=min([*pretending.values(), *wanted.balancing.expiries.values()], default=None),
        losses=frozenset(object_of(before[key]) for key in deleted),
    )
    return Decided(plan, context, exports, wanted.balancing, before)


def _plan_nodes(inputs: Inputs, scope: Scope, findings: Findings) -> tuple[NodeList, dict[str, datetime]]:
    """The list, and until when each node that pretends counts as Ready."""

    def plan() -> tuple[NodeList, dict[str, datetime], Findings]:
        found = Findings()
        pretending = pretending_nodes(inputs.snapshot.nodes, inputs.now, found)
        return plan_node_list(inputs.settings, inputs.snapshot, pretending, found), pretending, found

    node_list, pretending, found = scope.of_nodes("list", plan)
    findings.found |= found.found
    return node_list, pretending


def _take_leftovers(before: dict[str, Entry], entries: dict[str, Entry], stack: StackState) -> list[str]:
    """Takes out of `before` the keys that something else wrote and no object claims. They are not ours to delete."""
    leftovers = [
        key for key, entry in before.items() if not (entry.flags or key in entries or key in (stack.keys or ()))
    ]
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
    comparing.warn_of_unclaimed(inputs.settings, leftovers, [*orphans, *lost_instances], findings)
    _warn_of_verdicts(inputs.settings, verdicts, balancing, findings)
    return Plan(
        settings=inputs.settings,
        entries=entries,
        changes=tuple(comparing.changes({key: before[key] for key in before.keys() - set(orphans)}, entries)),
        findings=tuple(findings.found | balancing.findings.found),
        verdicts=_with_joint_command(verdicts, balancing, stack),
        instances=dict(sorted(wanted.instances.items())),
        instance_changes=tuple(comparing.instance_changes(published.instances, wanted.instances)),
        routes=tuple(balancing.routes),
        statuses=tuple(balancing.statuses),
        write_backs=tuple(balancing.write_backs),
        nodes=(),
        takeover=takeover.compare(before, entries),
        leftovers=tuple(leftovers),
        orphans=tuple(orphans),
        withheld=wanted.withheld,
        expires=None,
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
        findings.warn(owner, f"the approval {unused} matches no change; remove it, or it may pass the same one later")
    for verdict in verdicts:
        if verdict.action == "stop-up" and not verdict.approved:
            findings.warn(owner, verdict.reason)


def _with_joint_command(verdicts: list[Verdict], balancing: Balancing, stack: StackState) -> tuple[Verdict, ...]:
    """A command that approved one guard alone would only trip the next."""
    digests = dict.fromkeys([*(each.digest for each in verdicts if each.digest), *sorted(balancing.approvals)])
    command = approval_command(list(digests), stack)
    return tuple(replace(verdict, command=command) if verdict.digest else verdict for verdict in verdicts)
