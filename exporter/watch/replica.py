"""The loop of `watch`."""

import logging
import math
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from types import FrameType

from exporter.backoff import Backoff
from exporter.consul.connection import ConsulConnection, resolve_consul
from exporter.errors import ExporterError
from exporter.report.wording import plain
from exporter.sync import update  # noqa: F401  Loaded now, so that the first change does not wait for it.
from exporter.sync.engine import find_pulumi
from exporter.sync.leader import Leadership
from exporter.sync.mirror import ConsulMirror
from exporter.sync.selection import StackChoice
from exporter.sync.write_through import KeyWriter
from exporter.watch.caches import ApiSource, FileSource
from exporter.watch.consul_changes import ConsulChanges
from exporter.watch.health import Health, HealthServer, WatchMetrics
from exporter.watch.pacing import Changes
from exporter.watch.publisher import Publisher, publish_on_every_change
from exporter.watch.reconciler import ConfigChanged, Reconciler

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 60
STEP_DOWN_SECONDS = 30  # without its cluster, a leader makes way for a replica that may have it
FINISH_SECONDS = 60  # after SIGTERM, an update has this long to finish before it is interrupted
STUCK_SECONDS = 1800
AGENTS_FIRST_SECONDS = 1  # after keys are written through, before the engine competes for the processor
SWITCH_SECONDS = 0.0005  # how long a thread that writes keys may have to wait for a busy one, after each answer
# Newer CLIs keep a log of every command, by default up to 500 MB of them.
_SMALL_LOGS = {"PULUMI_LOG_ROTATION_MAX_TOTAL_MB": "2", "PULUMI_LOG_ROTATION_MAX_AGE_DAYS": "1"}


@dataclass(frozen=True)
class WatchOptions:
    listen: tuple[str, int]
    resync: float
    deletion_window: float
    namespace: str
    write_through: bool = False


class Watcher:
    def __init__(self, stack: StackChoice, options: WatchOptions) -> None:
        config, settings = stack.config, stack.config.settings

        def consul() -> ConsulConnection:
            return resolve_consul(config.consul_config, os.environ, config.directory)

        find_pulumi()
        self._options, self._changes = options, Changes(AGENTS_FIRST_SECONDS if options.write_through else 0)
        self._woken = threading.Event()
        self._metrics = WatchMetrics(stack.name, self._health)
        self._server = HealthServer(options.listen, self._metrics)
        report = self._report
        self._leadership = Leadership(consul, settings, report)
        self._source = FileSource(config, options.namespace) if settings.manifests else ApiSource(config, report)
        mirror, window = ConsulMirror(settings), options.deletion_window
        writer = KeyWriter(mirror, self._leadership, report)
        self._consul = ConsulChanges(consul, mirror, writer.lock, report)
        self._publisher = Publisher(
            config, self._source, self._leadership, window, mirror, writer if options.write_through else None
        )
        self._reconciler = Reconciler(stack, self._source, self._leadership, self._metrics, window, self._publisher)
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
        if self._options.write_through:
            sys.setswitchinterval(SWITCH_SECONDS)
            arguments = (self._publisher, self._woken, self._changes.report)
            threading.Thread(target=publish_on_every_change, args=arguments, name="writer", daemon=True).start()
        self._server.start()
        self._leadership.start()
        log.info("watching for the stack %s", self._metrics.stack)
        try:
            while not self._stopping:
                self._tick(self._changes.take(TICK_SECONDS))
            self._record_the_rest()
        finally:
            self._publisher.forget(stand_by=False)
            self._consul.stop()
            self._leadership.resign()
            self._source.close()
        log.info("stopped")

    def _report(self) -> None:
        self._woken.set()
        self._changes.report()

    def _record_the_rest(self) -> None:
        """So that a stack which nothing watches any more has all that was written through in its state."""
        if self._options.write_through and self._publisher.is_ready and not self._leadership.interrupted:
            try:
                self._reconciler.reconcile(cached=True, records_values=True)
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
            last_pass=self._failure or "\n".join(self._reconciler.guards) or self._reconciler.build_failure,
        )

    def _tick(self, changed: bool) -> None:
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

    def _follow_election(self, term: int) -> None:
        if term == self._term:
            return
        log.info("this replica is the leader" if term else "this replica is no longer the leader")
        self._term, self._failure, self._backoff.failures = term, None, 0
        self._due = self._not_before = time.monotonic()
        self._resync_at = self._due + self._options.resync
        self._reconciler.forget()
        self._publisher.forget(stand_by=not term)

    def _pass(self, started: float) -> None:
        is_resync = started >= self._resync_at
        try:
            changed = self._reconciler.reconcile(cached=not is_resync)
        except ConfigChanged:
            raise
        except Exception as error:
            self._failed(error)
        else:
            self._failure, self._backoff.failures = None, 0
            if is_resync:
                self._resync_at = time.monotonic() + self._options.resync
            self._due = time.monotonic() + min(self._source.poll_seconds or math.inf, self._seconds_to_expiry())
            if self._reconciler.build_again_at > started:
                self._due = min(self._due, self._reconciler.build_again_at)
            if changed:
                self._changes.report()
        self._metrics.finished(self._health().last_pass is None, time.monotonic() - started)

    def _failed(self, error: Exception) -> None:
        is_expected = isinstance(error, ExporterError)
        self._failure = str(error) if is_expected else f"a pass failed: {error!r}"
        self._metrics.failures += 1
        delay = self._backoff.next_delay()
        self._due = self._not_before = time.monotonic() + delay
        lines = "\n".join(map(plain, self._failure.split("\n")))
        log.error("%s (next try in %.0f s)", lines, delay, exc_info=not is_expected)

    def _seconds_to_expiry(self) -> float:
        expires = self._reconciler.expires
        return (expires - datetime.now(UTC)).total_seconds() if expires else math.inf
