"""Finds what a cluster has left in Consul that no `pulumi up` will remove."""

from dataclasses import dataclass, field

from exporter.cluster.read import connect
from exporter.config.load import Config
from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.published import published_from, read_instances, read_keys
from exporter.consul.removal import delete_keys, deregister
from exporter.errors import ExporterError
from exporter.plan.guards import Guards
from exporter.plan.keys import belongs_to_cluster, is_service_key, leader_key, marker_key
from exporter.plan.marker import markers
from exporter.plan.objects import Ingress, Service
from exporter.plan.published import StackState
from exporter.plan.result import Verdict
from exporter.run import Run, read_and_plan


@dataclass(frozen=True)
class Pruning:
    keys: list[tuple[str, KeyValue]]  # each with its label
    instances: list[str]
    verdicts: list[Verdict]  # those that forbid the removal
    statuses: list[Service | Ingress] = field(default_factory=list)
    whole_node: bool = False
    note: str = "Nothing to prune."  # for when there are no rows

    @property
    def rows(self) -> list[tuple[str, str]]:
        return [
            *((label, each.key) for label, each in self.keys),
            *(("instance", name) for name in self.instances),
            *(("status", each.owner) for each in self.statuses),
        ]


def find_unclaimed(config: Config, stack: StackState) -> Pruning:
    # Listed before the cluster is read: a key written after this is not here, or fails its check-and-set.
    listed = {each.key: each for each in read_keys(ConsulClient(config.consul), config.settings)}
    run = read_and_plan(config, stack=stack)
    plan = run.plan
    orphans = [change.key for change in (*plan.changes, *plan.withheld) if change.action == "delete"]
    labelled = [*(("leftover", key) for key in plan.leftovers), *(("orphan", key) for key in sorted(orphans))]
    verdicts = [v for v in plan.blocked_by("stop", "stop-up", "hold") if v.action != "hold" or orphans]
    if len(plan.leftovers) > 1 and not _has_records(run):
        # No key here matches the cluster that was read, so it may be the wrong one.
        reason = (
            f"all {len(plan.leftovers)} of this cluster's records would go. Check kubernetes:context and namespaces."
        )
        verdict = Guards(config.settings, stack).verdict("prune", "stop", reason, plan.leftovers)
        verdicts += [] if verdict.approved else [verdict]
    wanted = {status.target.owner for status in plan.statuses}
    with_status = [each for each in run.inputs.snapshot.objects if isinstance(each, Service | Ingress)]
    return Pruning(
        keys=[(label, listed[key]) for label, key in labelled if key in listed],
        instances=[change.key for change in plan.instance_changes if change.action == "delete"],
        verdicts=verdicts,
        statuses=[
            each
            for each in with_status
            if each.status.ours
            and each.owner not in wanted
            and config.settings.covers(each.namespace)
            and run.inputs.snapshot.live
        ],
    )


def find_all(config: Config, stack: StackState) -> Pruning:
    """Everything of a dead cluster. It reads only Consul."""
    client, settings = ConsulClient(config.consul), config.settings
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    listed, instances = read_keys(client, settings), read_instances(client, cluster_id)
    published = published_from(listed, instances, settings)
    if published.leader_locked:
        raise ExporterError(
            f"kube-service-exporter still holds the lock of {cluster_id}, so it is alive; stop it first"
        )
    ours = [
        e for e in listed if belongs_to_cluster(prefix, cluster_id, e.key) or e.key == leader_key(prefix, cluster_id)
    ]
    if not ours and not instances:
        others = ", ".join(markers(prefix, published)) or "none"
        return Pruning(
            [], [], [], note=f"Nothing is published for {cluster_id}. The clusters under {prefix} are: {others}."
        )
    # The marker goes last, so that a retirement that was cut short still shows whose the rest is.
    ours.sort(key=lambda each: each.key == marker_key(prefix, cluster_id))
    reason = f"retiring {cluster_id} deletes all its {len(ours)} keys and {len(instances)} catalog instances."
    subject = [[(each.key, each.modify_index) for each in ours], sorted(instances)]
    verdict = Guards(settings, stack).verdict("retire", "stop", reason, subject)
    return Pruning(
        [("retire", each) for each in ours], sorted(instances), [] if verdict.approved else [verdict], whole_node=True
    )


def remove(pruning: Pruning, config: Config) -> list[str]:
    """Returns the keys that were left because they had changed."""
    client, cluster_id = ConsulClient(config.consul), config.settings.cluster_id
    for name in [None] if pruning.whole_node and pruning.instances else pruning.instances:
        deregister(client, cluster_id, name)
    changed = delete_keys(client, [each for _, each in pruning.keys])
    if pruning.statuses:
        from exporter.cluster.status import StatusTarget, write_status

        api = connect(config)
        for each in pruning.statuses:
            write_status(api, StatusTarget(each.kind, each.namespace, each.name, each.uid), [])
    return changed


def _has_records(run: Run) -> bool:
    settings = run.plan.settings
    claimed = run.plan.entries.keys() & run.inputs.published.entries.keys()
    return any(is_service_key(settings.kv_prefix, settings.cluster_id, key) for key in claimed)
