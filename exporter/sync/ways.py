"""The two ways in which one `sync` gets its keys into Consul."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Self

from exporter.consul.client import ConsulClient
from exporter.declare.recorded import State
from exporter.errors import ExporterError
from exporter.kube.snapshots import read_files, read_live
from exporter.model.keys import watch_lock_key
from exporter.model.objects import Snapshot
from exporter.model.published import json_object
from exporter.pipeline import Run, plan_snapshot
from exporter.report.wording import counted, plain
from exporter.sync import unrecorded
from exporter.sync.converge import Survey, apply, compare, take_survey
from exporter.sync.drift import observe
from exporter.sync.engine import Engine, StackLocked, Supervision
from exporter.sync.leader import LOCK_DELAY_SECONDS, TTL_SECONDS, Leadership
from exporter.sync.mirror import ConsulMirror
from exporter.sync.selection import StackChoice
from exporter.sync.state import read_state
from exporter.sync.write_through import KeyWriter, Outdated, due_changes

log = logging.getLogger(__name__)

# Consul ends a dead holder's session within twice its TTL, and then keeps the lock for the delay.
LOCK_WAIT_SECONDS = 2 * TTL_SECONDS + LOCK_DELAY_SECONDS + 10


class ThroughTheEngine:
    def __init__(self, stack: StackChoice, namespace: str, rerun: str) -> None:
        self._stack, self._config, self._namespace, self._rerun = stack, stack.config, namespace, rerun
        self._client, self._mirror = ConsulClient(stack.config.consul), ConsulMirror(stack.config.settings)
        self.engine = Engine(stack.name, stack.config.directory, Supervision())
        self._build: bool | None = None
        self.has_written = False  # to Consul, past the engine

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        """Nothing is held."""

    def first_survey(self) -> Survey:
        survey = take_survey(self.engine, self._stack, self._rerun, self._namespace)
        settings = self._config.settings
        if (survey.plan.orphans or survey.stopped) and self._client.get(
            watch_lock_key(settings.kv_prefix, settings.cluster_id)
        ):
            # Those may be keys that an earlier run wrote through.
            self._mirror.reload(self._client)
            return self._survey(self._plan(survey.run.inputs.snapshot, survey.state), survey.state)
        return survey

    def next_survey(self, last: Survey) -> Survey:
        """With the same objects, since standard input can be read only once."""
        self._mirror.reload(self._client)
        state = read_state(self.engine)
        run = self._plan(last.run.inputs.snapshot, state)
        return self._survey(run, state)

    def update(self, survey: Survey) -> bool:
        """False if it only cleared the way."""
        self._apply(survey)
        self._build = survey.builds_next or None
        return True

    def finish(self, survey: Survey) -> None:
        """After the last update."""

    def _apply(self, survey: Survey) -> None:
        apply(self.engine, self._stack, survey)

    def _plan(self, snapshot: Snapshot, state: State) -> Run:
        recorded = state.for_guards(self._config.stack_id, self._rerun)
        stack = unrecorded.counting_unrecorded(recorded, self._mirror, self._unrecorded_since())
        return plan_snapshot(self._config, snapshot, self._mirror.published, stack, self._client)

    def _unrecorded_since(self) -> int | None:
        return unrecorded.noted_index(self._mirror)

    def _survey(self, run: Run, state: State) -> Survey:
        if unwanted := unrecorded.going(run.plan, run.inputs.stack, state.for_guards(None, None)):
            self._remove(unwanted)
            self.has_written = True
        return self._compare(run, state)

    def _remove(self, unwanted: unrecorded.Unrecorded) -> None:
        unrecorded.remove(self._client, self._mirror, unwanted)

    def _compare(self, run: Run, state: State) -> Survey:
        return compare(run, state, observe(self._config, state), build=self._build)


class WritingThrough(ThroughTheEngine):
    """Holds the same lock as the leader of `watch` while it writes, so that only one process writes through."""

    def __init__(self, stack: StackChoice, namespace: str, rerun: str) -> None:
        super().__init__(stack, namespace, rerun)
        self._elected = threading.Event()
        self._leadership = Leadership(lambda: self._config.consul, self._config.settings, self._elected.set, "sync")
        self._writer = KeyWriter(self._mirror, self._leadership)
        self._is_finished = False
        self.engine = replace(self.engine, supervision=self._leadership)

    def __exit__(self, *_error: object) -> None:
        if self._leadership.candidate:
            self._leadership.resign(leave_nothing=self._is_finished)

    def first_survey(self) -> Survey:
        run, state = self._read()
        if not due_changes(run.plan, run.inputs.published):
            survey = self._compare(run, state)
            if not (survey.needs_update or self._unrecorded_since() is not None):
                return survey
        if self._take_lock():
            run, state = self._read(run.inputs.snapshot if "-" in self._config.settings.manifests else None)
        return self._survey(run, state)

    def update(self, survey: Survey) -> bool:
        try:
            return super().update(survey)
        except StackLocked as error:
            self._leadership.clear_dead_lock(self.engine, error)
            return False

    def _apply(self, survey: Survey) -> None:
        apply(self.engine, self._stack, survey, self._writer)

    def finish(self, survey: Survey) -> None:
        if self._leadership.candidate and not survey.stopped:
            # The update has recorded every key of the plan.
            self._writer.settle(replace(survey.run.inputs.stack, keys=frozenset(survey.plan.entries)), is_last=True)
        self._is_finished = True

    def _read(self, snapshot: Snapshot | None = None) -> tuple[Run, State]:
        """Consul comes first. A key that is written after that fails its check, so no newer value is overwritten."""
        with ThreadPoolExecutor(1) as pool:
            state = pool.submit(read_state, self.engine)
            self._mirror.reload(self._client)
            if snapshot is None and self._config.settings.manifests:
                (snapshot,) = read_files(self._config, None, self._namespace)
            elif snapshot is None:
                (snapshot,) = read_live(self._config, None, lambda: self._mirror.published)
            return self._plan(snapshot, state.result()), state.result()

    def _take_lock(self) -> bool:
        """Whether someone else held it when Consul was read, so that all must be read again."""
        settings, leadership = self._config.settings, self._leadership
        lock = self._mirror.get(key := watch_lock_key(settings.kv_prefix, settings.cluster_id))
        holder = plain(str(json_object(lock.value.decode(errors="replace")).get("holder"))) if lock else "another run"
        leadership.candidate, deadline = True, time.monotonic() + LOCK_WAIT_SECONDS
        leadership.start()
        if was_held := bool(lock and lock.session):
            log.info("Waiting for the lock %s, which %s holds", key, holder)
        while not self._elected.wait(0.1):
            was_held = was_held or time.monotonic() > deadline - LOCK_WAIT_SECONDS + 1
            if leadership.failure:
                raise ExporterError(leadership.failure)
            if time.monotonic() > deadline:
                raise ExporterError(
                    f"{holder} still holds the lock {key}, so it is keeping this stack current. Stop that watch or "
                    "sync, or let it do the work."
                )
        return was_held

    def _unrecorded_since(self) -> int | None:
        return self._leadership.record.unrecorded_since if self._leadership.term else super()._unrecorded_since()

    def _survey(self, run: Run, state: State) -> Survey:
        started = time.monotonic()
        try:
            written = self._writer.write(self._client, run.plan, run.inputs.published)
        except Outdated as error:
            raise ExporterError(f"{error.key} changed after it was read, so it was not written; run again") from None
        if written:
            self.has_written = True
            log.info("Wrote %s in %.2f s.", counted(len(written), "key"), time.monotonic() - started)
        return super()._survey(replace(run, inputs=replace(run.inputs, published=self._mirror.published)), state)

    def _remove(self, unwanted: unrecorded.Unrecorded) -> None:
        self._writer.remove(self._client, unwanted)

    def _compare(self, run: Run, state: State) -> Survey:
        return compare(run, state, observe(self._config, state), build=self._build, leave_values=True)
