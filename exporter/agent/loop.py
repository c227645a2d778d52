"""The agent's loop."""

import logging
import math
import queue
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from exporter.agent.access_log import LogFile
from exporter.agent.counters import RouteCounters
from exporter.agent.generations import Folder
from exporter.agent.inspection import AgentReport
from exporter.agent.installer import Installer
from exporter.agent.nginx import UdpProxy
from exporter.agent.runners import Runner, Supervisor
from exporter.backoff import Backoff
from exporter.consul.client import KeyValue
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import ConsulFollower, Reading, keys_under
from exporter.errors import ExporterError
from exporter.targets.haproxy.reader import Reader

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
# A change that follows a reload this closely is taken for part of a burst, which should share one reload.
AFTER_RELOAD_SECONDS = 0.25
QUIET_SECONDS = 0.08  # a burst of writes has ended after this long without one
MAX_BURST_SECONDS = 1
FOLDER_SECONDS = 1
BLOCKED_SECONDS = 5
MAX_RETRY_SECONDS = 30
FORGIVE_SECONDS = 60


class AgentLoop:
    def __init__(
        self,
        reader: Reader,
        connect: Callable[[], ConsulConnection],
        folder: Folder,
        runner: Runner,
        installer: Installer,
        counters: RouteCounters,
        udp: UdpProxy | None,
        log_file: LogFile | None,
    ) -> None:
        self._name, self._folder, self._runner, self._installer = reader.name, folder, runner, installer
        self._counters, self._udp, self._log_file = counters, udp, log_file
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use in a signal handler
        self._follower = ConsulFollower(connect, keys_under(reader.prefix), self._on_reading)
        # The latest reading, and how often Consul has gone back so far. The loop may skip readings, but not that.
        self._latest: tuple[Reading[KeyValue] | None, int] = (None, 0)
        self._times_back = 0
        self._stopping = False
        self._problem: str | None = None
        self._logged: set[str] = set()
        self._due = self._updated_at = self._update_seconds = 0.0
        self._burst_until = 0.0
        self._failures = 0
        self._backoff = Backoff(1, MAX_RETRY_SECONDS)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGHUP, lambda *_: self._wakes.put(None))
        self._follower.start()
        self._installer.look_at_udp_servers()
        looked_at = forgave_at = tried_at = time.monotonic()
        was_serving = False
        while not self._stopping:
            wanted = self._wait_for_changes()
            now = time.monotonic()
            if now > forgave_at + FORGIVE_SECONDS:
                forgave_at, wanted = now, self._installer.forgive() or wanted
            # A change from Consul goes first, unless a stream of them would keep the folders waiting.
            if now > looked_at + FOLDER_SECONDS * (2 if wanted else 1):
                looked_at = now
                wanted = any([self._installer.look_at_folders(), self._installer.look_at_udp_servers(), wanted])
            died = was_serving and not self._runner.serving
            if died and now > tried_at + 1:
                log.warning("HAProxy has ended; starting it again")
                wanted = True
            if (wanted or now >= self._due) and not self._stopping:
                tried_at = now
                self._update()
                was_serving = self._runner.serving
            elif died:
                continue  # keepalived keeps the addresses unless the restart fails
            self._tend()

    def report(self) -> AgentReport:
        installer, follower = self._installer, self._follower
        return AgentReport(
            balancer=self._name,
            folder=self._folder.path,
            rendered=installer.rendered,
            held=installer.served.held,
            warnings=self._warnings(),
            unhealthy=self._unhealthy(),
            consul_problem=follower.problem,
            update_problem=self._problem or installer.template_problem or (self._udp.problem if self._udp else None),
            consul_answered_at=follower.answered_at,
            updated_at=self._updated_at,
            update_seconds=self._update_seconds,
            reloads=installer.reloads,
            failures=self._failures,
            runtime_updates=installer.loader.runtime_updates,
            old_processes=self._runner.old_processes if isinstance(self._runner, Supervisor) else 0,
            outdated_keys=len(installer.rewind.history.outdated),
            dropped_log_lines=self._log_file.dropped if self._log_file else 0,
            tls=installer.tls.served,
        )

    def _unhealthy(self) -> str | None:
        if self._stopping:
            return "stopping"
        if not self._runner.serving:
            return f"not serving: {self._problem or self._follower.problem or 'HAProxy is starting'}"
        if isinstance(self._runner, Supervisor) and self._runner.vrrp_down:
            return "keepalived is not running"
        if self._installer.rendered and not self._installer.rendered.sockets:
            return "no port could be bound"
        return None

    def _warnings(self) -> list[str]:
        problems = (each.problem for each in (self._udp, self._log_file) if each)
        return [*self._installer.warnings(), *filter(None, problems)]

    def _on_reading(self, reading: Reading[KeyValue]) -> None:
        self._latest = reading, self._latest[1] + reading.went_back
        self._wakes.put(None)

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._wakes.put(None)

    def _wait_for_changes(self) -> bool:
        """Waits for one tick, or for a change. Only a burst that has already caused a reload is waited out."""
        try:
            self._wakes.get(timeout=TICK_SECONDS)
        except queue.Empty:
            return False
        first = time.monotonic()
        with suppress(queue.Empty):
            while time.monotonic() < first + MAX_BURST_SECONDS:
                self._wakes.get(timeout=QUIET_SECONDS if first < self._burst_until else 0)
        return True

    def _update(self) -> None:
        installer = self._installer
        started, reloads = time.monotonic(), installer.reloads
        reading, times_back = self._latest
        went_back, self._times_back = times_back > self._times_back, times_back
        problem = _attempt(lambda: installer.follow(reading, went_back))
        if (problem or not installer.rendered) and not self._runner.serving:
            problem = " ".join(filter(None, [problem, _attempt(installer.start_current)])) or None
            if self._runner.serving:
                self._wakes.put(None)  # The files may be older than what HAProxy was last given at run time.
        now = time.monotonic()
        if installer.reloads != reloads:
            self._updated_at, self._update_seconds = time.time(), now - started
            self._burst_until = now + AFTER_RELOAD_SECONDS
        if installer.rendered:
            self._counters.keep_only(installer.rendered)
        if problem:
            if problem != self._problem:
                log.error("%s", problem)
            self._failures += 1
            self._due = now + min(self._backoff.next_delay(), math.inf if self._runner.serving else BLOCKED_SECONDS)
        else:
            reviews = filter(None, [installer.served.review_at, installer.rewind.history.until])
            wait = min(reviews, default=math.inf) - time.time() if reading else math.inf
            uncertain = installer.blocked or installer.blocked_udp or not installer.rendered
            self._due, self._backoff.failures = now + min(wait, BLOCKED_SECONDS if uncertain else math.inf), 0
        self._problem = problem

    def _tend(self) -> None:
        problems = [_attempt(each.tend) for each in (self._runner, self._udp) if each]
        warnings = [*self._warnings(), *filter(None, problems)]
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(warnings)


def _attempt(action: Callable[[], None]) -> str | None:
    """What went wrong. The agent must outlive any fault, or HAProxy would stop with it."""
    try:
        action()
    except (ExporterError, OSError) as error:
        return " ".join(str(error).splitlines())
    except Exception as error:
        log.exception("unexpected error")
        return f"unexpected error: {error!r}"
    return None
