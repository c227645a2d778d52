"""One pass of the leader: plan, compare, and update what differs."""

import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from exporter.consul.client import ConsulClient
from exporter.consul.reading import read_published
from exporter.errors import ExporterError
from exporter.model.keys import belongs_to_cluster
from exporter.model.published import Entry, Published
from exporter.pipeline import plan_snapshot
from exporter.plan.result import Plan
from exporter.report.text import plain
from exporter.sync.converge import Survey, apply, compare, guard_texts
from exporter.sync.drift import observe
from exporter.sync.engine import Engine, StackLocked
from exporter.sync.selection import StackChoice, choose_stack, is_same_config
from exporter.sync.state import State, read_state
from exporter.watch.approval import approval_key, with_approval_commands, with_approvals
from exporter.watch.caches import ApiSource, FileSource
from exporter.watch.events import Reporter
from exporter.watch.handover import Handover
from exporter.watch.health import WatchMetrics
from exporter.watch.leader import Leadership

log = logging.getLogger(__name__)


class ConfigChanged(ExporterError):
    pass


class Reconciler:
    def __init__(
        self,
        stack: StackChoice,
        source: ApiSource | FileSource,
        leadership: Leadership,
        metrics: WatchMetrics,
        window: float,
    ) -> None:
        self._stack, self._source, self._leadership = stack, source, leadership
        self._metrics, self._window = metrics, window
        self._engine = Engine(stack.name, stack.config.directory, leadership)
        self._reporter = Reporter(source.api if isinstance(source, ApiSource) else None)
        self._state: tuple[State, Mapping[str, Entry]] | None = None  # with this cluster's keys when it was read
        self._last_update: int | None = None
        self.guards: list[str] = []
        self.expires: datetime | None = None

    def forget(self) -> None:
        self._state = self._last_update = self._metrics.plan = self.expires = None
        self.guards = []

    def reconcile(self, *, cached: bool) -> bool:
        """Whether it changed anything. Another pass should then follow, to see the result."""
        stack = self._current_stack()
        client = ConsulClient(stack.config.consul)
        approval = client.get(approval_key(stack.config.settings))
        stack = replace(stack, config=with_approvals(stack.config, approval))
        survey = self._survey(stack, client, cached)
        if cached and not survey.stopped and "delete" in survey.work.steps.values():
            # A watch can fall silent unnoticed, and the caches of two kinds are never quite of one moment.
            survey = self._survey(stack, client, cached=False)
        self._report(survey)
        if survey.stopped:
            return False
        earlier = self._leadership.record
        self._record(earlier, survey, survey.plan)  # Beforehand, since this process may not outlive the update.
        if not survey.needs_update:
            self._last_update = None
            return False
        try:
            updated = self._update(stack, survey)
        except ExporterError:
            with contextlib.suppress(ExporterError):
                there = read_published(client, stack.config.settings).entries
                done = [each for each in survey.plan.changes if each.action != "delete" or each.key not in there]
                self._record(earlier, survey, replace(survey.plan, changes=tuple(done)))
            raise
        if updated and approval and not (self.guards or survey.needs_another):
            # Left there, it might pass the same change on another day.
            client.call("DELETE", f"kv/{approval.key}", {"cas": str(approval.modify_index)})
        return True

    def _record(self, earlier: Handover, survey: Survey, plan: Plan) -> None:
        now = self._leadership.record
        record = replace(
            earlier.after(plan, survey.run.inputs.published, time.time(), self._window), engines=now.engines
        )
        if record != now:
            self._leadership.save(record)

    def _current_stack(self) -> StackChoice:
        first = self._stack
        now = choose_stack(first.name, first.overrides, first.manifests)
        if not is_same_config(first.config, now.config):
            raise ConfigChanged(f"the config of {first.name} has changed; start watch again to use it")
        return now

    def _survey(self, stack: StackChoice, client: ConsulClient, cached: bool) -> Survey:
        config = stack.config
        published = read_published(client, config.settings)
        state = self._read_state(published, cached)
        snapshot = self._source.snapshot(published, cached=cached)
        recent = frozenset(self._leadership.record.recently_deleted(time.time(), self._window))
        run = plan_snapshot(config, snapshot, published, state.for_guards(config.stack_id, None), client, recent)
        return compare(replace(run, plan=with_approval_commands(run.plan, config.datacenter)), state, observe(config))

    def _read_state(self, published: Published, cached: bool) -> State:
        """The state is slow to read. Someone else's update shows in this cluster's keys, so until then it is kept."""
        prefix, cluster_id = self._stack.config.settings.kv_prefix, self._stack.config.settings.cluster_id
        ours = {key: entry for key, entry in published.entries.items() if belongs_to_cluster(prefix, cluster_id, key)}
        if not (cached and self._state and self._state[1] == ours):
            self._state = None
            self._state = read_state(self._engine), ours
        return self._state[0]

    def _report(self, survey: Survey) -> None:
        self._metrics.plan, self.expires = survey.plan, survey.plan.expires
        self._reporter.report(survey.run)
        texts = guard_texts(survey.plan)
        for text in texts:
            if text not in self.guards:
                log.error("%s", "\n".join(map(plain, text.split("\n"))))
        self.guards = texts

    def _update(self, stack: StackChoice, survey: Survey) -> bool:
        """False if it only cleared a dead leader's lock."""
        self._state, started = None, time.monotonic()
        try:
            apply(self._engine, stack, survey)
        except StackLocked as error:
            if not self._leadership.record.explains(error.locks):
                raise
            log.warning("removing the lock that a dead leader's engine left on %s", stack.name)
            self._engine.write(["cancel", "--yes", "--stack", stack.name])
            return False
        finally:
            self._metrics.updated(time.monotonic() - started)
        plan = survey.plan
        kind = (survey.state.pending, survey.work.reconfigures)
        this = hash((kind, tuple(survey.work.steps.items()), plan.changes, plan.instance_changes, plan.findings))
        repeated, self._last_update = this == self._last_update, this
        if repeated:
            raise ExporterError("the same update was needed twice in a row; find what is undoing it")
        return True
