"""The loop of `watch`."""

import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import partial
from types import FrameType

from exporter.consul.client import ConsulClient, ConsulConnection, resolve_consul
from exporter.consul.reading import ConsulFollower, Reading, instances_of
from exporter.controller import update  # noqa: F401  Loaded now, so that the first change does not wait for it.
from exporter.controller.caches import ApiSource, FileSource
from exporter.controller.engine import StackChoice, StackLocked, find_pulumi
from exporter.controller.leader import Leadership
from exporter.controller.metrics import Health, HealthServer, WatchMetrics
from exporter.controller.passes import ConfigEdits, Passes
from exporter.controller.publisher import FollowUp, Publisher, approval_key, publish_on_every_change
from exporter.controller.write_through import ConsulMirror, KeyWriter
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.http_clients import Backoff
from exporter.kube.snapshots import connect as connect_to_cluster
from exporter.model.findings import plain
from exporter.model.published import Instance
from exporter.stack_config import Config

QUIET_STEP_SECONDS = 0.1
LONGEST_QUIET_SECONDS = 1
LONGEST_BATCH_SECONDS = 10


@frozen
class Batch:
    first: float
    last: float
    count: int = 1
    least_quiet: float = 0

    @property
    def due(self) -> float:
        """A lone change is acted on almost at once. The more there are, the longer a pause must be to end the burst."""
        quiet = max(min(QUIET_STEP_SECONDS * self.count, LONGEST_QUIET_SECONDS), self.least_quiet)
        return min(self.last + quiet, self.first + LONGEST_BATCH_SECONDS)


class Changes:
    """Any thread reports a change, and the main loop takes them in batches."""

    def __init__(self, least_quiet: float = 0) -> None:
        self._least_quiet = least_quiet
        self._arrived = threading.Condition()
        self._batch: Batch | None = None

    def report(self) -> None:
        with self._arrived:
            now, batch = time.monotonic(), self._batch
            first, count = (batch.first, batch.count + 1) if batch else (now, 1)
            self._batch = Batch(first, now, count, self._least_quiet)
            self._arrived.notify()

    def take(self, seconds: float) -> bool:
        """Waits at most that long for a batch to be due."""
        deadline = time.monotonic() + seconds
        with self._arrived:
            while True:
                now = time.monotonic()
                if self._batch and self._batch.due <= now:
                    self._batch = None
                    return True
                if now >= deadline:
                    return False
                self._arrived.wait(min(self._batch.due if self._batch else deadline, deadline) - now)


LIST_SECONDS = 1  # between lists, so that a busy fleet does not cost one for each write
VERIFY_SECONDS = 10  # a write of our own can hide one that came just before it, so the keys are listed after this long


class ConsulChanges:
    def __init__(
        self,
        connect: Callable[[], ConsulConnection],
        mirror: ConsulMirror,
        writing: AbstractContextManager[object],
        on_change: Callable[[], None],
    ) -> None:
        """`writing` is held from the start of each of our own writes until the mirror knows of it."""
        self._mirror, self._writing, self._on_change = mirror, writing, on_change
        self._listed_at, self._verify_at = -math.inf, math.inf
        self._keys = ConsulFollower(connect, self._read, lambda _: on_change(), pause=0)
        self._catalog = ConsulFollower(connect, instances_of(mirror.settings.cluster_id), self._saw, LIST_SECONDS)
        self._keys.start()
        if mirror.settings.catalog:
            self._catalog.start()

    def stop(self) -> None:
        self._keys.stop()
        self._catalog.stop()

    @property
    def problem(self) -> str | None:
        return self._keys.problem or (self._catalog.problem if self._mirror.settings.catalog else None)

    def _saw(self, reading: Reading[Instance]) -> None:
        self._mirror.saw_instances(reading.entries)
        self._on_change()

    def _read(self, client: ConsulClient, before: Reading[None] | None, wait: float) -> Reading[None]:
        mirror = self._mirror
        if before and wait:
            index = mirror.prefix_index(client, before.index, max(min(wait, self._verify_at - time.monotonic()), 0.01))
            with self._writing:
                is_ours = index in mirror.own_indexes
            if index == mirror.index:
                self._verify_at = math.inf
            elif is_ours:
                self._verify_at = min(self._verify_at, time.monotonic() + VERIFY_SECONDS)
            if (is_ours or index == mirror.index) and time.monotonic() < self._verify_at:
                return Reading({}, index)
            time.sleep(max(self._listed_at + LIST_SECONDS - time.monotonic(), 0))
        published, approval = mirror.published, mirror.get(key := approval_key(mirror.settings))
        mirror.reload(client, whole=not wait)
        self._listed_at, self._verify_at = time.monotonic(), math.inf
        matters = mirror.published is not published or mirror.get(key) != approval
        return Reading({}, mirror.index, frozenset({mirror.settings.kv_prefix} if matters else ()))


log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 60
LOCKED_RETRY_SECONDS = 3  # a new leader writes nothing until the stack's lock is free
STEP_DOWN_SECONDS = 30  # without its cluster, a leader makes way for a replica that may have it
FINISH_SECONDS = 60  # after SIGTERM, an update has this long to finish before it is interrupted
STUCK_SECONDS = 1800
AGENTS_FIRST_SECONDS = 1  # after keys are written through, before the engine competes for the processor
SWITCH_SECONDS = 0.0005  # how long a thread that writes keys may have to wait for a busy one, after each answer
# Newer CLIs keep a log of every command, by default up to 500 MB of them.
_SMALL_LOGS = {"PULUMI_LOG_ROTATION_MAX_TOTAL_MB": "2", "PULUMI_LOG_ROTATION_MAX_AGE_DAYS": "1"}


@frozen
class WatchOptions:
    listen: tuple[str, int]
    resync: float
    deletion_window: float
    namespace: str


def _connection(config: Config) -> ConsulConnection:
    return resolve_consul(config.consul_config, os.environ, config.directory)


def _place_in_consul(config: Config) -> tuple[object, ...]:
    return config.consul_config, config.settings.kv_prefix, config.settings.cluster_id


class Watcher:
    def __init__(self, stack: StackChoice, options: WatchOptions) -> None:
        find_pulumi()
        self._options, self._changes = options, Changes(AGENTS_FIRST_SECONDS)
        self._edits, self._woken = ConfigEdits(stack, options.namespace), threading.Event()
        self._metrics = WatchMetrics(stack.name, self._health)
        self._server = HealthServer(options.listen, self._metrics)
        self._leadership = Leadership(partial(_connection, stack.config), stack.config.settings, self._report)
        self._backoff = Backoff(1, LONGEST_RETRY_SECONDS)
        self._failure: str | None = None
        self._stopping = False
        self._term = 0  # the election that the last pass ran under; 0 on standby
        self._ticked = time.monotonic()
        self._cluster_seen = self._not_before = -math.inf
        self._due = self._resync_at = math.inf

    def run(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._stop)
        os.environ.update(_SMALL_LOGS | dict(os.environ))
        sys.setswitchinterval(SWITCH_SECONDS)
        self._start_parts(self._open(self._edits.stack.config))
        self._server.start()
        self._leadership.start()
        log.info("watching for the stack %s", self._metrics.stack)
        try:
            while not self._stopping:
                self._tick(self._changes.take(TICK_SECONDS))
            self._record_the_rest()
        finally:
            self._stop_parts()
            self._leadership.resign()
        log.info("stopped")

    def _open(self, config: Config) -> ApiSource | FileSource:
        return (
            FileSource(config, self._options.namespace)
            if config.settings.manifests
            else ApiSource(config, self._report)
        )

    def _start_parts(self, source: ApiSource | FileSource) -> None:
        config, window, leadership = self._edits.stack.config, self._options.deletion_window, self._leadership
        self._source, self._woken, mirror = source, threading.Event(), ConsulMirror(config.settings)
        writer = KeyWriter(mirror, leadership, self._report)
        self._consul = ConsulChanges(partial(_connection, config), mirror, writer.lock, self._report)
        self._publisher = Publisher(config, source, leadership, window, mirror, writer)
        cluster = source.api if isinstance(source, ApiSource) else partial(connect_to_cluster, config)
        self._follow_up = FollowUp(self._publisher, leadership, window, cluster)
        self._passes = Passes(self._edits, source, leadership, self._metrics, self._publisher, self._follow_up)
        arguments = (self._publisher, self._woken, self._changes.report)
        threading.Thread(target=publish_on_every_change, args=arguments, name="writer", daemon=True).start()
        self._follow_up.start()

    def _stop_parts(self) -> None:
        self._publisher.close()
        self._woken.set()
        self._follow_up.finish()
        self._consul.stop()
        self._source.close()

    def _report(self) -> None:
        self._woken.set()
        self._changes.report()

    def _record_the_rest(self) -> None:
        """So that a stack which nothing watches any more has all that was written through in its state."""
        if self._publisher.is_ready and not self._leadership.interrupted:
            try:
                self._passes.run(cached=True, records_values=True)
            except ExporterError as error:
                log.warning("the state is left for the next run to bring up to date: %s", plain(str(error)))

    def _stop(self, _number: int, _frame: FrameType | None) -> None:
        timer = threading.Timer(
            0 if self._stopping else FINISH_SECONDS, setattr, (self._leadership, "interrupted", True)
        )
        timer.daemon = self._stopping = True
        timer.start()

    def _health(self) -> Health:
        is_stuck = time.monotonic() - self._ticked > STUCK_SECONDS
        return Health(
            leader=self._leadership.is_leader,
            events=self._source.events,
            stuck=f"one pass has run for over {STUCK_SECONDS} s" if is_stuck else None,
            consul=self._leadership.problem or self._consul.problem,
            cluster=self._source.problem or self._source.backend_problem,
            last_pass=self._edits.problem
            or self._failure
            or "\n".join(self._passes.guards)
            or self._passes.build_failure,
        )

    def _tick(self, changed: bool) -> None:
        self._follow_the_config()
        now = self._ticked = time.monotonic()
        health, is_blind = self._health(), self._source.problem is not None
        if not is_blind:
            self._cluster_seen = now
        self._leadership.candidate = now - self._cluster_seen < STEP_DOWN_SECONDS
        self._follow_election(self._leadership.term if health.leader else 0)
        if changed:
            self._due = now
        is_due = self._not_before <= now and min(self._due, self._resync_at) <= now
        if self._term and is_due and not (is_blind or health.consul or self._stopping):
            self._pass(now)

    def _follow_the_config(self) -> None:
        if stack := self._edits.look():
            try:
                self._take_up(stack)
            except ExporterError as error:
                self._edits.refuse(error)
        elif self._passes.awaits_the_files and self._edits.matching_files():
            self._due = time.monotonic()

    def _take_up(self, stack: StackChoice) -> None:
        """Everything that depends on the config is made anew. The lock is kept, unless it is another one."""
        source = self._open(stack.config)
        self._stop_parts()
        if _place_in_consul(stack.config) != _place_in_consul(self._edits.stack.config):
            self._leadership.resign()
            self._leadership = Leadership(partial(_connection, stack.config), stack.config.settings, self._report)
            self._leadership.start()
        self._edits.stack, self._edits.problem = stack, None
        self._start_parts(source)
        self._term, self._cluster_seen = 0, time.monotonic()
        log.info("now using the edited config of %s", stack.name)

    def _follow_election(self, term: int) -> None:
        if term == self._term:
            return
        log.info("this replica is the leader" if term else "this replica is no longer the leader")
        self._term, self._failure, self._backoff.failures = term, None, 0
        self._due = self._not_before = time.monotonic()
        self._resync_at = self._due + self._options.resync
        self._passes.forget()
        self._publisher.forget(stand_by=not term)

    def _pass(self, started: float) -> None:
        is_resync = started >= self._resync_at
        try:
            changed = self._passes.run(cached=not is_resync)
        except Exception as error:
            self._failed(error)
        else:
            self._failure, self._backoff.failures = None, 0
            if is_resync:
                self._resync_at = time.monotonic() + self._options.resync
            self._due = time.monotonic() + min(self._source.poll_seconds or math.inf, self._seconds_to_expiry())
            if self._passes.build_again_at > started:
                self._due = min(self._due, self._passes.build_again_at)
            if changed:
                self._changes.report()
        self._metrics.finished(self._health().last_pass is None, time.monotonic() - started)

    def _failed(self, error: Exception) -> None:
        is_expected = isinstance(error, ExporterError)
        last_failure = self._failure
        self._failure = str(error) if is_expected else f"a pass failed: {error!r}"
        self._metrics.failures += 1
        delay = min(self._backoff.next_delay(), LOCKED_RETRY_SECONDS if isinstance(error, StackLocked) else math.inf)
        self._due = self._not_before = time.monotonic() + delay
        lines = "\n".join(map(plain, self._failure.split("\n")))
        if not (isinstance(error, StackLocked) and self._failure == last_failure):
            log.error("%s (next try in %.0f s)", lines, delay, exc_info=not is_expected)

    def _seconds_to_expiry(self) -> float:
        expires = self._passes.expires
        return (expires - datetime.now(UTC)).total_seconds() if expires else math.inf
