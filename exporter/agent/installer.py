"""Takes Consul's values to validated, running files. Whatever fails, the last good ones stay."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from exporter.agent.certificates import CERTIFICATE_LIST, Keyring
from exporter.agent.generations import Folder, Saved
from exporter.agent.host import HostPorts, unbindable
from exporter.agent.last_good import LastGood, Rewind, Selection
from exporter.agent.logins import KnownChecks
from exporter.agent.nginx import UdpProxy
from exporter.agent.programs import Refusal, check_haproxy, check_keepalived
from exporter.agent.runners import Runner, Supervisor
from exporter.agent.runtime_api import Command, CommandRefused, Configuration, open_session, served_health, server_rows
from exporter.agent.tls import TlsChoice, TlsChooser
from exporter.consul.client import KeyValue
from exporter.consul.reading import Reading
from exporter.errors import ExporterError
from exporter.haproxy.certificates import Certificates
from exporter.haproxy.placement import NeedsReload
from exporter.haproxy.rendering import Circumstances, Rendered, Renderer
from exporter.haproxy.sections import BackendSection
from exporter.haproxy.table import Frontend, Socket
from exporter.haproxy.templating import Overrides, read_templates
from exporter.model.published import differing_keys

log = logging.getLogger(__name__)

_KEEPALIVED_CONF = "keepalived.conf"

# HAProxy reports only some of a file's errors at a time.
_MAX_ATTEMPTS = 100


class Installer:
    def __init__(
        self,
        renderer: Renderer,
        folder: Folder,
        runner: Runner,
        grace: float,
        settle: float,
        keyring: Keyring | None = None,
        udp: UdpProxy | None = None,
    ) -> None:
        self._renderer, self._folder, self._runner, self._udp = renderer, folder, runner, udp
        self._options = renderer.options
        self._saved = folder.load(renderer.reader)
        self._last_good = LastGood(renderer.reader, grace, settle, self._saved.choice)
        self._overrides = Overrides(self._saved.templates)
        self._tried_templates: dict[str, str] | None = None
        self._entries: Mapping[str, KeyValue] = {}
        self._texts: dict[str, str] = {}  # of those entries
        self._down: frozenset[tuple[str, str]] = frozenset()
        self.loader = _FileLoader(folder, runner, bool(self._options.interface), udp)
        keyring = keyring or Keyring()
        self.checks = KnownChecks(keyring)
        self.tls = TlsChooser(
            self._options.certificates, keyring, folder.path, self._saved.secrets, self._saved.gateway_secrets
        )
        self.rewind = Rewind(self._saved.history, grace)
        self._host_ports = HostPorts(folder.path)
        self.blocked: dict[Socket, str] = {}
        self.blocked_udp: dict[Socket, str] = {}
        self.template_problem: str | None = None
        self.rendered: Rendered | None = None

    @property
    def served(self) -> Selection:
        return self._last_good.served

    @property
    def reloads(self) -> int:
        return self.loader.reloads

    def warnings(self) -> list[str]:
        lines = [*self.served.notes, *(self.rendered.warnings if self.rendered else []), *self.tls.warnings()]
        lines += self.checks.warnings
        if self.template_problem:
            lines.append(f"the last good templates stay in use: {self.template_problem}")
        return lines

    def look_at_folders(self) -> bool:
        """Whether the certificates, the private keys or the templates have changed."""
        changed = self.tls.look()
        try:
            texts = read_templates(self._options.templates)
        except ExporterError as error:
            self._tried_templates, self.template_problem = None, str(error)
            return changed
        if texts == self._tried_templates:
            return changed
        self._tried_templates = texts
        try:
            self._adopt(texts)
            self.template_problem = None
        except (ExporterError, OSError) as error:
            self.template_problem = str(error)
        return True

    def look_at_udp_servers(self) -> bool:
        """Whether their health has changed. nginx has no checks of its own, so HAProxy makes them."""
        checked = None  # At the start, the HAProxy that an earlier agent left may know of dead nodes.
        if self.rendered:
            checked = {name for name, section in self.rendered.sections.items() if section.mode == "udp"}
        if checked == set() or not (health := served_health(self._runner.views, checked)):
            return False
        before, self._down = (
            self._down,
            frozenset(key for key, (state, _) in health.items() if state.startswith("DOWN")),
        )
        return self._down != before

    def forgive(self) -> bool:
        """Lets what was refused be tried again, as a file that a template names may have appeared."""
        anything = bool(self._last_good.rejected or self.template_problem)
        self._last_good.rejected.clear()
        self._tried_templates = None if self.template_problem else self._tried_templates
        return anything

    def follow(self, reading: Reading[KeyValue] | None, went_back: bool) -> None:
        """`reading` is None until Consul answers. `went_back` is whether it has gone back since the last call."""
        if reading is None:
            self.install(None)
            return
        self.rewind.see(reading, went_back, time.time())
        # The same text object for the same value lets every cache below compare by identity.
        for key in sorted(differing_keys(self._entries, reading.entries)):
            if entry := reading.entries.get(key):
                self._texts[key] = entry.value.decode(errors="replace")
            else:
                del self._texts[key]
        self._entries = reading.entries
        self.install(self._texts)

    def install(self, published: Mapping[str, str] | None) -> None:
        for _ in range(_MAX_ATTEMPTS):
            choice = self._last_good.choose(published, time.time(), self.rewind.history.outdated)
            if published is None and not choice.values:
                return
            try:
                if self._try(choice):
                    return
            except (ExporterError, OSError):
                if self.rendered and (unsafe := self._last_good.unsafe_without(choice)):
                    self.loader.shut([section for section in self.rendered.backends if section.source.key in unsafe])
                raise
        raise ExporterError(f"HAProxy still refuses the files after {_MAX_ATTEMPTS} attempts; check the templates")

    def start_current(self) -> None:
        self.loader.start_current()

    def _try(self, choice: Selection) -> bool:
        """False if something had to be set aside, so that there is a new choice to make."""
        rendered, tls = self._render(choice, self._overrides)
        if not self.served.values:
            _check_some_route_works(rendered)
        self.checks.add(rendered.logins.checks)  # before HAProxy can ask about them
        failed = {key: why for key, why in rendered.refused.items() if key not in choice.refused}
        refusal = Refusal(next(iter(failed.values())), failed, {}) if failed else None
        if refusal := refusal or self.loader.run(Configuration(rendered, tls.listed), self.tls.for_checking(tls)):
            self._blame(refusal, choice, rendered)
            return False
        self._commit(choice, rendered, tls)
        return True

    def _adopt(self, texts: dict[str, str]) -> None:
        """New templates must suit everything that is being served."""
        if texts == self._overrides.texts:
            return
        overrides = Overrides(texts)
        if self.served.values:
            rendered, tls = self._render(self.served, overrides)
            for key, why in rendered.refused.items():
                if key not in self.served.refused:
                    raise ExporterError(f"the templates fail for {key}: {why}")
            if refusal := self.loader.check(Configuration(rendered, tls.listed), self.tls.for_checking(tls)):
                raise ExporterError(" ".join([refusal.summary, *(f"({key})" for key in list(refusal.routes)[:3])]))
        self._overrides = overrides
        self._last_good.rejected.clear()

    def _render(self, choice: Selection, overrides: Overrides) -> tuple[Rendered, TlsChoice]:
        """Which ports can be bound and which certificates serve follows from a rendering, and also goes into it."""

        def render(tls: TlsChoice) -> Rendered:
            has_old = isinstance(self._runner, Supervisor) and self._runner.old_processes > 0
            known = Circumstances(set(choice.held), choice.refused, self.blocked, self.blocked_udp, self._down, has_old)
            return self._renderer.render(choice.values, overrides, self.tls.for_rendering(tls), known)

        assumed = self.blocked, self.blocked_udp, self.tls.for_rendering(self.tls.served)
        rendered = render(self.tls.served)
        tls = self.tls.choose(rendered)
        self._find_blocked(rendered.merged.frontends)
        if assumed != (self.blocked, self.blocked_udp, self.tls.for_rendering(tls)):
            rendered = render(tls)
        return rendered, tls

    def _find_blocked(self, frontends: list[Frontend]) -> None:
        if self._options.runtime is not None:  # or else the files are for some other time or host
            ours = set(self._saved.sockets) if self._runner.holds_sockets() else set()
            new = (frontend for frontend in frontends if frontend.protocol != "udp" and frontend.socket not in ours)
            self.blocked = self._host_ports.blocked(new, partial(unbindable, supervised=self._runner.supervised))
        if self._udp:
            udp = (frontend for frontend in frontends if frontend.protocol == "udp")
            self.blocked_udp = self._host_ports.blocked(udp, self._udp.reserve)

    def _blame(self, refusal: Refusal, choice: Selection, rendered: Rendered) -> None:
        """Sets aside the certificates or changed routes at fault. A route that works today is never at fault."""
        for name, why in refusal.certificates.items():
            self.tls.set_aside(name, why)
        proven = self.rendered.owners.items() if self.rendered else {}.items()
        # A route that has taken over a section, such as another cluster's frontend, is not proven in it.
        unproven = {key for _, key in rendered.owners.items() - proven}
        working = {key for _, key in proven} - unproven - self.served.refused.keys()
        culprits = {
            (key, choice.values[key]): why
            for key, why in refusal.routes.items()
            if key not in choice.refused and not (key in working and self.served.values[key] == choice.values[key])
        }
        if not culprits and not refusal.certificates:
            raise ExporterError(refusal.summary)
        self._last_good.rejected.update(culprits)

    def _commit(self, choice: Selection, rendered: Rendered, tls: TlsChoice) -> None:
        self._last_good.served, self.rendered = choice, rendered
        self.tls.commit(tls)
        self.checks.keep_only(rendered.logins.checks)
        choice = replace(choice, notes=[], review_at=None)
        self._saved = Saved(
            choice, self._overrides.texts, rendered.sockets, tls.secrets, self.rewind.history, tls.gateway_secrets
        )
        self.loader.write()
        self._folder.save(self._saved)
        self.tls.tidy()


def _check_some_route_works(rendered: Rendered) -> None:
    """Running agents keep their old templates. A new one must not pass for healthy and replace them."""
    refusals = [rendered.refused.get(section.source.key) for section in rendered.backends]
    if refusals and all(refusals):
        raise ExporterError(f"every route is refused, so check the templates: {refusals[0]}")


class _FileLoader:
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
        if self._running and self._patch(self._running, wanted):
            self._running = wanted
            return None
        return self._reload(wanted, certificates)

    def write(self) -> None:
        """Neither requests nor restrictions wait for the disk, so files follow a runtime change."""
        if not (wanted := self._running):
            return
        if self._udp:
            self._udp.serve(wanted.rendered.udp)
        if not self._written or not self._is_same(self._written, wanted):
            generation = self._folder.stage(self._files(wanted))
            self._check_keepalived(generation, wanted)
            self._runner.load(generation, wanted, False)
        self._written = wanted

    def start_current(self) -> None:
        """The last resort when nothing can be rendered or written: the files that last ran."""
        if self._runner.supervised and not self._runner.serving and self._folder.current.exists():
            generation = self._folder.path / self._folder.current.readlink()
            self._runner.load(generation, self._written, True)
            self._running = self._written

    def shut(self, sections: Collection[BackendSection]) -> None:
        """Takes these backends' servers out of the running HAProxy until its next reload, which needs no disk."""
        self._running, backends = None, {section.name for section in sections}
        if self._udp:
            self._udp.shut({section.source.route.object for section in sections})
        for view in self._runner.views:
            own = [name for name in view.backends or backends if view.name_of(name) in backends]
            with suppress(OSError, CommandRefused), open_session(view.folder) as session:
                for row in server_rows(view.folder, ["svname"], own):
                    session.run(Command(("set", "server", f"{row['pxname']}/{row['svname']}", "state", "maint")))
        log.warning("shut %s: they are unsafe without the change that cannot be loaded", ", ".join(backends))

    def _patch(self, running: Configuration, wanted: Configuration) -> bool:
        if not isinstance(self._runner, Supervisor):
            return self._is_same(running, wanted)
        try:
            self.runtime_updates += self._runner.patch(wanted, lambda: self._files(wanted))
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
        if not self._runner.supervised and (refusal := check_haproxy(generation, wanted.rendered, certificates)):
            return refusal
        self._check_keepalived(generation, wanted)
        try:
            self._runner.load(generation, wanted, True)
        except ExporterError:
            if self._runner.supervised and (refusal := check_haproxy(generation, wanted.rendered, certificates)):
                return refusal
            self._running = self._running if self._runner.supervised else None
            raise
        except OSError:
            self._running = self._written = None  # It failed half-way.
            raise
        self._running = self._written = wanted
        self.reloads += 1
        routes = len({section.source.route.object for section in wanted.rendered.backends})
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
            files[CERTIFICATE_LIST] = "".join(f"{certificate.line}\n" for certificate in wanted.certificates)
        return files
