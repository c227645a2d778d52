"""Finds what a cluster has left in Consul that no `pulumi up` will remove."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace

from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.reading import published_from, read_instances, read_keys
from exporter.consul.retirement import configs_to_retire, drain_keys, end_traffic
from exporter.consul.transactions import Outdated, Write, commit, deregister
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.snapshots import connect
from exporter.kube.status_writer import write_statuses
from exporter.model.keys import (
    belongs_to_cluster,
    is_service_key,
    leader_key,
    marker_key,
    parse_key,
    watch_approval_key,
    watch_lock_key,
)
from exporter.model.objects import StatusChange, WithStatus
from exporter.model.pools import Pool
from exporter.model.published import StackState
from exporter.pipeline import Run, read_and_plan
from exporter.planner.guards import Guards, Marker, markers
from exporter.planner.records import records_by_owner
from exporter.planner.result import Verdict
from exporter.stack_config import Config


@frozen
class Pruning:
    keys: list[tuple[str, KeyValue]]  # each with its label
    instances: list[str]
    verdicts: list[Verdict]  # those that forbid the removal
    statuses: list[WithStatus] = field(default_factory=list)
    whole_node: bool = False
    note: str = "Nothing to prune."  # for when there are no rows

    @property
    def rows(self) -> list[tuple[str, str]]:
        return [
            *((label, stored.key) for label, stored in self.keys),
            *(("instance", name) for name in self.instances),
            *(("status", subject.owner) for subject in self.statuses),
        ]


def find_unclaimed(config: Config, stack: StackState, adjusted: Sequence[str] = ()) -> Pruning:
    """`adjusted` are the settings, given on the command line, that change what a run sees or wants."""
    # Listed before the cluster is read: a key written after this is not here, or fails its check-and-set.
    listed = {stored.key: stored for stored in read_keys(ConsulClient(config.consul), config.settings)}
    run = read_and_plan(config, stack=stack)
    plan = run.plan
    is_live = _liveness(run)
    deletes = [change for change in (*plan.changes, *plan.withheld) if change.action == "delete"]
    orphans = [change.key for change in deletes if not is_live(change.key, change.owner)]
    had = records_by_owner(config.settings, run.inputs.snapshot, run.inputs.published)
    owners = {key: owner for owner, keys in had.items() for key in keys}
    leftovers = [key for key in plan.leftovers if not is_live(key, owners.get(key, ""))]
    labelled = [*(("leftover", key) for key in leftovers), *(("orphan", key) for key in sorted(orphans))]
    verdicts = [v for v in plan.blocked_by("stop", "stop-up", "hold") if v.action != "hold" or orphans]
    if len(plan.leftovers) > 1 and not _has_records(run):
        # No key here matches the cluster that was read, so it may be the wrong one.
        reason = (
            f"all {len(plan.leftovers)} of this cluster's records would go. Check kubernetes:context and namespaces."
        )
        verdict = Guards(config.settings, stack).verdict("prune", "stop", reason, plan.leftovers)
        verdicts += [] if verdict.approved else [verdict]
    instances = [change for change in plan.instance_changes if change.action == "delete"]
    pruning = Pruning(
        keys=[(label, listed[key]) for label, key in labelled if key in listed],
        instances=[change.key for change in instances if not is_live(change.key, change.owner)],
        verdicts=verdicts,
        statuses=_stale_statuses(run) if _has_its_settings(run) else [],
    )
    if adjusted and pruning.rows and (publisher := _publisher(run)):
        reason = f"with {', '.join(adjusted)} changed, this may list what the stack {publisher} still publishes."
        verdict = Guards(config.settings, stack).verdict("prune", "stop", reason, pruning.rows)
        return pruning if verdict.approved else replace(pruning, verdicts=[*verdicts, verdict])
    return pruning


def _publisher(run: Run) -> str | None:
    settings = run.plan.settings
    return markers(settings.kv_prefix, run.inputs.published).get(settings.cluster_id, Marker()).stack


def _has_its_settings(run: Run) -> bool:
    """False if a stack publishes this cluster and we were not given it, so we cannot know what it asks for."""
    return bool(run.config.stack or not _publisher(run))


def _liveness(run: Run) -> Callable[[str, str], bool]:
    """Tells whether a key or instance that the plan does not want may still carry its owner's traffic."""
    plan, informed = run.plan, _has_its_settings(run)
    moving = {change.owner for change in (*plan.changes, *plan.instance_changes) if change.action == "create"}
    existing = {subject.owner for subject in run.inputs.snapshot.objects}

    def is_live(name: str, owner: str) -> bool:
        if not informed and (owner in existing or parse_key(plan.settings.kv_prefix, name)):
            return True
        return owner in moving

    return is_live


def _stale_statuses(run: Run) -> list[WithStatus]:
    """Those with one of this stack's addresses: another stack may serve the same cluster."""
    settings, snapshot = run.plan.settings, run.inputs.snapshot
    ranges = [
        text
        for name, balancer in settings.balancers.items()
        for text in (balancer.address, *balancer.shared_pool, *settings.pools.get(name, ()))
    ]
    ours, wanted = Pool(ranges), {status.subject.owner for status in run.plan.statuses}
    return [
        subject
        for subject in (snapshot.objects if snapshot.live else ())
        if isinstance(subject, WithStatus) and subject.owner not in wanted and settings.covers(subject.namespace)
        if subject.status.ours and all(address in ours for address in subject.status.addresses)
    ]


def find_all(config: Config, stack: StackState) -> Pruning:
    """Everything of a dead cluster. It reads only Consul."""
    client, settings = ConsulClient(config.consul), config.settings
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    listed, instances = read_keys(client, settings), read_instances(client, cluster_id)
    locks = {
        leader_key(prefix, cluster_id): "kube-service-exporter",
        watch_lock_key(prefix, cluster_id): "service-exporter watch",
    }
    if holder := next((locks[stored.key] for stored in listed if stored.key in locks and stored.session), None):
        raise ExporterError(f"{holder} still holds the lock of {cluster_id}, so it is alive; stop it first")
    extras = {
        *locks,
        watch_approval_key(prefix, cluster_id),
        *drain_keys(prefix, cluster_id, (stored.key for stored in listed)),
    }
    ours = [stored for stored in listed if belongs_to_cluster(prefix, cluster_id, stored.key) or stored.key in extras]
    ours += [stored for stored in configs_to_retire(client, prefix, cluster_id, listed) if not stored.modify_index]
    if not ours and not instances:
        others = ", ".join(markers(prefix, published_from(listed, instances, settings))) or "none"
        return Pruning(
            [], [], [], note=f"Nothing is published for {cluster_id}. The clusters under {prefix} are: {others}."
        )
    # The marker goes last, so that a retirement that was cut short still shows whose the rest is. The configs go just
    # before it, so that an agent that reads Consul meanwhile finds their mark.
    ours.sort(key=lambda stored: (stored.key == marker_key(prefix, cluster_id), _is_config(prefix, stored.key)))
    reason = f"retiring {cluster_id} deletes all its {len(ours)} keys and {len(instances)} catalog instances."
    subject = [[(stored.key, stored.modify_index) for stored in ours], sorted(instances)]
    verdict = Guards(settings, stack).verdict("retire", "stop", reason, subject)
    return Pruning(
        [("retire", stored) for stored in ours],
        sorted(instances),
        [] if verdict.approved else [verdict],
        whole_node=True,
    )


def remove(pruning: Pruning, config: Config) -> list[str]:
    """Returns the keys that were left because they had changed."""
    client, cluster_id = ConsulClient(config.consul), config.settings.cluster_id
    for name in [None] if pruning.whole_node and pruning.instances else pruning.instances:
        deregister(client, cluster_id, name)
    keys = [stored for _, stored in pruning.keys]
    if pruning.whole_node:
        configs = [stored for stored in keys if _is_config(config.settings.kv_prefix, stored.key)]
        marked = {stored.key: stored for stored in end_traffic(client, config.settings.kv_prefix, cluster_id, configs)}
        keys = [marked.get(stored.key, stored) for stored in keys]
    changed = []
    for stored in keys:
        try:
            commit(client, [Write(stored.key, stored.modify_index)])
        except Outdated:
            changed.append(stored.key)
    if pruning.statuses:
        write_statuses(connect(config), [StatusChange(subject.owner, subject.uid) for subject in pruning.statuses])
    return changed


def _is_config(kv_prefix: str, key: str) -> bool:
    place = parse_key(kv_prefix, key)
    return place is not None and place.part == "config"


def _has_records(run: Run) -> bool:
    settings = run.plan.settings
    claimed = run.plan.entries.keys() & run.inputs.published.entries.keys()
    return any(is_service_key(settings.kv_prefix, settings.cluster_id, key) for key in claimed)
