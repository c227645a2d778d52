"""Takes Consul's values to validated, running files. Whatever fails, the last good files stay."""

import time
from collections.abc import Mapping
from dataclasses import replace

from exporter.agent.admin import server_health
from exporter.agent.generations import Folder, Saved
from exporter.agent.last_good import LastGood, Selection
from exporter.agent.loading import FileLoader
from exporter.agent.nginx import UdpProxy
from exporter.agent.patching import Configuration
from exporter.agent.ports import unbindable
from exporter.agent.rewind import Rewind
from exporter.agent.runners import Runner
from exporter.agent.tls import TlsChoice, TlsChooser
from exporter.agent.unsealing import Keyring
from exporter.agent.validation import Refusal
from exporter.consul.client import KeyValue
from exporter.consul.follower import Reading
from exporter.errors import ExporterError
from exporter.targets.haproxy.merge import Socket
from exporter.targets.haproxy.rendering import Circumstances, Rendered, Renderer
from exporter.targets.haproxy.template_blocks import Overrides, read_templates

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
        self._texts: dict[bytes, str] = {}
        self._down: frozenset[tuple[str, str]] = frozenset()
        self.loader = FileLoader(folder, runner, bool(self._options.interface), udp)
        self.tls = TlsChooser(self._options.certificates, keyring or Keyring(), folder.path, self._saved.secrets)
        self.rewind = Rewind(self._saved.history, grace)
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
        found = [*self.served.notes, *(self.rendered.warnings if self.rendered else []), *self.tls.warnings()]
        if self.template_problem:
            found.append(f"the last good templates stay in use: {self.template_problem}")
        return found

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
        if checked == set() or not (health := server_health(self._folder.path, checked)):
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
        self._texts = {
            entry.value: self._texts.get(entry.value) or entry.value.decode(errors="replace")
            for entry in reading.entries.values()
        }
        self.install({key: self._texts[entry.value] for key, entry in reading.entries.items()})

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
                    self.loader.shut({each.name for each in self.rendered.backends if each.source.key in unsafe})
                raise
        raise ExporterError(f"HAProxy still refuses the files after {_MAX_ATTEMPTS} attempts; check the templates")

    def start_current(self) -> None:
        self.loader.start_current()

    def _try(self, choice: Selection) -> bool:
        """False if something had to be set aside, so that there is a new choice to make."""
        rendered, tls = self._render(choice, self._overrides)
        if not self.served.values:
            _check_some_route_works(rendered)
        failed = {key: why for key, why in rendered.refused.items() if key not in choice.refused}
        objection = Refusal(next(iter(failed.values())), failed, {}) if failed else None
        if objection := objection or self.loader.run(Configuration(rendered, tls.listed), self.tls.for_checking(tls)):
            self._blame(objection, choice, rendered)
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
            if objection := self.loader.check(Configuration(rendered, tls.listed), self.tls.for_checking(tls)):
                raise ExporterError(" ".join([objection.summary, *(f"({key})" for key in list(objection.routes)[:3])]))
        self._overrides = overrides
        self._last_good.rejected.clear()

    def _render(self, choice: Selection, overrides: Overrides) -> tuple[Rendered, TlsChoice]:
        """Which ports can be bound and which certificates serve follows from a rendering, and also goes into it."""

        def render(tls: TlsChoice) -> Rendered:
            known = Circumstances(
                set(choice.held), choice.refused, self.blocked, down=self._down, blocked_udp=self.blocked_udp
            )
            return self._renderer.render(choice.values, overrides, self.tls.for_rendering(tls), known)

        assumed = self.blocked, self.blocked_udp, self.tls.for_rendering(self.tls.served)
        rendered = render(self.tls.served)
        tls = self.tls.choose(rendered)
        if self._options.runtime is not None:  # or else the files are for some other time or host
            ours = set(self._saved.sockets) if self._runner.holds_sockets() else set()
            self.blocked = unbindable(set(rendered.wanted) - ours, self._runner.supervised)
        if self._udp:
            self.blocked_udp = self._udp.reserve(rendered.udp_wanted)
        if assumed != (self.blocked, self.blocked_udp, self.tls.for_rendering(tls)):
            rendered = render(tls)
        return rendered, tls

    def _blame(self, objection: Refusal, choice: Selection, rendered: Rendered) -> None:
        """Sets aside the certificates or changed routes at fault. A route that works today is never at fault."""
        for name, why in objection.certificates.items():
            self.tls.set_aside(name, why)
        proven = self.rendered.owners.items() if self.rendered else {}.items()
        # A route that has taken over a section, such as another cluster's frontend, is not proven in it.
        unproven = {key for _, key in rendered.owners.items() - proven}
        working = {key for _, key in proven} - unproven - self.served.refused.keys()
        culprits = {
            (key, choice.values[key]): why
            for key, why in objection.routes.items()
            if key not in choice.refused and not (key in working and self.served.values[key] == choice.values[key])
        }
        if not culprits and not objection.certificates:
            raise ExporterError(objection.summary)
        self._last_good.rejected.update(culprits)

    def _commit(self, choice: Selection, rendered: Rendered, tls: TlsChoice) -> None:
        self._last_good.served, self.rendered = choice, rendered
        self.tls.commit(tls)
        choice = replace(choice, notes=[], review_at=None)
        self._saved = Saved(choice, self._overrides.texts, rendered.sockets, tls.secrets, self.rewind.history)
        self.loader.write()
        self._folder.save(self._saved)
        self.tls.tidy()


def _check_some_route_works(rendered: Rendered) -> None:
    """Running agents keep their old templates. A new one must not pass for healthy and replace them."""
    refusals = [rendered.refused.get(each.source.key) for each in rendered.backends]
    if refusals and all(refusals):
        raise ExporterError(f"every route is refused, so check the templates: {refusals[0]}")
