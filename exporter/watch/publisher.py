"""The quick half of the leader's work: plan from the caches, and write keys through if that is asked for."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from exporter.backoff import Backoff
from exporter.config.load import Config
from exporter.consul.client import ConsulClient, KeyValue
from exporter.model.published import StackState
from exporter.pipeline import Run, plan_snapshot
from exporter.plan.incremental import IncrementalPlanner
from exporter.plan.result import Change
from exporter.report.wording import plain
from exporter.sync.leader import Leadership
from exporter.sync.mirror import ConsulMirror
from exporter.sync.unrecorded import counting_unrecorded, noted_index
from exporter.sync.write_through import KeyWriter, Outdated
from exporter.watch.approval import approval_command_for, approval_key, with_approvals
from exporter.watch.caches import ApiSource, FileSource

log = logging.getLogger(__name__)

ATTEMPTS = 3
MOST_KEYS_LOGGED = 3


class Publisher:
    """Any thread may use it. Plans are made one at a time, so none is older than the one before."""

    def __init__(
        self,
        config: Config,
        source: ApiSource | FileSource,
        leadership: Leadership,
        window: float,
        mirror: ConsulMirror | None = None,
        writer: KeyWriter | None = None,
    ) -> None:
        self._source, self._leadership, self._window = source, leadership, window
        self.mirror, self.writer = mirror or ConsulMirror(config.settings), writer
        self._lock, self._planner = threading.RLock(), IncrementalPlanner()
        self._config = self._approved = config
        self._approval: KeyValue | None = None
        self.client = ConsulClient(config.consul)
        self._stack: StackState | None = None
        self._term = 0  # in which `_stack` was given
        self._written: dict[str, Change] = {}

    def configure(self, config: Config) -> None:
        """A config that is the same apart from its approvals, and perhaps a rotated token."""
        with self._lock:
            if config.consul != self.client.connection:
                self.client = ConsulClient(config.consul)
            if config.settings != self._config.settings:
                self._config, self._approved = config, with_approvals(config, self._approval)

    def know(self, recorded: StackState) -> None:
        """Tells it what the state holds."""
        with self._lock:
            command = approval_command_for(self._config.settings, self._config.datacenter)
            since = self._leadership.record.unrecorded_since if self.writer else noted_index(self.mirror)
            self._stack = counting_unrecorded(replace(recorded, approve_with=command), self.mirror, since)
            self._term = self._leadership.term

    def forget(self, *, stand_by: bool) -> None:
        with self._lock:
            self._stack, self._written, self._planner = None, {}, IncrementalPlanner()
            if stand_by:
                self._source.stand_by()

    def freshen(self, *, relist: bool) -> None:
        with self._lock:
            if relist:
                self._source.relist()
            self._source.trim()

    @property
    def is_ready(self) -> bool:
        return self._stack is not None and self._leadership.is_leader and self._term == self._leadership.term

    def publish(self) -> Run:
        for _ in range(ATTEMPTS - 1):
            with contextlib.suppress(Outdated):
                return self._publish()
        return self._publish()

    def plan_directly(self) -> Run:
        """From a read of the cluster past the caches. It is never written through: the caches may still be older."""
        with self._lock:
            config, stack, published = self._with_approvals(), self._stack, self.mirror.published
        snapshot = self._source.snapshot(published, cached=False)
        return plan_snapshot(config, snapshot, published, stack, self.client, self._recently_deleted())

    def take_written(self) -> list[Change]:
        """What has been written through since this was last called."""
        with self._lock:
            written, self._written = self._written, {}
            return list(written.values())

    def _publish(self) -> Run:
        with self._lock:
            config, published = self._with_approvals(), self.mirror.published
            snapshot = self._source.snapshot(published, cached=True)
            run = plan_snapshot(
                config, snapshot, published, self._stack, self.client, self._recently_deleted(), self._planner.plan
            )
            if self.writer and self._stack and self.is_ready:
                # Beforehand, since a write that fails may have been made in part.
                created = {each.key for each in run.plan.changes if each.action == "create"}
                if created and not run.plan.blocked_by("stop", "stop-up"):
                    self._stack = replace(self._stack, keys=(self._stack.keys or frozenset()) | created)
                self._note(self.writer.write(self.client, run.plan, published))
            return run

    def _note(self, written: list[Change]) -> None:
        for each in written:
            self._written.setdefault(each.key, each)
        if written:
            more = f" and {len(written) - MOST_KEYS_LOGGED} more" if len(written) > MOST_KEYS_LOGGED else ""
            log.info("wrote %s%s", plain(", ".join(each.key for each in written[:MOST_KEYS_LOGGED])), more)

    def _with_approvals(self) -> Config:
        if (approval := self.mirror.get(approval_key(self._config.settings))) != self._approval:
            self._approval, self._approved = approval, with_approvals(self._config, approval)
        return self._approved

    def _recently_deleted(self) -> frozenset[int]:
        return frozenset(self._leadership.record.recently_deleted(time.time(), self._window))


def publish_on_every_change(publisher: Publisher, woken: threading.Event, on_failure: Callable[[], None]) -> None:
    """For a thread of its own. It never waits for more changes: those that come meanwhile share the next plan."""
    backoff = Backoff(0.05, 2)
    while woken.wait():
        woken.clear()
        try:
            if publisher.is_ready:
                publisher.publish()
            backoff.failures = 0
        except Exception:  # The main loop makes the same attempt, and reports it and tries again if it fails too.
            on_failure()
            time.sleep(backoff.next_delay())
