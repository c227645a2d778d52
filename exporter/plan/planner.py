"""Puts the parts of a plan together, and passes it by the guards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from exporter.model.balancer_keys import balancer_prefix, parse_key
from exporter.model.findings import Finding, Findings
from exporter.model.keys import belongs_to_cluster, cluster_owner, node_list_key, size_problem
from exporter.model.objects import Snapshot
from exporter.model.published import Entry, Instance, Published, StackState, owned
from exporter.model.settings import Settings
from exporter.plan.guards.losses import count_deletions, count_objects, emptied_lists
from exporter.plan.guards.marker import Marker, markers
from exporter.plan.guards.verdicts import Guards, approval_command
from exporter.plan.records import takeover
from exporter.plan.records.catalog import plan_catalog
from exporter.plan.records.exports import plan_exports
from exporter.plan.records.nodes import plan_node_list, pretending_nodes
from exporter.plan.result import Change, Plan, Verdict
from exporter.plan.routing.balancing import Balancing, plan_balancers
from exporter.plan.routing.context import Context

_UNKNOWN_OWNER = "flags/"


@dataclass(frozen=True)
class Inputs:
    settings: Settings
    snapshot: Snapshot
    published: Published
    now: datetime
    stack: StackState = StackState()  # noqa: RUF009
    datacenter: str = ""
    recently_deleted: frozenset[int] = frozenset()  # the flags of objects that count towards the deletion guard


def make_plan(inputs: Inputs) -> Plan:
    settings, snapshot, published = inputs.settings, inputs.snapshot, inputs.published
    findings = Findings()
    guards = Guards(settings, inputs.stack, inputs.datacenter)
    pretending = pretending_nodes(snapshot.nodes, inputs.now, findings)
    node_list = plan_node_list(settings, snapshot, pretending, findings)
    exports = plan_exports(settings, snapshot, published, findings)
    instances = plan_catalog(settings, exports, node_list.nodes, published, findings)
    context = Context(settings, snapshot, _after_renaming(guards, published), guards, pretending)
    balancing = plan_balancers(context)

    before = _published_by_this_cluster(inputs, exports.owners | balancing.owners)
    last_marker = markers(settings.kv_prefix, published).get(settings.cluster_id, Marker())
    marker = _marker(inputs, last_marker, findings)
    common = exports.entries | _node_list_entry(inputs, node_list.value, findings) | marker.entry(settings)
    entries = common | balancing.entries
    unclaimed = sorted(before.keys() - entries.keys())
    in_state = inputs.stack.keys or frozenset()
    leftovers = [key for key in unclaimed if not before[key].flags and key not in in_state]
    before = {key: before[key] for key in sorted(before.keys() - set(leftovers))}

    emptied = emptied_lists(settings, before, entries)
    deletions = count_deletions(settings.cluster_id, (before, published.instances), (entries, instances))
    baseline = min(len(deletions.published), last_marker.held_of or len(deletions.published))
    verdicts = [
        *guards.identity(snapshot, published, entries),
        *balancing.verdicts,
        *guards.emptied_lists(emptied),
        *guards.deletions(deletions, baseline, inputs.recently_deleted),
    ]
    withheld: list[Change] = []
    if holds := [verdict for verdict in verdicts if verdict.action == "hold" and not verdict.approved]:
        kept_keys = (before.keys() - entries.keys()) | {key for hold in holds for key in hold.keys if key in emptied}
        withheld = [change for change in _changes(before, entries) if change.key in kept_keys]
        # Routes that stay keep their hosts and addresses, so the others are planned again around them.
        balancing = plan_balancers(context, staying=kept_keys)
        entries = common | balancing.entries
        kept_keys |= before.keys() - entries.keys()
        entries |= {key: replace(before[key], held=True) for key in kept_keys}
        instances = {**published.instances, **instances}
        if deletions.losing and baseline < count_objects(settings.cluster_id, entries, instances):
            entries |= replace(marker, held_of=baseline).entry(settings)

    entries = dict(sorted(entries.items()))
    orphans = [key for key in before if key not in entries and key not in in_state and inputs.stack.keys is not None]
    known = inputs.stack.instances
    lost_instances = [] if known is None else sorted(published.instances.keys() - instances.keys() - known)
    _report_unclaimed(settings, leftovers, [*orphans, *lost_instances], findings)
    return Plan(
        settings=settings,
        entries=entries,
        changes=tuple(_changes({key: before[key] for key in before.keys() - set(orphans)}, entries)),
        findings=_finish_findings(inputs, findings, balancing, verdicts),
        verdicts=_with_joint_command(verdicts, balancing, inputs.stack),
        instances=instances,
        instance_changes=tuple(_changes(_as_entries(published.instances), _as_entries(instances))),
        routes=tuple(balancing.routes),
        statuses=tuple(balancing.statuses),
        write_backs=tuple(balancing.write_backs),
        nodes=node_list.choices,
        takeover=takeover.compare(before, entries),
        leftovers=tuple(leftovers),
        orphans=tuple(orphans),
        withheld=tuple(withheld),
        expires=min(pretending.values(), default=None),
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


def _published_by_this_cluster(inputs: Inputs, owners: Mapping[str, str]) -> dict[str, Entry]:
    """Each key with its owner. The flags tell apart the owners that are gone."""
    prefix, cluster_id = inputs.settings.kv_prefix, inputs.settings.cluster_id
    return {
        key: Entry(
            entry.value,
            entry.flags,
            owners.get(key, f"{_UNKNOWN_OWNER}{entry.flags or key}")
            if key in owners or key.startswith(f"{prefix}/services/")
            else cluster_owner(cluster_id),
        )
        for key, entry in inputs.published.entries.items()
        if belongs_to_cluster(prefix, cluster_id, key)
    }


def _marker(inputs: Inputs, last: Marker, findings: Findings) -> Marker:
    settings, snapshot = inputs.settings, inputs.snapshot
    if snapshot.live and not snapshot.cluster_uid:
        message = "a kubeconfig for the wrong cluster would go unnoticed; grant get on namespace kube-system"
        findings.warn(cluster_owner(settings.cluster_id), message)
    return Marker(stack=inputs.stack.name or last.stack, cluster_uid=snapshot.cluster_uid, weight=settings.weight)


def _node_list_entry(inputs: Inputs, value: str, findings: Findings) -> dict[str, Entry]:
    owner = cluster_owner(inputs.settings.cluster_id)
    key = node_list_key(inputs.settings.kv_prefix, inputs.settings.cluster_id)
    if problem := size_problem(value):
        findings.error(owner, f"the node list {problem}; narrow it with nodeSelectors")
        last = inputs.published.entries.get(key)
        return {key: owned(last.value, owner, held=True)} if last else {}
    return {key: owned(value, owner)}


def _as_entries(instances: Mapping[str, Instance]) -> dict[str, Entry]:
    return {each.id: owned(f"{each.address} port {each.port}", each.owner) for each in instances.values()}


def _changes(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Iterator[Change]:
    for key in sorted(before.keys() | after.keys()):
        old, new = before.get(key), after.get(key)
        if old and not new:
            yield Change("delete", key, "" if old.owner.startswith(_UNKNOWN_OWNER) else old.owner, old.value, None)
        elif new and old != new:
            yield Change("update" if old else "create", key, new.owner, old.value if old else None, new.value)


def _report_unclaimed(settings: Settings, leftovers: list[str], orphans: list[str], findings: Findings) -> None:
    for keys, what in (
        (leftovers, "leftover (written by something else, and claimed by no object)"),
        (orphans, "orphan (its object is gone, and the stack's state has lost it)"),
    ):
        if keys:
            more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
            findings.warn(
                cluster_owner(settings.cluster_id),
                f"{what}: {', '.join(keys[:5])}{more}; `service-exporter prune` lists and removes them",
            )


def _finish_findings(
    inputs: Inputs, findings: Findings, balancing: Balancing, verdicts: list[Verdict]
) -> tuple[Finding, ...]:
    owner = cluster_owner(inputs.settings.cluster_id)
    for unused in set(inputs.settings.approve) - {verdict.digest for verdict in verdicts} - balancing.approvals:
        findings.warn(owner, f"the approval {unused} matches no change; remove it, or it may pass the same one later")
    for verdict in verdicts:
        if verdict.action == "stop-up" and not verdict.approved:
            findings.warn(owner, verdict.reason)
    sources = inputs.snapshot.sources
    found = findings.found | balancing.findings.found
    return tuple(sorted(Finding(f.severity, f.object, f.message, *sources.get(f.object, ("", 0))) for f in found))


def _with_joint_command(verdicts: list[Verdict], balancing: Balancing, stack: StackState) -> tuple[Verdict, ...]:
    """A command that approved one guard alone would only trip the next."""
    command = approval_command(
        [*(each.digest for each in verdicts if each.digest), *sorted(balancing.approvals)], stack
    )
    return tuple(replace(verdict, command=command) if verdict.digest else verdict for verdict in verdicts)
