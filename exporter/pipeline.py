"""The one way from a stack's config to its plan: read everything, then plan."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from exporter.consul.client import ConsulClient
from exporter.consul.reading import read_published, refused_keys
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.snapshots import Overlay, read_files, read_live
from exporter.model.findings import Finding
from exporter.model.keys import belongs_to_cluster
from exporter.model.objects import Snapshot
from exporter.model.published import STACK_IDENTITY, Published, StackState
from exporter.planner.phases import Inputs, make_plan
from exporter.planner.result import Plan
from exporter.stack_config import Config, load_config


@frozen(eq=False)
class Run:
    config: Config
    inputs: Inputs
    plan: Plan
    baseline: Plan | None = None  # with an overlay: the plan without it
    baseline_snapshot: Snapshot | None = None  # and the cluster without it

    def is_new(self, finding: Finding) -> bool:
        """Whether the overlay brings it. Without an overlay, every finding counts."""
        return self.baseline is None or (finding.object, finding.message) not in self.baseline.finding_texts

    def with_state(self, stack: StackState) -> "Run":
        inputs = replace(self.inputs, stack=stack)
        return replace(self, inputs=inputs, plan=make_plan(inputs))


def read_and_plan(
    config: Config,
    *,
    stack: StackState | Future[StackState] | None = None,
    overlay: Overlay | None = None,
    offline: Published | None = None,
    namespace: str = "default",
) -> Run:
    """`offline` stands in for Consul. `namespace` is for manifests that name none."""
    client = ConsulClient(config.consul) if offline is None else None
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(lambda: read_published(client, config.settings) if client else offline or Published())
        if config.settings.manifests or (overlay and not client):
            snapshots = read_files(config, overlay, namespace)
        else:
            snapshots = read_live(config, overlay, reading.result)
        runs = [
            plan_meanwhile(config, snapshot, reading.result(), stack, client, config.up_command)
            if isinstance(stack, Future)
            else plan_snapshot(config, snapshot, reading.result(), stack, client)
            for snapshot in snapshots
        ]
    return replace(runs[-1], baseline=runs[0].plan, baseline_snapshot=snapshots[0]) if overlay else runs[0]


def plan_snapshot(
    config: Config,
    snapshot: Snapshot,
    published: Published,
    stack: StackState | None,
    client: ConsulClient | None,
    recently_deleted: frozenset[int] = frozenset(),
    planner: Callable[[Inputs], Plan] = make_plan,
) -> Run:
    stack = stack or StackState(config.stack_id, rerun=config.up_command)
    inputs = Inputs(config.settings, snapshot, published, datetime.now(UTC), stack, config.datacenter, recently_deleted)
    plan = planner(inputs)
    while client and (refused := refused_keys(client, _created(plan))):
        published = replace(published, refused_keys=published.refused_keys | refused)
        if published == inputs.published:
            break
        inputs = replace(inputs, published=published)
        plan = planner(inputs)
    return Run(config, inputs, plan)


def _created(plan: Plan) -> list[str]:
    return [change.key for change in plan.changes if change.action == "create"]


def plan_meanwhile(
    config: Config,
    snapshot: Snapshot,
    published: Published,
    stack: Future[StackState],
    client: ConsulClient | None,
    rerun: str | None,
) -> Run:
    """A large state is slow to read and seldom a surprise, so the plan is made meanwhile for the usual one."""
    usual, early = state_in_step(config, published, rerun), None
    if not stack.done():
        with suppress(ExporterError):  # A fault of the state is told first.
            early = plan_snapshot(config, snapshot, published, usual, client)
    recorded = stack.result()
    if early and without_counts(recorded) == usual:
        return replace(early, inputs=replace(early.inputs, stack=recorded))
    return plan_snapshot(config, snapshot, published, recorded, client)


def without_counts(stack: StackState) -> StackState:
    """Of the outputs, the planner reads only where the stack publishes."""
    return replace(stack, outputs={name: stack.outputs[name] for name in STACK_IDENTITY if name in stack.outputs})


def state_in_step(config: Config, published: Published, rerun: str | None) -> StackState:
    """That of a stack which has recorded all that is published for its cluster, and nothing else."""
    prefix, cluster_id = config.settings.kv_prefix, config.settings.cluster_id
    outputs = dict(zip(STACK_IDENTITY, (cluster_id, prefix, config.datacenter), strict=True))
    keys = frozenset(key for key in published.entries if belongs_to_cluster(prefix, cluster_id, key))
    return StackState(config.stack_id, outputs, keys, rerun, frozenset(published.instances))


def plan_stack(
    stack: str | None = None,
    *,
    directory: str | Path = ".",
    overrides: Sequence[str] = (),
    manifests: Sequence[str] = (),
    offline: bool = False,
) -> Plan:
    """Reads the cluster and Consul, and plans as `service-exporter plan` does. It writes and declares nothing.

    `directory` is in the Pulumi project. `overrides` are as for `--set`, such as "clusterId=prod". `manifests` are
    read in place of the cluster, and with `offline` Consul is taken to be empty. A failure raises `ExporterError`.
    A guard does not: see `Plan.verdicts`.
    """
    config = load_config(stack, overrides, Path(directory), manifests)
    return read_and_plan(config, offline=Published() if offline else None).plan
