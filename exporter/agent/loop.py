"""Runs the agent: checks its options and its host, puts its parts together, and follows Consul until it is stopped."""

import ctypes
import dataclasses
import gc
import logging
import math
import queue
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from exporter.agent.access_log import LOG_SOCKET, AccessLog, LogFile
from exporter.agent.bgp import Announcer, BgpOptions, check_bgp, servable_addresses
from exporter.agent.certificates import Keyring, check_secrets_folder
from exporter.agent.generations import Folder, default_folder
from exporter.agent.haproxies import MAX_OLD_PROCESSES
from exporter.agent.host import is_own_address
from exporter.agent.inspection import AgentReport, RouteCounters
from exporter.agent.installer import Installer
from exporter.agent.last_good import SETTLE_SECONDS
from exporter.agent.logins import LoginChecker
from exporter.agent.nginx import UdpProxy
from exporter.agent.programs import find_program
from exporter.agent.reporting import Outcome, Reporter
from exporter.agent.revocation import CLOSE_AFTER_SECONDS
from exporter.agent.runners import Commanded, Runner, Supervisor
from exporter.agent.slots import SlotKeeper
from exporter.agent.status_page import StatusServer
from exporter.consul.client import ConsulClient, ConsulConnection, KeyValue
from exporter.consul.reading import ConsulFollower, Reading, keys_under
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.garbage import collect_less
from exporter.haproxy.reader import Reader
from exporter.haproxy.rendering import Renderer, RenderOptions, check_options
from exporter.http_clients import Backoff
from exporter.probes import parse_listen

log = logging.getLogger(__name__)

_LIBC = ctypes.CDLL(None)
_RESTART_SIGNAL = signal.SIGUSR2  # The agent exits, and leaves its programs to the next one.
_TICK_SECONDS = 0.25
# A change that follows a reload this closely is taken for part of a burst, which should share one reload.
_AFTER_RELOAD_SECONDS = 0.25
_QUIET_SECONDS = 0.08  # a burst of writes has ended after this long without one
_MAX_BURST_SECONDS = 1
_FOLDER_SECONDS = 1
_BLOCKED_SECONDS = 5
_MAX_RETRY_SECONDS = 30
_FORGIVE_SECONDS = 60

_MAX_FOLDER_BYTES = 80  # with the admin socket's name and HAProxy's suffix, it must fit a socket address


@frozen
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
    private_keys: tuple[Path, ...] = ()
    access_log: Path | None = None
    max_old_processes: int = MAX_OLD_PROCESSES
    public_status: bool = False
    bgp: BgpOptions | None = None
    close_after: float = CLOSE_AFTER_SECONDS


def run_agent(options: AgentOptions) -> None:
    listen = parse_listen(options.listen)
    _check_host(options)
    keyring, connection = Keyring(options.private_keys), options.connect()
    supervised = not (options.reload_command or options.once)
    folder = Folder(options.folder or default_folder(options.balancer, connection.url, options.kv_prefix, supervised))
    if options.private_keys:
        check_secrets_folder(folder.path)
    renderer = Renderer(Reader(options.kv_prefix, options.balancer), _render_options(options, folder))
    if options.once:
        installer = Installer(renderer, folder, Commanded(folder, options.reload_command), options.grace, 0, keyring)
        _install_once(installer, ConsulClient(connection), renderer.reader.prefix, folder)
        return

    collect_less()
    with ExitStack() as running:
        counters, udp = RouteCounters(), None
        if access_log := options.access_log and AccessLog(options.access_log, folder.path):
            running.callback(access_log.stop)
        runner: Runner = Commanded(folder, options.reload_command)
        if not options.reload_command:
            vrrp, pipe = bool(options.render.interface), access_log.pipe if access_log else None
            runner = Supervisor(folder, vrrp, options.max_old_processes, counters, pipe, options.close_after)
            udp = UdpProxy(folder.path)
        installer = Installer(renderer, folder, runner, options.grace, SETTLE_SECONDS, keyring, udp)
        installer.look_at_folders()
        if installer.template_problem and not installer.served.values:
            raise ExporterError(installer.template_problem)
        log_file = access_log.file if access_log else None
        bgp = Announcer(options.balancer, folder.path, options.bgp) if options.bgp else None
        loop = _Loop(renderer.reader, options.connect, folder, runner, installer, counters, udp, log_file, bgp)
        server = running.enter_context(StatusServer(listen, loop.report, counters, options.public_status))
        server.start()
        running.callback(server.shutdown)
        loop.reporter.start()
        running.callback(loop.reporter.stop)
        with ExitStack() as serving:
            if udp:
                serving.callback(udp.stop)
            serving.callback(_stop_serving, runner, bgp)
            loop.run()
            if loop.is_restarting:
                serving.pop_all()
                _leave(runner, udp, access_log or None)


def _leave(*parts: Runner | UdpProxy | AccessLog | None) -> None:
    for part in filter(None, parts):
        part.leave()


def _stop_serving(runner: Runner, bgp: Announcer | None) -> None:
    with bgp.draining([view.folder for view in runner.views]) if bgp else nullcontext():
        runner.stop()


def _check_host(options: AgentOptions) -> None:
    check_options(options.render)
    find_program("haproxy")
    if options.once and options.access_log:
        raise ExporterError("--access-log needs a running agent to write the file; leave out --once")
    if options.bgp:
        check_bgp(options.bgp, bool(options.render.interface), not (options.once or options.reload_command))
    if interface := options.render.interface:
        find_program("keepalived")
        if interface not in (known := [name for _, name in socket.if_nameindex()]):
            raise ExporterError(f"--interface: this host has no {interface}; use one of {', '.join(known)}")
    elif options.render.peers:
        raise ExporterError("--peer needs --interface, without which keepalived does not run")


def _render_options(options: AgentOptions, folder: Folder) -> RenderOptions:
    # Every host may be given the same list of peers.
    own = next(filter(is_own_address, options.render.peers), None)
    peers = tuple(peer for peer in options.render.peers if peer != own)
    destination = f"unix@{folder.path / LOG_SOCKET}" if options.reload_command else "stdout"
    access_log = destination if options.access_log else None
    return dataclasses.replace(
        options.render, peers=peers, own_address=own, runtime=_runtime(options, folder), access_log=access_log
    )


def _runtime(options: AgentOptions, folder: Folder) -> Path | None:
    if not options.reload_command:
        return None if options.once else Path()  # a supervised HAProxy runs in the folder
    if len(bytes(folder.path)) > _MAX_FOLDER_BYTES:
        raise ExporterError(f"--dir: {folder.path} is too long for HAProxy's socket; keep it to {_MAX_FOLDER_BYTES}")
    return folder.path


def _install_once(installer: Installer, client: ConsulClient, prefix: str, folder: Folder) -> None:
    installer.look_at_folders()
    if installer.template_problem:
        raise ExporterError(installer.template_problem)
    try:
        installer.follow(keys_under(prefix)(client, None, 0), went_back=False)
    except OSError as error:
        raise ExporterError(f"cannot write to {folder.path}: {error}") from None
    for warning in installer.warnings():
        log.warning("%s", warning)


class _Loop:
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
        bgp: Announcer | None,
    ) -> None:
        self._name, self._folder, self._runner, self._installer = reader.name, folder, runner, installer
        self._counters, self._udp, self._log_file, self._bgp = counters, udp, log_file, bgp
        self.reporter = Reporter(connect, reader.kv_prefix, reader.name, folder.path)
        self._slots = SlotKeeper()
        self._logins = LoginChecker(folder.path, installer.checks)
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use in a signal handler
        self._follower = ConsulFollower(connect, keys_under(reader.prefix), self._on_reading)
        # The latest reading, and how often Consul has gone back so far. The loop may skip readings, but not that.
        self._latest: tuple[Reading[KeyValue] | None, int] = (None, 0)
        self._times_back = 0
        self._stopping = self.is_restarting = self._should_be_serving = False
        self._problem: str | None = None
        self._logged: set[str] = set()
        self._due = self._updated_at = self._update_seconds = 0.0
        self._burst_until = 0.0
        self._failures = 0
        self._backoff = Backoff(1, _MAX_RETRY_SECONDS)

    def run(self) -> None:
        signal.signal(signal.SIGTERM, self._stop)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(_RESTART_SIGNAL, self._stop)
        signal.signal(signal.SIGHUP, lambda *_: self._wakes.put(None))
        self._follower.start()
        self._installer.look_at_udp_servers()
        looked_at = forgave_at = tried_at = time.monotonic()
        while not self._stopping:
            wanted = self._wait_for_changes()
            now = time.monotonic()
            if now > forgave_at + _FORGIVE_SECONDS:
                forgave_at, wanted = now, self._installer.forgive() or wanted
            # A change from Consul goes first, unless a stream of them would keep the folders waiting.
            if now > looked_at + _FOLDER_SECONDS * (2 if wanted else 1):
                looked_at = now
                wanted = any([self._installer.look_at_folders(), self._installer.look_at_udp_servers(), wanted])
            died = self._should_be_serving and not self._runner.serving
            if (died or self._has_lost_annex()) and now > tried_at + 1:
                log.warning("HAProxy has ended; starting it again")
                wanted = True
            if (wanted or now >= self._due) and not self._stopping:
                tried_at = now
                self._update()
                _give_memory_back()
            elif died:
                continue  # keepalived keeps the addresses unless the restart fails
            self._tend()

    def report(self) -> AgentReport:
        installer, follower = self._installer, self._follower
        return AgentReport(
            balancer=self._name,
            views=self._runner.views,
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
            load=self._slots.load,
            bgp=self._bgp.live if self._bgp else None,
        )

    def _has_lost_annex(self) -> bool:
        return isinstance(self._runner, Supervisor) and self._runner.lost_annex

    def _unhealthy(self) -> str | None:
        if self._stopping:
            return "stopping"
        if not self._runner.serving:
            return f"not serving: {self._problem or self._follower.problem or 'HAProxy is starting'}"
        if isinstance(self._runner, Supervisor) and self._runner.vrrp_down:
            return "keepalived is not running"
        if self._installer.rendered and not self._installer.rendered.sockets:
            return "no port could be bound"
        return self._bgp.unhealthy if self._bgp else None

    def _warnings(self) -> list[str]:
        problems = (part.problem for part in (self._udp, self._log_file, self._logins) if part)
        of_routes = [*self._installer.warnings(), *self._slots.load.warnings]
        return [*of_routes, *filter(None, problems), *(self._bgp.warnings() if self._bgp else ())]

    def _on_reading(self, reading: Reading[KeyValue]) -> None:
        self._latest = reading, self._latest[1] + reading.went_back
        self._wakes.put(None)

    def _stop(self, number: int, _: object) -> None:
        self._stopping, self.is_restarting = True, number == _RESTART_SIGNAL
        self._wakes.put(None)

    def _wait_for_changes(self) -> bool:
        """Waits for one tick, or for a change. Only a burst that has already caused a reload is waited out."""
        try:
            self._wakes.get(timeout=_TICK_SECONDS)
        except queue.Empty:
            return False
        first = time.monotonic()
        with suppress(queue.Empty):
            while time.monotonic() < first + _MAX_BURST_SECONDS:
                self._wakes.get(timeout=_QUIET_SECONDS if first < self._burst_until else 0)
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
        now, is_serving = time.monotonic(), self._runner.serving
        # An update that went well has left HAProxy running, although it may have died since.
        self._should_be_serving = is_serving or (not problem and installer.rendered is not None)
        if installer.reloads != reloads:
            self._updated_at, self._update_seconds = time.time(), now - started
            self._burst_until = now + _AFTER_RELOAD_SECONDS
            self._slots.hurry()
        if installer.rendered:
            self._counters.keep_only(installer.rendered)
        if problem:
            if problem != self._problem:
                log.error("%s", problem)
            self._failures += 1
            self._due = now + min(self._backoff.next_delay(), math.inf if is_serving else _BLOCKED_SECONDS)
        else:
            reviews = filter(None, [installer.served.review_at, installer.rewind.history.until])
            wait = min(reviews, default=math.inf) - time.time() if reading else math.inf
            uncertain = installer.blocked or installer.blocked_udp or not installer.rendered
            self._due, self._backoff.failures = now + min(wait, _BLOCKED_SECONDS if uncertain else math.inf), 0
        self._problem = problem
        if reading:
            # An agent that is waiting for the first stack's run is in no trouble.
            stuck = (problem or (self._udp.problem if self._udp else None)) if reading.entries else None
            outcome = Outcome(reading, installer.served.values, installer.rendered, installer.warnings(), stuck)
            self.reporter.tell(outcome)

    def _tend(self) -> None:
        problems = [_attempt(part.tend) for part in (self._runner, self._udp, self._logins) if part]
        problems.append(_attempt(self._announce))
        self._slots.note_udp(self._udp.take_limited() if self._udp else ())
        problems.append(_attempt(lambda: self._slots.tend(view.folder for view in self._runner.views)))
        warnings = [*self._warnings(), *filter(None, problems)]
        for warning in warnings:
            if warning not in self._logged:
                log.warning("%s", warning)
        self._logged = set(warnings)

    def _announce(self) -> None:
        if not self._bgp:
            return
        assert self._udp and isinstance(self._runner, Supervisor)
        addresses = None
        if rendered := self._installer.rendered:
            # A withdrawal resets the address's connections, so a program that has ended first gets another start.
            lost = self._runner.lost_sockets if self._problem else ()
            addresses = servable_addresses([*set(rendered.sockets).difference(lost), *self._udp.sockets])
        self._bgp.tend(self._runner.takes_traffic, addresses)


def _give_memory_back() -> None:
    """Rendering leaves cycles that hold whole routes, and the C library keeps what a large change has used."""
    gc.collect(0)
    if trim := getattr(_LIBC, "malloc_trim", None):  # only glibc has it
        trim(0)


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
