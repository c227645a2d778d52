"""The passes of `watch`: the same reconcile as that of `sync`, from the caches, after each batch of changes."""

import contextlib
import logging
import math
import shlex
import time
from collections.abc import Hashable, Set
from dataclasses import replace
from datetime import datetime

from exporter.consul.transactions import Outdated, Write, commit
from exporter.controller.caches import ApiSource, FileSource
from exporter.controller.engine import (
    Engine,
    StackChoice,
    StackLocked,
    Supervision,
    choose_stack,
    is_same_config,
    read_state,
)
from exporter.controller.leader import Leadership
from exporter.controller.metrics import Reporter, WatchMetrics
from exporter.controller.publisher import CachesBehind, FollowUp, Publisher, approval_key
from exporter.controller.reconcile import Outcome, Reconciler, Survey, compare, guard_texts
from exporter.controller.work import BuildRefused, observe
from exporter.declare.state import State
from exporter.errors import ExporterError
from exporter.http_clients import Backoff
from exporter.model.findings import Finding, plain
from exporter.pipeline import read_and_plan

# Edits of the stack's config, each of which is tried before it is taken up

log = logging.getLogger(__name__)

LOOK_SECONDS = 1
LONGEST_RETRY_SECONDS = 60


class ConfigEdits:
    def __init__(self, stack: StackChoice, namespace: str) -> None:
        self.stack, self._namespace = stack, namespace  # the last good one
        self.problem: str | None = None
        self._edited: StackChoice | None = None  # as the files were at the last look, if that differs
        self._look_at = self._try_at = 0.0
        self._backoff = Backoff(2, LONGEST_RETRY_SECONDS)

    def look(self) -> StackChoice | None:
        """Gives an edited config that works. Set `stack` to it once it is in use."""
        if time.monotonic() < self._look_at:
            return None
        self._look_at = time.monotonic() + LOOK_SECONDS
        try:
            return self._look()
        except Exception as error:  # whatever an edit causes, watch must go on
            self.refuse(error)
            return None

    def refuse(self, error: Exception) -> None:
        cause = str(error) if isinstance(error, ExporterError) else repr(error)
        problem = f"the edited config of {self.stack.name} cannot be used, so the last good one stays: {cause}"
        if problem != self.problem:
            log.error("%s", "\n".join(map(plain, problem.split("\n"))))
        self.problem = problem

    def matching_files(self) -> StackChoice | None:
        """The config in use, with the files' approvals. None while they differ, since the engine reads them itself."""
        try:
            now = self._read()
        except ExporterError:
            return None
        return now if is_same_config(self.stack.config, now.config) else None

    def _read(self) -> StackChoice:
        return choose_stack(self.stack.name, self.stack.overrides, self.stack.manifests)

    def _look(self) -> StackChoice | None:
        before, self._edited = self._edited, None
        now = self._read()
        if is_same_config(self.stack.config, now.config):
            self.problem = None
            return None
        self._edited = now
        # A file that is caught half written may be valid, so two looks must agree.
        if now != before:
            self._try_at, self._backoff.failures = 0, 0
            return None
        if time.monotonic() < self._try_at:
            return None
        self._try_at = time.monotonic() + self._backoff.next_delay()
        self._try(now)
        return now

    def _try(self, stack: StackChoice) -> None:
        """A wrong context, or a kind that the account may not read, shows only in a plan."""
        config = stack.config
        if "-" in config.settings.manifests:
            raise ExporterError("standard input can be read only once; give watch a file or folder")
        state = read_state(Engine(stack.name, config.directory, Supervision())).for_guards(config.stack_id, None)
        command = shlex.join(["pulumi", "config", "set", "--stack", stack.name, "exporter:approve"])
        run = read_and_plan(config, stack=replace(state, approve_with=command), namespace=self._namespace)
        if stops := run.plan.blocked_by("stop"):
            raise ExporterError(*(verdict.describe() for verdict in stops))


# The passes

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
