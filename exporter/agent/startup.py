"""Checks the agent's options and its host, and puts its parts together."""

import dataclasses
import logging
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from exporter.agent.access_log import LOG_SOCKET, AccessLog
from exporter.agent.counters import RouteCounters
from exporter.agent.generations import Folder, default_folder
from exporter.agent.installer import Installer
from exporter.agent.last_good import SETTLE_SECONDS
from exporter.agent.loop import AgentLoop
from exporter.agent.monitoring import StatusServer
from exporter.agent.nginx import UdpProxy
from exporter.agent.ports import is_own_address
from exporter.agent.programs import find_program
from exporter.agent.runners import MAX_OLD_PROCESSES, Commanded, Runner, Supervisor
from exporter.agent.secret_files import check_secrets_folder
from exporter.agent.unsealing import Keyring
from exporter.consul.client import ConsulClient
from exporter.consul.connection import ConsulConnection
from exporter.consul.follower import keys_under
from exporter.errors import ExporterError
from exporter.garbage import collect_less
from exporter.probes import parse_listen
from exporter.targets.haproxy.reader import Reader
from exporter.targets.haproxy.rendering import Renderer, RenderOptions, check_options

log = logging.getLogger(__name__)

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
    private_keys: tuple[Path, ...] = ()
    access_log: Path | None = None
    max_old_processes: int = MAX_OLD_PROCESSES


def run_agent(options: AgentOptions) -> None:
    listen = parse_listen(options.listen)
    _check_host(options)
    keyring, connection = Keyring(options.private_keys), options.connect()
    folder = Folder(options.folder or default_folder(options.balancer, connection.url, options.kv_prefix))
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
            runner, udp = Supervisor(folder, vrrp, options.max_old_processes, counters, pipe), UdpProxy(folder.path)
            running.callback(udp.stop)
        installer = Installer(renderer, folder, runner, options.grace, SETTLE_SECONDS, keyring, udp)
        installer.look_at_folders()
        if installer.template_problem and not installer.served.values:
            raise ExporterError(installer.template_problem)
        log_file = access_log.file if access_log else None
        loop = AgentLoop(renderer.reader, options.connect, folder, runner, installer, counters, udp, log_file)
        server = running.enter_context(StatusServer(listen, loop.report, counters))
        server.start()
        running.callback(server.shutdown)
        running.callback(runner.stop)
        loop.run()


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


def _render_options(options: AgentOptions, folder: Folder) -> RenderOptions:
    # Every host may be given the same list of peers.
    own = next(filter(is_own_address, options.render.peers), None)
    peers = tuple(peer for peer in options.render.peers if peer != own)
    log_target = f"unix@{folder.path / LOG_SOCKET}" if options.reload_command else "stdout"
    access_log = log_target if options.access_log else None
    return dataclasses.replace(
        options.render, peers=peers, own_address=own, runtime=_runtime(options, folder), access_log=access_log
    )


def _runtime(options: AgentOptions, folder: Folder) -> Path | None:
    if not options.reload_command:
        return None if options.once else Path()  # a supervised HAProxy runs in the folder
    if len(bytes(folder.path)) > _MAX_FOLDER_BYTES:
        raise ExporterError(f"--dir: {folder.path} is too long for HAProxy's socket; keep it to {_MAX_FOLDER_BYTES}")
    return folder.path


def _check_host(options: AgentOptions) -> None:
    check_options(options.render)
    find_program("haproxy")
    if options.once and options.access_log:
        raise ExporterError("--access-log needs a running agent to write the file; leave out --once")
    if interface := options.render.interface:
        find_program("keepalived")
        if interface not in (known := [name for _, name in socket.if_nameindex()]):
            raise ExporterError(f"--interface: this host has no {interface}; use one of {', '.join(known)}")
    elif options.render.peers:
        raise ExporterError("--peer needs --interface, without which keepalived does not run")
