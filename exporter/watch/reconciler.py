"""One pass of the leader: plan, compare, and have the engine update what differs."""

import contextlib
import logging
import math
import time
from dataclasses import replace
from datetime import datetime

from exporter.backoff import Backoff
from exporter.declare.recorded import State
from exporter.errors import ExporterError
from exporter.pipeline import Run
from exporter.plan.result import Change, Plan
from exporter.report.wording import plain
from exporter.sync import unrecorded
from exporter.sync.converge import Survey, apply, compare, guard_texts
from exporter.sync.drift import observe
from exporter.sync.engine import Engine, StackLocked
from exporter.sync.handover import Handover
from exporter.sync.leader import Leadership
from exporter.sync.selection import StackChoice, choose_stack, is_same_config
from exporter.sync.state import read_state
from exporter.watch.approval import approval_key
from exporter.watch.caches import ApiSource, FileSource
from exporter.watch.events import Reporter
from exporter.watch.health import WatchMetrics
from exporter.watch.publisher import Publisher

log = logging.getLogger(__name__)

LONGEST_BUILD_RETRY_SECONDS = 300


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
        publisher: Publisher | None = None,
    ) -> None:
        self._stack, self._leadership, self._metrics, self._window = stack, leadership, metrics, window
        self._publisher = publisher or Publisher(stack.config, source, leadership, window)
        self._mirror, self._writer = self._publisher.mirror, self._publisher.writer
        self._engine = Engine(stack.name, stack.config.directory, leadership)
        self._reporter = Reporter(source.api if isinstance(source, ApiSource) else None)
        self._build_backoff = Backoff(5, LONGEST_BUILD_RETRY_SECONDS)
        self.forget()

    def forget(self) -> None:
        self._state: tuple[State, int] | None = None  # with the mirror's count of surprises when it was read
        self._last_update: int | None = None
        self._is_new_leader, self._builds_next = True, False
        self._metrics.plan = None
        self.guards: list[str] = []
        self.expires: datetime | None = None
        # What the targets build fails by itself, so that a cloud's refusal does not slow the passes for keys.
        self.build_failure: str | None = None
        self.build_again_at = math.inf

    def reconcile(self, *, cached: bool, records_values: bool = False) -> bool:
        """Whether it changed anything. Another pass should then follow, to see the result.

        A pass past the caches, or with `records_values`, also has the state catch up with values written through.
        """
        stack = self._current_stack()
        state = self._read(cached)
        approval = self._mirror.get(approval_key(stack.config.settings))
        survey = self._survey(state, cached, leave_values=bool(self._writer) and cached and not records_values)
        if survey is None:
            return True
        self._report(survey)
        if survey.stopped:
            return False
        written, earlier = self._publisher.take_written(), self._leadership.record
        # Beforehand, since this process may not outlive the update.
        self._record(earlier, survey.run, [*written, *survey.plan.changes])
        try:
            changed = self._remove_unrecorded(survey) or survey.needs_update
            is_done = self._update(stack, survey, written) if survey.needs_update else self._rest(survey)
        except ExporterError:
            with contextlib.suppress(ExporterError):
                self._mirror.reload(self._publisher.client)
                there = self._mirror.published.entries
                done = [each for each in survey.plan.changes if each.action != "delete" or each.key not in there]
                self._record(earlier, survey.run, [*written, *done])
            raise
        if approval and is_done and (changed or written) and not self.guards:
            # Left there, it might pass the same change on another day.
            self._publisher.client.call("DELETE", f"kv/{approval.key}", {"cas": str(approval.modify_index)})
        return changed

    def _current_stack(self) -> StackChoice:
        first = self._stack
        now = choose_stack(first.name, first.overrides, first.manifests)
        if not is_same_config(first.config, now.config):
            raise ConfigChanged(f"the config of {first.name} has changed; start watch again to use it")
        self._publisher.configure(now.config)
        return now

    def _read(self, cached: bool) -> State:
        """The state is slow to read. Someone else's update shows in this cluster's keys, so until then it is kept."""
        client = self._publisher.client
        if not (cached and self._state):
            self._mirror.reload(client)
        elif not self._writer:
            self._mirror.catch_up(client)
        # A new leader's caches may be behind what the last one wrote, and must not put older values back.
        self._publisher.freshen(relist=bool(self._writer) and (self._is_new_leader or not cached))
        self._is_new_leader = False
        if not (cached and self._state and self._state[1] == self._mirror.surprises):
            self._state, surprises = None, self._mirror.surprises
            state = read_state(self._engine)
            recorded = state.for_guards(self._stack.config.stack_id, None)
            if self._writer:
                self._writer.settle(recorded)
            self._publisher.know(recorded)
            self._state = state, surprises
        return self._state[0]

    def _survey(self, state: State, cached: bool, leave_values: bool) -> Survey | None:
        """None if the caches turn out to be behind."""

        def compared(run: Run) -> Survey:
            is_waiting = self.build_failure and time.monotonic() < self.build_again_at
            build = False if is_waiting else self._builds_next or None
            return compare(run, state, observe(run.config, state), build=build, leave_values=leave_values)

        survey = compared(self._publisher.publish() if cached or self._writer else self._publisher.plan_directly())
        if not cached or survey.stopped:
            return survey
        # A watch can fall silent unnoticed, and the caches of two kinds are never quite of one moment.
        if not self._writer:
            if "delete" not in survey.work.steps.values():
                return survey
            state = self._read(cached=False)
            return compared(self._publisher.plan_directly())
        if _deleted(survey.plan) and _takes_back(survey.plan, self._publisher.plan_directly().plan):
            self._publisher.freshen(relist=True)
            return None
        return survey

    def _report(self, survey: Survey) -> None:
        self._metrics.plan, self.expires = survey.plan, survey.plan.expires
        self._reporter.report(survey.run)
        texts = guard_texts(survey.plan)
        for text in texts:
            if text not in self.guards:
                log.error("%s", "\n".join(map(plain, text.split("\n"))))
        self.guards = texts

    def _record(self, earlier: Handover, run: Run, changes: list[Change]) -> None:
        """Notes the deletions, for the guard."""
        counted = tuple(each for each in changes if (each.action == "delete") != (each.key in run.plan.entries))
        after = earlier.after(replace(run.plan, changes=counted), run.inputs.published, time.time(), self._window)
        self._leadership.amend(lambda record: replace(record, deleted=after.deleted, held=after.held))

    def _remove_unrecorded(self, survey: Survey) -> bool:
        if not _deleted(survey.plan):
            return False
        unwanted = unrecorded.going(survey.plan, survey.run.inputs.stack, survey.state.for_guards(None, None))
        if unwanted and self._writer:
            self._writer.remove(self._publisher.client, unwanted)
        elif unwanted:
            unrecorded.remove(self._publisher.client, self._mirror, unwanted)
        return bool(unwanted)

    def _rest(self, survey: Survey) -> bool:
        self._last_update, self._builds_next = None, False
        if not survey.work.later:
            self.build_failure, self.build_again_at = None, math.inf
        return True

    def _update(self, stack: StackChoice, survey: Survey, written: list[Change]) -> bool:
        """False if it only cleared the way, or a target's part failed."""
        self._state, self._builds_next, started = None, survey.builds_next, time.monotonic()
        try:
            apply(self._engine, stack, survey, self._writer)
            self._check_progress(survey, written)
        except StackLocked as error:
            self._leadership.clear_dead_lock(self._engine, error)
            return False
        except ExporterError as error:
            if not survey.work.builds or survey.work.full:
                raise
            self._build_failed(error)
            return False
        finally:
            self._metrics.updated(time.monotonic() - started)
        if survey.work.builds:
            self.build_failure, self.build_again_at, self._build_backoff.failures = None, math.inf, 0
        return not (survey.state.pending or survey.work.reconfigures)

    def _check_progress(self, survey: Survey, written: list[Change]) -> None:
        plan, kind = survey.plan, (survey.state.pending, survey.work.reconfigures, tuple(written))
        this = hash((kind, tuple(survey.work.steps.items()), plan.changes, plan.instance_changes, plan.findings))
        repeated, self._last_update = this == self._last_update, this
        if repeated:
            raise ExporterError("the same update was needed twice in a row; find what is undoing it")

    def _build_failed(self, error: ExporterError) -> None:
        delay = self._build_backoff.next_delay()
        self.build_failure, self.build_again_at = str(error), time.monotonic() + delay
        self._metrics.failures += 1
        log.error("%s (next try in %.0f s)", "\n".join(map(plain, str(error).split("\n"))), delay)


def _deleted(plan: Plan) -> list[str]:
    return [each.key for each in (*plan.changes, *plan.instance_changes) if each.action == "delete"]


def _takes_back(plan: Plan, newer: Plan) -> bool:
    """Whether the newer plan would not make every delete of the other."""
    kept = (key in newer.entries or key in newer.instances for key in _deleted(plan))
    return bool(newer.blocked_by("stop", "stop-up")) or any(kept)
