"""One `sync`, from its options to its metrics file."""

import logging
import signal
import threading
import time
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType

from exporter.consul.client import ConsulClient
from exporter.consul.transactions import Turn, WriterLock, key_changes, make_deletions, plan_in_turn, read_lock
from exporter.controller.engine import Engine, StackChoice, Supervision, choose_stack, read_state
from exporter.controller.leader import LOCK_DELAY_SECONDS, TTL_SECONDS, Leadership
from exporter.controller.metrics import Metrics, write_metrics
from exporter.controller.reconcile import (
    Reconciler,
    Survey,
    compare,
    deleted_names,
    due_statuses,
    guard_texts,
    log_deletions,
    log_findings,
)
from exporter.controller.work import observe
from exporter.controller.write_through import ConsulMirror, KeyWriter, due_changes
from exporter.errors import ExporterError
from exporter.kube.snapshots import connect, read_files, read_live
from exporter.model.findings import counted, plain
from exporter.model.objects import Snapshot
from exporter.pipeline import plan_meanwhile
from exporter.stack_contents import KEYS_TYPE

log = logging.getLogger(__name__)

# Consul ends a dead holder's session within twice its TTL, and then keeps the lock for the delay.
LOCK_WAIT_SECONDS = 2 * TTL_SECONDS + LOCK_DELAY_SECONDS + 10


def run_sync(
    name: str | None,
    overrides: Sequence[str],
    manifests: Sequence[str],
    namespace: str,
    metrics_file: Path | None,
    rerun: str,
    write_through: bool = False,
) -> None:
    metrics, started, succeeded = Metrics(name or ""), time.monotonic(), False
    problems: list[str] = []
    try:
        stack = choose_stack(name, overrides, manifests)
        metrics.stack = stack.name
        _Sync(stack, namespace, rerun, write_through, metrics).run()
        succeeded = True
    except ExporterError as error:
        problems += error.problems
    finally:
        metrics.finished(succeeded, time.monotonic() - started)
        try:
            if metrics_file:
                write_metrics(metrics_file, metrics)
        except ExporterError as error:
            problems += error.problems
    if problems:
        raise ExporterError(*problems)


class _WhileNobodyLeads(Supervision):
    """For a run that holds no lock in Consul. A leader that is elected later waits for its engine."""

    def __init__(self, client: ConsulClient, stack: StackChoice, lock: WriterLock) -> None:
        self._client, self._settings, self._lock = client, stack.config.settings, lock

    def confirm(self) -> None:
        if read_lock(self._client, self._settings) != self._lock:
            raise ExporterError("watch took over after this run had made its plan, so it stops here; run again")


class _Sync:
    def __init__(self, stack: StackChoice, namespace: str, rerun: str, write_through: bool, metrics: Metrics) -> None:
        config = stack.config
        self._stack, self._config, self._metrics = stack, config, metrics
        self._namespace, self._rerun, self._write_through = namespace, rerun, write_through
        self._client, self._mirror = ConsulClient(config.consul), ConsulMirror(config.settings)
        self._elected = threading.Event()
        self._leadership = Leadership(lambda: config.consul, config.settings, self._elected.set, "sync")
        self._writer = KeyWriter(self._mirror, self._leadership) if write_through else None
        self._engine = Engine(stack.name, config.directory, self._leadership if write_through else Supervision())
        self._snapshot: Snapshot | None = None  # the last that was read

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._interrupt)
        turn = plan_in_turn(self._client, self._config.settings, self._survey, self._left_for_a_leader)
        survey = turn.planned
        log_findings(survey.plan)
        if turn.lock.holder:
            self._leave_it_to_the_leader(turn)
        elif not (survey.needs_update or self._has_writes_of_its_own(survey)):
            if not guard_texts(survey.plan):
                log.info("Nothing to do: %s up to date.", counted(len(survey.plan.entries), "key"))
        elif self._writer:
            survey = self._reconcile_as_leader(survey, turn.lock)
        else:
            self._engine = replace(self._engine, supervision=_WhileNobodyLeads(self._client, self._stack, turn.lock))
            survey = self._reconcile(survey)
        if texts := guard_texts(survey.plan):
            raise ExporterError(*texts)

    def _interrupt(self, _number: int, _frame: FrameType | None) -> None:
        """Lets the engine save its state and release its lock before this process ends."""
        supervision = self._engine.supervision
        if not supervision.updating or supervision.interrupted:
            raise ExporterError("interrupted")
        supervision.interrupted = True

    def _survey(self, build: bool | None = None, *, same_objects: bool = False) -> Survey:
        """Consul comes first. A key that is written after that fails its check, so no newer value is overwritten."""
        config = self._config
        with ThreadPoolExecutor(3) as pool:
            state = pool.submit(read_state, self._engine)
            stack = pool.submit(lambda: state.result().for_guards(config.stack_id, self._rerun))
            observed = pool.submit(lambda: observe(config, state.result()))
            self._mirror.reload(self._client)
            published = self._mirror.published
            # Standard input can be read only once.
            if self._snapshot is None or not (same_objects or "-" in config.settings.manifests):
                if config.settings.manifests:
                    (self._snapshot,) = read_files(config, None, self._namespace)
                else:
                    (self._snapshot,) = read_live(config, None, lambda: published)
            run = plan_meanwhile(config, self._snapshot, published, stack, self._client, self._rerun)
            self._metrics.plan = run.plan
            return compare(run, state.result(), observed.result(), build=build, leave_values=self._write_through)

    def _left_for_a_leader(self, survey: Survey) -> set[Hashable]:
        """A leader records a key's new value when it suits it, so the state's lack of one is nothing to wait for."""
        steps = {**survey.work.steps, **survey.work.later}.items()
        resources = {(id, step) for id, step in steps if (id.type, step) != (KEYS_TYPE, "update")}
        return key_changes(survey.plan) | resources | {change.owner for change in due_statuses(survey)}

    def _leave_it_to_the_leader(self, turn: Turn[Survey]) -> None:
        log.info("%s", plain(turn.describe()))
        if turn.planned.plan.may_make_approved_deletions:
            log_deletions(make_deletions(self._client, turn.planned.plan))

    def _has_writes_of_its_own(self, survey: Survey) -> bool:
        keys = self._writer and due_changes(survey.run)
        return not survey.stopped and bool(keys or deleted_names(survey.plan) or due_statuses(survey))

    def _reconcile_as_leader(self, survey: Survey, lock: WriterLock) -> Survey:
        leadership, is_finished = self._leadership, False
        leadership.candidate, started = True, time.monotonic()
        leadership.start()
        try:
            while not self._elected.wait(0.1):
                if leadership.failure:
                    raise ExporterError(leadership.failure)
                if time.monotonic() > started + LOCK_WAIT_SECONDS:
                    raise ExporterError(f"a watch or another sync took the lock {lock.key} first; let it do the work")
            # After a wait, someone else may have led meanwhile.
            survey = self._reconcile(self._survey() if time.monotonic() > started + 1 else survey)
            is_finished = True
            return survey
        finally:
            leadership.resign(leave_nothing=is_finished)

    def _reconcile(self, survey: Survey) -> Survey:
        """Gives the last survey."""
        cluster = partial(connect, self._config)
        reconciler = Reconciler(self._engine, self._leadership, self._writer, lambda: self._client, cluster)
        outcome = reconciler.reconcile(self._stack, survey, lambda build: self._survey(build, same_objects=True))
        if failure := outcome.build_failure or outcome.status_failure:
            raise failure
        return outcome.survey
