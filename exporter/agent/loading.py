"""Makes a rendering the one that runs: through HAProxy's runtime API if that can do it, and else by a reload."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from exporter.agent.admin import Command, CommandRefused, open_session, server_health
from exporter.agent.certificate_list import CERTIFICATE_LIST
from exporter.agent.generations import Folder
from exporter.agent.nginx import NGINX_CONF, UdpProxy
from exporter.agent.patching import Configuration, NeedsReload
from exporter.agent.runners import Runner, Supervisor
from exporter.agent.validation import Refusal, check_haproxy, check_keepalived
from exporter.errors import ExporterError
from exporter.targets.haproxy.certificates import Certificates

log = logging.getLogger(__name__)

_KEEPALIVED_CONF = "keepalived.conf"


class FileLoader:
    def __init__(self, folder: Folder, runner: Runner, vrrp: bool, udp: UdpProxy | None) -> None:
        self._folder, self._runner, self._vrrp, self._udp = folder, runner, vrrp, udp
        # None where it is not known. They differ only while a change that HAProxy has taken cannot be written.
        self._running: Configuration | None = None
        self._written: Configuration | None = None
        self.reloads = self.runtime_updates = 0

    def check(self, wanted: Configuration, certificates: Certificates) -> Refusal | None:
        return check_haproxy(self._folder.stage(self._files(wanted)), wanted.rendered, certificates)

    def run(self, wanted: Configuration, certificates: Certificates) -> Refusal | None:
        """After this, `write` must bring the files up to date."""
        if not self._runner.serving:
            self._running = None
        if self._running and (self._patch(self._running, wanted) or self._is_same(self._running, wanted)):
            self._running = wanted
            return None
        return self._reload(wanted, certificates)

    def write(self) -> None:
        """Requests do not wait for the disk, so files follow a runtime change, and do not go before it."""
        if not (wanted := self._running):
            return
        if not self._written or not self._is_same(self._written, wanted):
            generation = self._folder.stage(self._files(wanted))
            self._check_keepalived(generation, wanted)
            self._runner.load(generation, wanted.rendered.backends, False)
        self._written = wanted
        if self._udp:
            self._udp.serve(wanted.rendered.files.get(NGINX_CONF), wanted.rendered.udp_sockets)

    def start_current(self) -> None:
        """The last resort when nothing can be rendered or written: the files that last ran."""
        if self._runner.supervised and not self._runner.serving and self._folder.current.exists():
            generation = self._folder.path / self._folder.current.readlink()
            self._runner.load(generation, self._written.rendered.backends if self._written else [], True)
            self._running = self._written

    def shut(self, backends: Collection[str]) -> None:
        """Takes these backends' servers out of the running HAProxy until its next reload, which needs no disk."""
        self._running = None
        with suppress(OSError, CommandRefused), open_session(self._folder.path) as session:
            for backend, server in server_health(self._folder.path, backends):
                session.run(Command(("set", "server", f"{backend}/{server}", "state", "maint")))
            log.warning("shut %s: they are unsafe without the change that cannot be loaded", ", ".join(backends))

    def _patch(self, running: Configuration, wanted: Configuration) -> bool:
        if not isinstance(self._runner, Supervisor):
            return False
        try:
            self.runtime_updates += self._runner.patch(running, wanted)
        except NeedsReload:
            return False
        except (CommandRefused, OSError) as error:
            log.info("reloading, because the runtime API failed: %s", error)
            self._running = None
            return False
        return True

    def _reload(self, wanted: Configuration, certificates: Certificates) -> Refusal | None:
        generation = self._folder.stage(self._files(wanted))
        # Our own HAProxy checks the files as it starts, beside the old one. Reading them twice would double the wait.
        if not self._runner.supervised and (objection := check_haproxy(generation, wanted.rendered, certificates)):
            return objection
        self._check_keepalived(generation, wanted)
        try:
            self._runner.load(generation, wanted.rendered.backends, True)
        except ExporterError:
            if self._runner.supervised and (objection := check_haproxy(generation, wanted.rendered, certificates)):
                return objection
            self._running = self._running if self._runner.supervised else None
            raise
        except OSError:
            self._running = self._written = None  # It failed half-way.
            raise
        self._running = self._written = wanted
        self.reloads += 1
        routes = len({each.source.route.object for each in wanted.rendered.backends})
        ports = len(wanted.rendered.sockets) + len(wanted.rendered.udp_sockets)
        log.info("loaded %s: %d routes on %d ports", self._folder.current, routes, ports)
        return None

    def _check_keepalived(self, generation: Path, wanted: Configuration) -> None:
        before = self._written.rendered.files[_KEEPALIVED_CONF] if self._written else None
        if self._vrrp and wanted.rendered.files[_KEEPALIVED_CONF] != before:
            check_keepalived(generation)

    def _is_same(self, one: Configuration, other: Configuration) -> bool:
        return one.certificates == other.certificates and one.rendered.files == other.rendered.files

    def _files(self, wanted: Configuration) -> dict[str, str]:
        files = {name: text for name, text in wanted.rendered.files.items() if self._vrrp or name != _KEEPALIVED_CONF}
        if wanted.certificates:
            files[CERTIFICATE_LIST] = "".join(f"{each.line}\n" for each in wanted.certificates)
        return files
