"""The HAProxy processes of one agent, arranged so that no change cuts a connection and memory stays bounded.

A reload leaves the old process behind for as long as it has a connection, which may be months. So the main process is
reloaded for a route only while no old one is left. Otherwise the change goes to a spare backend or to an annex
(haproxy/placement.py). A new annex also takes over from those that have no connections, so the number of processes
follows the routes that are in use, and not the number of changes.
"""

import logging
import re
import resource
import shutil
import signal
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from exporter.agent.haproxy_process import Haproxy, link_admin_socket, listeners_of, start_haproxy
from exporter.agent.runtime_api import (
    BACKENDS,
    CommandRefused,
    Configuration,
    Contents,
    ServerStates,
    View,
    ask,
    info_of,
    parse_stat,
    serving_pid,
)
from exporter.errors import ExporterError
from exporter.haproxy.memo import united
from exporter.haproxy.placement import (
    SPARES_CFG,
    NeedsReload,
    Spares,
    Unit,
    annex_files,
    checks_of,
    maps_for,
    ports_of,
    relay_name,
    relay_to,
    relayed_unit,
    with_alternatives,
)
from exporter.haproxy.sections import SERVER_STATE
from exporter.haproxy.table import Socket
from exporter.model.published import written_keys

log = logging.getLogger(__name__)

MAX_OLD_PROCESSES = 8
_LOOK_SECONDS = 1
_FEW_UNITS = 12
# HAProxy's tables for this many take 4 MiB, whether or not they are used.
_ANNEX_CONNECTIONS = 32768
# A client of a replaced main process may send one more request, within the keep-alive timeout.
_LAST_REQUEST_SECONDS = 120
_UNITS_IN_SECONDS = {"us": 1e-6, "ms": 1e-3, "": 1e-3, "s": 1, "m": 60, "h": 3600, "d": 86400}


class Haproxies:
    def __init__(self, folder: Path, max_old: int, log_pipe: int | None, count: Callable[[View], object]) -> None:
        """`count` reads a process's counters before they are lost."""
        self._folder, self._max_old, self._log_pipe, self._count = folder, max_old, log_pipe, count
        self._main: Haproxy | None = None
        self._annexes: list[Haproxy] = []
        self._old: list[Haproxy] = []
        self._stopping: list[Haproxy] = []
        self._relayed_by: dict[Haproxy, list[Haproxy]] = {}  # the old main processes that may still use an old annex
        self._spares: Spares | None = None
        self._head = ""
        self._relays_down: set[str] = set()
        self._look_at = 0.0
        self._last_number = 0
        self.wanted: Configuration | None = None  # None while it is not known what they serve
        self._inherited_pid = serving_pid(folder)
        self._inherited = self._adopt()  # an earlier agent's, which serve until the first reload
        # A copy of every listening socket passes through the agent.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    @property
    def serving(self) -> bool:
        return (main := self._main) is not None and main.program.alive

    @property
    def lost_annex(self) -> bool:
        """The next `change` gives its units another home."""
        return not all(annex.program.alive for annex in self._annexes)

    @property
    def lost_sockets(self) -> list[Socket]:
        ended = (annex for annex in self._annexes if not annex.program.alive)
        return [unit.socket for annex in ended for unit in annex.units.values() if unit.socket]

    @property
    def inherited(self) -> bool:
        """Whether the main process that an earlier agent left still serves. Its old ones take no new connection."""
        return any(main.program.alive and main.program.pid == self._inherited_pid for main in self._inherited[:1])

    @property
    def old_processes(self) -> int:
        return len(self._old)

    @property
    def views(self) -> list[View]:
        return [process.view for process in self._all]

    @property
    def _current(self) -> list[Haproxy]:
        return [*filter(None, [self._main]), *self._annexes]

    @property
    def _all(self) -> list[Haproxy]:
        return [*self._current, *self._inherited, *self._old]

    def holds_sockets(self) -> bool:
        return any(process.program.alive for process in self._all)

    def states(self) -> ServerStates:
        return ServerStates([process.view for process in (*self._current, *self._inherited)])

    def reload(self, generation: Path, wanted: Configuration | None) -> None:
        """A new main process takes over everything. `wanted` is what the files hold, if that is known."""
        # Annexes serve only while there is an old process, so the first main process never relays.
        spares = Spares(wanted.rendered, with_relays=self.holds_sockets()) if wanted else None
        before = [*self._current, *self._inherited]
        with (
            _spare_files(generation, spares) as added,
            listeners_of(process.folder for process in self._all) as listeners,
        ):
            configs = [generation / "haproxy.cfg", *added]
            try:
                arguments = [word for config in configs for word in ("-f", str(config))]
                program = start_haproxy(arguments, self._folder, listeners, self._log_pipe)
            except ExporterError:
                for main in before[:1]:  # It may have replaced the admin socket before it failed.
                    with suppress(OSError):
                        link_admin_socket(main.folder, self._folder)
                raise
            config = "".join(config.read_text() for config in configs)
            main = Haproxy(self._linked_folder(), program, config)
            self._retire(before, [process for process in before if process not in self._annexes])
            with listeners_of([main.folder]) as kept:
                in_use = {listener.identity for listener in kept}
            for listener in listeners:
                if listener.place and in_use and listener.identity not in in_use:
                    listener.stop_listening()
        self._main, self._annexes, self._inherited = main, [], []
        self._spares, self._relays_down, self.wanted = spares, set(), wanted
        if wanted:
            rendered = wanted.rendered
            self._head = rendered.head
            contents = Contents(rendered.sections, rendered.maps, wanted.certificates)
            main.begin(rendered.head, ports_of(rendered) | checks_of(rendered), contents)
        else:
            main.view = View(main.folder)

    def change(self, wanted: Configuration, files: Callable[[], Mapping[str, str]]) -> bool:
        """Whether there was anything to change. Raises NeedsReload before it changes anything."""
        main, spares, rendered = self._main, self._spares, wanted.rendered
        if not (main and spares and self.wanted) or rendered.head != self._head:
            raise NeedsReload
        units = ports_of(rendered, united(process.units for process in self._current)) | checks_of(rendered)
        # A port that objects share stays with the main process, whatever becomes of its backends.
        shared = {name: unit for name, unit in units.items() if unit.socket and not unit.owner and name in main.units}
        if any(unit.text != main.units[name].text for name, unit in shared.items()):
            raise NeedsReload
        reached = united(unit.backends for unit in shared.values())
        chosen = spares.choose(reached[name] for name in main.lacking(reached))
        relayed = (relayed_unit(reached[name]) for name, spare in chosen.items() if spare.is_relay)
        units |= {unit.name: unit for unit in relayed}

        alive = [process for process in self._current if process.program.alive]
        holders = united(dict.fromkeys(process.units, process) for process in alive)
        served = united(process.units for process in alive)
        homeless = [
            units[name]
            for name in written_keys(served, units)
            if name not in shared and not (name in holders and holders[name].can_serve(units[name]))
        ]
        states = self.states()
        if homeless:
            self._end_finished()
            if not self._old:
                raise NeedsReload
            moving = [units[name] for name in self._idle_units(len(homeless)) if name in units]
            annex = self._start_annex(dict.fromkeys([*homeless, *moving]), wanted, files(), states)
            holders |= dict.fromkeys(annex.units, annex)

        spares.take(chosen, reached)
        closed = set(self.wanted.rendered.sockets) - set(rendered.sockets)
        departed = {}
        for process in self._current:
            staying = {name: units[name] for name in process.units if name in units and holders.get(name) is process}
            departed[process] = process.keep_only(staying)
        self.wanted = wanted
        try:
            changed = self._bring_up_to_date(states, look_at_relays=bool(homeless))
        except NeedsReload:
            raise CommandRefused("HAProxy cannot make this change while it runs") from None
        finally:
            self._let_go(departed, closed)
        return changed or bool(homeless) or any(departed.values())

    def tend(self) -> None:
        self._end_finished(only_recent=time.monotonic() < self._look_at)
        if time.monotonic() < self._look_at:
            return
        self._look_at = time.monotonic() + _LOOK_SECONDS
        self._limit_old()
        for process in self._all:
            process.save()
        if not self.serving or not self.wanted or self.lost_annex:
            return
        if any([self._forget_left(), self._look_at_relays()]):
            self._bring_up_to_date(self.states())
        for process in self._current:
            process.delete_retired_servers()
        self._free_spares()

    def leave(self) -> None:
        """The processes go on, for the next agent."""
        for process in self._all:
            process.save()

    def stop(self, seconds: float) -> None:
        """An annex stops after the main process, whose last requests it may have to answer."""
        deadline = time.monotonic() + seconds
        annexes, self._annexes = [*self._annexes, *self._inherited[1:]], []
        self._inherited = self._inherited[:1]
        self._retire(annexes, [*self._current, *self._inherited])
        everything = [*self._all, *self._stopping]
        for has_relays in (False, True):
            group = [process for process in everything if (process in self._relayed_by) == has_relays]
            for process in group:
                process.let_finish()
            while any(process.program.alive for process in group) and time.monotonic() < deadline:
                time.sleep(0.02)
        for process in everything:
            process.program.end(2)
            process.remove_folder()

    def _adopt(self) -> list[Haproxy]:
        """The main process comes first, and then the newest."""
        processes = []
        for folder in (self._folder / "processes").glob("[0-9]*"):
            self._last_number = max(self._last_number, int(folder.name))
            if process := Haproxy.adopt(folder):
                processes.append(process)
            else:
                shutil.rmtree(folder, ignore_errors=True)
        main = self._inherited_pid
        if main and all(process.program.pid != main for process in processes):
            processes += filter(None, [Haproxy.adopt(self._linked_folder())])
        if processes:
            log.info("taking over from the HAProxy that an earlier agent left")
        return sorted(processes, key=lambda process: (process.program.pid != main, -process.number))

    def _new_folder(self) -> Path:
        self._last_number += 1
        folder = self._folder / "processes" / str(self._last_number)
        folder.mkdir(parents=True)
        return folder

    def _linked_folder(self) -> Path:
        """For the main process, which runs in the agent's folder."""
        try:
            link_admin_socket(self._folder, folder := self._new_folder())
        except OSError:
            return self._folder  # A full disk must not keep HAProxy down.
        return folder

    def _idle_units(self, new: int) -> list[str]:
        """Those that a new annex takes along. A large annex waits for as many others, so that a change costs little."""
        names: list[str] = []
        for annex in sorted(self._annexes, key=lambda annex: len(annex.units)):
            if len(annex.units) <= max(_FEW_UNITS, new + len(names)) and annex.connections() == 0:
                names += annex.units
        return names

    def _start_annex(
        self, units: Collection[Unit], wanted: Configuration, files: Mapping[str, str], states: ServerStates
    ) -> Haproxy:
        """What an annex cannot serve is left to a reload, which also finds the route at fault."""
        assert self._main
        own = annex_files(self._head, units, files)
        backends, folder = united(unit.backends for unit in units), None
        is_large = int(info_of(self._main.folder).get("Maxconn", 0)) > _ANNEX_CONNECTIONS
        arguments = ["-f", "haproxy.cfg", *(["-n", str(_ANNEX_CONNECTIONS)] if is_large else [])]
        moved = {unit.socket for unit in units} & set(self.wanted.rendered.sockets if self.wanted else ())
        try:
            folder = self._new_folder()
            for name, text in (own | {SERVER_STATE: states.file_for(backends.values())}).items():
                (folder / name).write_text(text)
            with listeners_of(process.folder for process in self._current if moved) as listeners:
                program = start_haproxy(arguments, folder, listeners, self._log_pipe)
        except (ExporterError, OSError) as error:
            log.info("reloading, because an annex did not start: %s", error)
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
            raise NeedsReload from None
        annex = Haproxy(folder, program, own["haproxy.cfg"], is_annex=True)
        annex.begin(
            self._head, {unit.name: unit for unit in units}, Contents(backends, maps_for(units), wanted.certificates)
        )
        self._annexes.append(annex)
        return annex

    def _bring_up_to_date(self, states: ServerStates, look_at_relays: bool = False) -> bool:
        assert self._main and self.wanted
        changes = []
        for annex in self._annexes:
            if annex.units:
                units = [*annex.leaving.values(), *annex.units.values()]
                contents = Contents(united(unit.backends for unit in units), maps_for(units), self.wanted.certificates)
                changes.append(annex.change(contents, states))
        if look_at_relays:
            self._look_at_relays()
        return any([*changes, self._main.change(self._main_contents(), states)])

    def _main_contents(self) -> Contents:
        main, spares, wanted = self._main, self._spares, self.wanted
        assert main and spares and wanted
        sections, maps = wanted.rendered.sections, wanted.rendered.maps
        backends = united(unit.backends for unit in (*main.leaving.values(), *main.units.values()))
        for name in main.lacking(backends):
            del backends[name]
        annex_of = {name: annex for annex in self._annexes for name in annex.units}
        for name, spare in spares.taken.items():
            section = sections[name]
            if spare.is_relay:
                folder = annex_of[relay_name(section)].folder.relative_to(self._folder)
                section = relay_to(section, str(folder), name not in self._relays_down)
            backends[spare.name] = section
        if last_rules := [unit for unit in main.leaving.values() if unit.owner]:
            maps_left = maps_for(last_rules)
            maps = {file: {**maps_left.get(file, {}), **maps.get(file, {})} for file in {**maps, **maps_left}}
        return Contents(backends, spares.in_maps(maps, sections), wanted.certificates)

    def _let_go(self, departed: Mapping[Haproxy, Mapping[str, Unit]], closed: Collection[Socket]) -> None:
        for process, units in departed.items():
            process.shut_down(frontend for unit in units.values() if unit.socket for frontend in unit.frontends)
        with listeners_of(process.folder for process in self._current if closed) as listeners:
            for listener in listeners:
                if listener.place in closed:
                    listener.stop_listening()
        emptied = [annex for annex in self._annexes if not annex.units]
        self._annexes = [annex for annex in self._annexes if annex.units]
        self._retire(emptied, [])

    def _retire(self, processes: Iterable[Haproxy], mains: list[Haproxy]) -> None:
        for process in processes:
            if process.folder == self._folder:
                process.let_finish()  # Another process has its only admin socket now.
                self._stopping.append(process)
                continue
            if any(name.startswith("relayed:") for name in process.connections_by_frontend()):
                self._relayed_by[process] = [main for main in mains if main is not process]
            process.retire()
            self._old.append(process)
        self._end_finished(only_recent=True)

    def _end_finished(self, only_recent: bool = False) -> None:
        now = time.monotonic()
        for process in list(self._old):
            age = now - (process.retired_at or 0)
            if only_recent and age > _LOOK_SECONDS:
                continue
            users = [main for main in self._relayed_by.get(process, ()) if main not in self._relayed_by]
            is_needed = age < _LAST_REQUEST_SECONDS and any(main in self._all for main in users)
            is_busy = process.program.alive and (is_needed or process.connections() != 0)
            if is_busy and age < _hard_stop_seconds(self._head):
                if age > _LAST_REQUEST_SECONDS:
                    process.stop_checking()
                continue
            self._count(process.view)
            process.program.send_signal(signal.SIGTERM if is_busy else signal.SIGUSR1)
            self._old.remove(process)
            self._relayed_by.pop(process, None)
            self._stopping.append(process)
        for process in [process for process in self._stopping if not process.program.alive]:
            process.remove_folder()
            self._stopping.remove(process)

    def _limit_old(self) -> None:
        """An object that is edited again and again loses its own oldest connections, and nobody else loses any."""
        by_owner: dict[str, list[tuple[Haproxy, Unit]]] = {}
        for process in self._old:
            for unit in process.leaving.values() if process.is_annex else ():
                if unit.owner:
                    by_owner.setdefault(unit.owner, []).append((process, unit))
        for owner, left in by_owner.items():
            if len({process for process, _ in left}) <= self._max_old:
                continue
            busy = [(process, unit) for process, unit in left if _is_busy(unit, process.connections_by_frontend())]
            oldest = list(dict.fromkeys(process for process, _ in busy))[: -self._max_old]
            for process, unit in left:
                if process in oldest:
                    log.warning("closing the oldest connections of %s, as --max-old-processes is reached", owner)
                    process.close_connections(unit.backends)
                if process in oldest or (process, unit) not in busy:
                    del process.leaving[unit.name]

    def _forget_left(self) -> bool:
        """Whether a current process is done with some unit that has left it. Open streams need nothing of it."""
        anything, since = False, time.monotonic() - _LAST_REQUEST_SECONDS
        for process in self._current:
            if process.leaving and (counts := process.connections_by_frontend()):
                recent = {name: unit for name, unit in process.leaving.items() if process.left_at[name] > since}
                busy = {name: unit for name, unit in recent.items() if _is_busy(unit, counts)}
                anything |= len(busy) < len(process.leaving)
                process.leaving, process.left_at = busy, {name: process.left_at[name] for name in busy}
        return anything

    def _look_at_relays(self) -> bool:
        """Whether their health has changed. A relay without its server lets another cluster take its traffic."""
        assert self.wanted
        down: set[str] = set()
        for annex in self._annexes:
            relayed = united(unit.backends for name, unit in annex.units.items() if name.startswith("relayed:"))
            answer = ask(annex.folder, f"show stat -1 {BACKENDS} -1") if relayed else None
            rows = parse_stat(answer or "", ("pxname", "act"))
            down |= {row["pxname"] for row in rows if row["pxname"] in relayed and row["act"] == "0"}
        before, self._relays_down = self._relays_down, down and down & with_alternatives(self.wanted.rendered.maps)
        return self._relays_down != before

    def _free_spares(self) -> None:
        assert self._main and self._spares
        if self._spares.vacated:
            in_use = self._main.patcher.backends_with_retiring_servers()
            if free := [spare for spare in self._spares.vacated if spare.name not in in_use]:
                self._count(self._main.view)
                self._spares.vacated = [spare for spare in self._spares.vacated if spare.name in in_use]
                self._spares.give_back(free)


def _is_busy(unit: Unit, connections: Mapping[str, int]) -> bool:
    return any(connections.get(frontend) for frontend in unit.frontends)


@contextmanager
def _spare_files(generation: Path, spares: Spares | None) -> Iterator[list[Path]]:
    """Gives the configuration to add. It is large, and needed only while HAProxy starts."""
    files = spares.files if spares else {}
    try:
        for name, text in files.items():
            (generation / name).write_text(text)
    except OSError:
        assert spares
        spares.withhold()  # A full disk must not keep HAProxy down.
        files = {}
    try:
        yield [generation / SPARES_CFG] if files else []
    finally:
        (generation / SPARES_CFG).unlink(missing_ok=True)


def _hard_stop_seconds(head: str) -> float:
    """HAProxy counts an operator's `hard-stop-after` from a signal that an old process is not sent."""
    given = re.findall(r"^\s*hard-stop-after\s+(\d+)([a-z]*)", head, re.MULTILINE)
    return int(given[-1][0]) * _UNITS_IN_SECONDS[given[-1][1]] if given else float("inf")
