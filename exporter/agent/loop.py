"""The agent's loop."""

import dataclasses
import logging
import math
import queue
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from exporter.agent.generations import Folder, default_folder
from exporter.agent.installer import Installer
from exporter.agent.last_good import SETTLE_SECONDS
from exporter.agent.monitoring import AgentReport, StatusServer
from exporter.agent.ports import is_own_address
from exporter.agent.programs import find_program
from exporter.agent.runners import Commanded, Runner, Supervisor
from exporter.backoff import Backoff
from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import ConsulFollower, Reading, keys_under
from exporter.errors import ExporterError
from exporter.probes import parse_listen
from exporter.targets.haproxy.reader import Reader
from exporter.targets.haproxy.rendering import Renderer, RenderOptions, check_options

log = logging.getLogger(__name__)

TICK_SECONDS = 0.25
QUIET_SECONDS = 0.08  # a burst of writes has ended after this long without one
MAX_BURST_SECONDS = 1
FOLDER_SECONDS = 1
BLOCKED_SECONDS = 5
MAX_RETRY_SECONDS = 30
FORGIVE_SECONDS = 60
_MAX_FOLDER_BYTES = 80  # with the admin socket's name and HAProxy's suffix, it must fit a socket address


@dataclass(frozen=True)
class AgentOptions:
    balancer: str
    kv_prefix: str
    connect: Callable[[], ConsulConnection]
    render: RenderOptions
    folder: Path | None
    listen: str
    reload_command: str | None
    grace: float
    once: bool


def run_agent(options: AgentOptions) -> None:
    listen = parse_listen(options.listen)
    _check_host(options)
    connection = options.connect()
    folder = Folder(options.folder or default_folder(options.balancer, connection.url, options.kv_prefix))
    # Every host may be given the same list of peers.
    own = next(filter(is_own_address, options.render.peers), None)
    peers = tuple(peer for peer in options.render.peers if peer != own)
    render = dataclasses.replace(options.render, peers=peers, own_address=own, runtime=_runtime(options, folder))
    reader = Reader(options.kv_prefix, options.balancer)
    runner: Runner
    if options.once or options.reload_command:
        runner = Commanded(folder, options.reload_command)
    else:
        runner = Supervisor(folder, vrrp=bool(render.interface))
    installer = Installer(
        Renderer(reader, render), folder, runner, options.grace, 0 if options.once else SETTLE_SECONDS
    )
    installer.look_at_folders()
    if installer.template_problem and (options.once or not installer.served.values):
        raise ExporterError(installer.template_problem)

    if options.once:
        try:
            installer.install(_values(keys_under(reader.prefix)(ConsulClient(connection), None, 0)))
        except OSError as error:
            raise ExporterError(f"cannot write to {folder.path}: {error}") from None
        for warning in _warnings(installer):
            log.warning("%s", warning)
        return
    agent = _Agent(options, reader.prefix, folder, runner, installer)
    with StatusServer(listen, agent.report) as server:
        server.start()
        try:
            agent.run()
        finally:
            runner.stop()
            server.shutdown()


class _Agent:
    def __init__(self, options: AgentOptions, prefix: str, folder: Folder, runner: Runner, installer: Installer):
        self._name, self._folder, self._runner, self._installer = options.balancer, folder, runner, installer
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use in a signal handler
        self._follower = ConsulFollower(options.connect, keys_under(prefix), lambda _: self._wakes.put(None))
        self._stopping = False
        self._problem: str | None = None
        self._logged: set[str] = set()
        self._due = self._updated_at = self._update_seconds = 0.0
        self._failures = 0
        self._backoff = Backoff(1, MAX_RETRY_SECONDS)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGHUP, lambda *_: self._wakes.put(None))
        self._follower.start()
        looked_at = forgave_at = tried_at = time.monotonic()
        was_serving = False
        while not self._stopping:
            wanted = self._wait_for_changes()
            now = time.monotonic()
            if now > forgave_at + FORGIVE_SECONDS:
                forgave_at, wanted = now, self._installer.forgive() or wanted
            if now > looked_at + FOLDER_SECONDS:
                looked_at, wanted = now, self._installer.look_at_folders() or wanted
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
        unhealthy = None
        if self._stopping:
            unhealthy = "stopping"
        elif not self._runner.serving:
            unhealthy = f"not serving: {self._problem or follower.problem or 'HAProxy is starting'}"
        elif isinstance(self._runner, Supervisor) and self._runner.vrrp_down:
            unhealthy = "keepalived is not running"
        elif installer.rendered and not installer.rendered.sockets:
            unhealthy = "no port could be bound"
        return AgentReport(
            balancer=self._name,
            folder=self._folder.path,
            rendered=installer.rendered,
            held=installer.served.held,
            warnings=_warnings(installer),
            unhealthy=unhealthy,
            consul_problem=follower.problem,
            update_problem=self._problem or installer.template_problem,
            consul_answered_at=follower.answered_at,
            updated_at=self._updated_at,
            update_seconds=self._update_seconds,
            reloads=installer.reloads,
            failures=self._failures,
        )

    def _stop(self, *_: object) -> None:
        self._stopping = True
        self._wakes.put(None)

    def _wait_for_changes(self) -> bool:
        """Waits for one tick, or until a burst of changes has ended."""
        first = None
        try:
            while first is None or time.monotonic() < first + MAX_BURST_SECONDS:
                self._wakes.get(timeout=TICK_SECONDS if first is None else QUIET_SECONDS)
                first = first or time.monotonic()
        except queue.Empty:
            pass
        return first is not None

    def _update(self) -> None:
        installer = self._installer
        started, reloads = time.monotonic(), installer.reloads
        problem = _attempt(lambda: installer.install(_values(self._follower.latest)))
        if problem or not installer.rendered:
            problem = " ".join(filter(None, [problem, _attempt(installer.start_current)])) or None
        now = time.monotonic()
        if installer.reloads != reloads:
            self._updated_at, self._update_seconds = time.time(), now - started
        if problem:
            if problem != self._problem:
                log.error("%s", problem)
            self._failures += 1
            self._due = now + min(self._backoff.next_delay(), math.inf if self._runner.serving else BLOCKED_SECONDS)
        else:
            wait = (installer.served.review_at or math.inf) - time.time()
            uncertain = installer.blocked or not installer.rendered
            self._due, self._backoff.failures = now + min(wait, BLOCKED_SECONDS if uncertain else math.inf), 0
        self._problem = problem

    def _tend(self) -> None:
        warnings = [*_warnings(self._installer), *filter(None, [_attempt(self._runner.tend)])]
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(warnings)


def _values(reading: Reading[KeyValue] | None) -> dict[str, str] | None:
    return reading and {key: entry.value.decode(errors="replace") for key, entry in reading.entries.items()}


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


def _warnings(installer: Installer) -> list[str]:
    found = [*installer.served.notes, *(installer.rendered.warnings if installer.rendered else [])]
    if installer.template_problem:
        found.append(f"the last good templates stay in use: {installer.template_problem}")
    return found


def _runtime(options: AgentOptions, folder: Folder) -> Path | None:
    if not options.reload_command:
        return None if options.once else Path()  # a supervised HAProxy runs in the folder
    if len(bytes(folder.path)) > _MAX_FOLDER_BYTES:
        raise ExporterError(f"--dir: {folder.path} is too long for HAProxy's socket; keep it to {_MAX_FOLDER_BYTES}")
    return folder.path


def _check_host(options: AgentOptions) -> None:
    check_options(options.render)
    find_program("haproxy")
    if interface := options.render.interface:
        find_program("keepalived")
        if interface not in (known := [name for _, name in socket.if_nameindex()]):
            raise ExporterError(f"--interface: this host has no {interface}; use one of {', '.join(known)}")
    elif options.render.peers:
        raise ExporterError("--peer needs --interface, without which keepalived does not run")
