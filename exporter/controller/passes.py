"""The passes of `watch`: the same reconcile as that of `sync`, from the caches, after each batch of changes."""

import contextlib
import logging
import math
import time
from collections.abc import Hashable, Set
from dataclasses import replace
from datetime import datetime

from exporter.consul.transactions import Outdated, Write, commit
from exporter.controller.caches import ApiSource, FileSource
from exporter.controller.config_edits import ConfigEdits
from exporter.controller.engine import Engine, StackLocked, read_state
from exporter.controller.leader import Leadership
from exporter.controller.metrics import Reporter, WatchMetrics
from exporter.controller.publisher import CachesBehind, FollowUp, Publisher, approval_key
from exporter.controller.reconcile import Outcome, Reconciler, Survey, compare, guard_texts
from exporter.controller.refusals import BuildRefused
from exporter.controller.work import observe
from exporter.declare.state import State
from exporter.http_clients import Backoff
from exporter.model.findings import Finding, plain

log = logging.getLogger(__name__)

LONGEST_BUILD_RETRY_SECONDS = 300
# How long an update may go on writing keys: a base, and about four times what the engine needs for each key.
UPDATE_SECONDS, UPDATE_SECONDS_PER_KEY = 30, 0.1


class Passes:
    """What a leader keeps from one reconcile to the next."""

    def __init__(
        self,
        edits: ConfigEdits,
        source: ApiSource | FileSource,
        leadership: Leadership,
        metrics: WatchMetrics,
        publisher: Publisher,
        follow_up: FollowUp,
    ) -> None:
        self._edits, self._leadership, self._metrics = edits, leadership, metrics
        self._publisher, self._mirror, self._follow_up = publisher, publisher.mirror, follow_up
        self._engine = Engine(edits.stack.name, edits.stack.config.directory, leadership)
        self._reporter = Reporter(source.api if isinstance(source, ApiSource) else None)
        self._build_backoff = Backoff(5, LONGEST_BUILD_RETRY_SECONDS)
        self.forget()

    def forget(self) -> None:
        publisher, cluster = self._publisher, self._follow_up.cluster
        self._reconciler = Reconciler(
            self._engine, self._leadership, publisher.writer, lambda: publisher.client, cluster, self._updated
        )
        self._state: tuple[State, int] | None = None  # with the mirror's count of surprises when it was read
        self._elected_at: float | None = time.monotonic()  # None once this leader may write
        self._metrics.plan = None
        self.guards: list[str] = []
        self.awaits_the_files = False  # the last pass ran no engine, since they differ from the config in use
        self.expires: datetime | None = None
        # What the targets build fails by itself, so that a cloud's refusal does not slow the passes for keys.
        self.build_failure: str | None = None
        self.build_again_at = math.inf
        self._failed_build: Set[Hashable] = frozenset()
        self._refusals: tuple[Finding, ...] = ()

    def run(self, *, cached: bool, records_values: bool = False) -> bool:
        """Whether it changed anything. Another pass should then follow, to see the result.

        A pass past the caches, or with `records_values`, also has the state catch up with values written through.
        """
        stack, counted = self._edits.matching_files(), self._leadership.record.deleted
        self.awaits_the_files = not stack
        if stack:
            self._publisher.configure(stack.config)
        state = self._read(cached)
        approval = self._mirror.get(approval_key(self._mirror.settings))
        may_build = not (self.build_failure and time.monotonic() < self.build_again_at)

        def survey_again(build: bool | None) -> Survey:
            build = build if may_build else False
            return self._survey(self._read(cached=True), build, cached=True, leave_values=not records_values)

        try:
            first = self._survey(
                state, None if may_build else False, cached, leave_values=cached and not records_values
            )
            if not stack:
                return False  # The keys are current, and statuses have a thread of their own.
            outcome = self._reconciler.reconcile(stack, first, survey_again, may_build)
        except CachesBehind:
            return True
        self._follow_the_build(outcome)
        if approval and (outcome.changed or first.written) and not (self.guards or outcome.build_failure):
            # Left there, it might pass the same change on another day.
            with contextlib.suppress(Outdated):
                commit(self._publisher.client, [Write(approval.key, approval.modify_index)])
        if outcome.status_failure:
            raise outcome.status_failure
        # A hold may have counted objects that have come back.
        return outcome.changed or bool(self.guards and counted != self._leadership.record.deleted)

    def _read(self, cached: bool) -> State:
        """The state is slow to read. Someone else's update shows in this cluster's keys, so until then it is kept."""
        client = self._publisher.client
        if not (cached and self._state):
            self._mirror.reload(client)
        if is_new_leader := self._elected_at is not None:
            self._wait_for_running_update(time.monotonic() - self._elected_at)
            self._mirror.catch_up(client)
        # A new leader's caches may be behind what the last one wrote, and must not put older values back.
        self._publisher.freshen(relist=is_new_leader or not cached)
        self._elected_at = None
        if not (cached and self._state and self._state[1] == self._mirror.surprises):
            self._state, surprises = None, self._mirror.surprises
            state = read_state(self._engine)
            self._publisher.know(state.for_guards(self._edits.stack.config.stack_id, None))
            self._state = state, surprises
        return self._state[0]

    def _wait_for_running_update(self, waited: float) -> None:
        """One that began while nobody led writes keys blindly. A lock that outlasts any update is a killed one's."""
        if waited < UPDATE_SECONDS + UPDATE_SECONDS_PER_KEY * len(self._mirror.published.entries):
            try:
                self._engine.check_unlocked()
            except StackLocked as error:
                self._leadership.clear_dead_lock(self._engine, error)

    def _survey(self, state: State, build: bool | None, cached: bool, leave_values: bool) -> Survey:
        run = self._publisher.publish()
        survey = compare(run, state, observe(run.config, state), build=build, leave_values=leave_values)
        if not survey.stopped:
            written = self._publisher.take_written()
            try:
                deleted = self._follow_up.delete(run, written, confirm=cached)
            except CachesBehind:
                self._publisher.freshen(relist=True)
                raise
            survey = replace(survey, written=(*written, *deleted))
        self._report(survey)
        return survey

    def _report(self, survey: Survey) -> None:
        self._metrics.plan, self.expires = survey.plan, survey.plan.expires
        self._reporter.report(survey.run, self._refusals)
        texts = guard_texts(survey.plan)
        for text in texts:
            if text not in self.guards:
                log.error("%s", "\n".join(map(plain, text.split("\n"))))
        self.guards = texts

    def _updated(self, seconds: float) -> None:
        self._state = None
        self._metrics.updated(seconds)

    def _follow_the_build(self, outcome: Outcome) -> None:
        survey, refusals = outcome.survey, self._refusals
        if error := outcome.build_failure:
            self._failed_build = survey.work.to_build()
            self._refusals = error.findings if isinstance(error, BuildRefused) else ()
            delay = self._build_backoff.next_delay()
            self.build_failure, self.build_again_at = str(error), time.monotonic() + delay
            self._metrics.failures += 1
            log.error("%s (next try in %.0f s)", "\n".join(map(plain, str(error).split("\n"))), delay)
        elif not (survey.stopped or survey.work.later):
            self.build_failure, self.build_again_at, self._build_backoff.failures = None, math.inf, 0
            self._refusals = ()
        elif self.build_failure and not survey.work.to_build() <= self._failed_build:
            self.build_again_at = time.monotonic()  # Only a repeat waits. This may be another tenant's change.
        if self._refusals != refusals:
            self._reporter.report(survey.run, self._refusals)
