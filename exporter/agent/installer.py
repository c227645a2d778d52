"""Takes Consul's values to validated, running files. Whatever fails, the last good files stay."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from exporter.agent.generations import Folder, Saved
from exporter.agent.last_good import LastGood, Selection
from exporter.agent.ports import unbindable
from exporter.agent.runners import Runner
from exporter.agent.validation import Objection, check_haproxy, check_keepalived
from exporter.errors import ExporterError
from exporter.targets.haproxy.certificates import Certificates, Stamp, find_certificates, stamp
from exporter.targets.haproxy.merge import Socket
from exporter.targets.haproxy.rendering import Circumstances, Rendered, Renderer
from exporter.targets.haproxy.template_blocks import Overrides, read_templates

log = logging.getLogger(__name__)

# HAProxy reports only some of a file's errors at a time.
_MAX_ATTEMPTS = 100
ROTATION_SECONDS = 4


class Installer:
    def __init__(self, renderer: Renderer, folder: Folder, runner: Runner, grace: float, settle: float) -> None:
        self._renderer, self._folder, self._runner = renderer, folder, runner
        self._options = renderer.options
        self._saved = folder.load(renderer.reader)
        self._last_good = LastGood(renderer.reader, grace, settle, self._saved.choice)
        self._overrides = Overrides(self._saved.templates)
        self._tried_templates: dict[str, str] | None = None
        self._certificates = Certificates()
        self._stamp: Stamp | None = None
        self._lost_at: float | None = None
        self._loaded_stamp: Stamp | None = None
        self._loaded_files: dict[str, str] = {}
        self.blocked: dict[Socket, str] = {}
        self.template_problem: str | None = None
        self.rendered: Rendered | None = None
        self.reloads = 0

    @property
    def served(self) -> Selection:
        return self._last_good.served

    def look_at_folders(self) -> bool:
        """Whether the certificates or the templates have changed."""
        changed = self._look_at_certificates()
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

    def _look_at_certificates(self) -> bool:
        now = stamp(self._options.certificates)
        if now == self._stamp:
            return False
        found = find_certificates(self._options.certificates)
        # A certificate and its key are seldom replaced in the same instant.
        if set(self._certificates.names) - set(found.names):
            self._lost_at = self._lost_at or time.monotonic()
            if time.monotonic() < self._lost_at + ROTATION_SECONDS:
                return False
        self._stamp, self._certificates, self._lost_at = now, found, None
        return True

    def forgive(self) -> bool:
        """Lets what was refused be tried again, as a file that a template names may have appeared."""
        anything = bool(self._last_good.rejected or self.template_problem)
        self._last_good.rejected.clear()
        self._tried_templates = None if self.template_problem else self._tried_templates
        return anything

    def install(self, published: Mapping[str, str] | None) -> None:
        for _ in range(_MAX_ATTEMPTS):
            choice = self._last_good.choose(published, time.time())
            if published is None and not choice.values:
                return
            rendered = self._render(choice, self._overrides)
            refusals = [rendered.refused.get(section.source.key) for section in rendered.backends]
            if not self.served.values and refusals and all(refusals):
                # Running agents keep their old templates. A new one must not pass for healthy and replace them.
                raise ExporterError(f"every route is refused, so check the templates: {refusals[0]}")
            if failed := {key: why for key, why in rendered.refused.items() if key not in choice.refused}:
                self._blame(Objection(next(iter(failed.values())), failed, {}), choice, rendered)
            elif objection := self._load(rendered):
                self._blame(objection, choice, rendered)
            else:
                self._commit(choice, rendered)
                return
        raise ExporterError(f"HAProxy still refuses the files after {_MAX_ATTEMPTS} attempts; check the templates")

    def start_current(self) -> None:
        """The last resort when nothing can be rendered: the files that last ran."""
        if self._runner.supervised and not self._runner.serving and self._folder.current.exists():
            generation = self._folder.path / self._folder.current.readlink()
            self._runner.load(generation, self.rendered.backends if self.rendered else [], True)

    def _adopt(self, texts: dict[str, str]) -> None:
        """New templates must suit everything that is being served."""
        if texts == self._overrides.texts:
            return
        overrides = Overrides(texts)
        if self.served.values:
            rendered = self._render(self.served, overrides)
            for key, why in rendered.refused.items():
                if key not in self.served.refused:
                    raise ExporterError(f"the templates fail for {key}: {why}")
            if objection := check_haproxy(self._stage(rendered), rendered, self._certificates):
                raise ExporterError(" ".join([objection.summary, *(f"({key})" for key in list(objection.routes)[:3])]))
        self._overrides = overrides
        self._last_good.rejected.clear()

    def _render(self, choice: Selection, overrides: Overrides) -> Rendered:
        def render(blocked: Mapping[Socket, str]) -> Rendered:
            known = Circumstances(set(choice.held), choice.refused, blocked)
            return self._renderer.render(choice.values, overrides, self._certificates, known)

        rendered = render(self.blocked)
        if self._options.runtime is None:  # the files are for some other time or host
            return rendered
        ours = set(self._saved.sockets) if self._runner.holds_sockets() else set()
        blocked = unbindable(set(rendered.wanted) - ours, self._runner.supervised)
        if blocked == self.blocked:
            return rendered
        self.blocked = blocked
        return render(blocked)

    def _stage(self, rendered: Rendered) -> Path:
        return self._folder.stage(self._files(rendered))

    def _files(self, rendered: Rendered) -> dict[str, str]:
        return {
            name: text for name, text in rendered.files.items() if self._options.interface or name != "keepalived.conf"
        }

    def _load(self, rendered: Rendered) -> Objection | None:
        files, loaded = self._files(rendered), self._loaded_files
        changed = {name for name in files.keys() | loaded.keys() if files.get(name) != loaded.get(name)}
        if self._stamp != self._loaded_stamp or not self._runner.serving:
            changed.add("haproxy.cfg")
        if not changed:
            return None
        generation = self._stage(rendered)
        if objection := check_haproxy(generation, rendered, self._certificates):
            return objection
        if "keepalived.conf" in changed:
            check_keepalived(generation)
        # If loading fails half-way, nobody knows which files are in use.
        self._loaded_files = {}
        self._runner.load(generation, rendered.backends, changed != {"keepalived.conf"})
        self._loaded_files, self._loaded_stamp = files, self._stamp
        self.reloads += 1
        routes = len({section.source.route.object for section in rendered.backends})
        log.info("loaded %s: %d routes on %d ports", self._folder.current, routes, len(rendered.sockets))
        return None

    def _blame(self, objection: Objection, choice: Selection, rendered: Rendered) -> None:
        """Sets aside the certificates or changed routes at fault. A route that works today is never at fault."""
        for name, why in objection.certificates.items():
            self._certificates = self._certificates.without(name, why)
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

    def _commit(self, choice: Selection, rendered: Rendered) -> None:
        self._last_good.served, self.rendered = choice, rendered
        saved = Saved(dataclasses.replace(choice, notes=[], review_at=None), self._overrides.texts, rendered.sockets)
        if saved != self._saved:
            self._saved = saved
            self._folder.save(saved)
