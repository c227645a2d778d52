"""Serves a change beside an HAProxy that must not be reloaded, since it can add neither a port nor a backend.

The main process starts with spare backends, and a new backend with the same text only needs its servers. Anything else
is a unit that a second process, an annex, can serve: a port with its backends, or one backend behind a relay.
"""

import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.backends import digest
from exporter.haproxy.maps import HEADERS, map_text, maps_of
from exporter.haproxy.memo import once_for_each, one_copy, united
from exporter.haproxy.rendering import Rendered
from exporter.haproxy.sections import ADMIN_SOCKET, BackendSection
from exporter.haproxy.table import Frontend, Socket
from exporter.haproxy.templating import render_template

Maps = Mapping[str, Mapping[str, str]]

SPARES_CFG, SPARES_MAP = "spares.cfg", "spares.map"
# There are more on a large balancer, so the reloads that renew them grow with the logarithm of its size.
_FEWEST_SPARES, _FEWEST_OF_A_SHAPE, _MOST_SHAPES = 256, 8, 64
_SPARE = "spare:?"
# The words in which a backend names its route. A spare reads them from its entry in spares.map.
_IDENTITY = re.compile(r"(?<=set-var\(txn\.cluster\) )str\(\S+\)|(?<=set-var\(txn\.object\) )str\(\S+\)")
_NOT_FOR_SPARES = re.compile(r"^\s*(stick-table|server|server-template|id)\s", re.MULTILINE)

# The variables that a relay sends along with a request.
_CARRIED = ("rule", "seed", "host", "scheme")
_READS_FRONTEND = re.compile(r"\b(ssl_(fc|c_)|fc_|fe_|so_id|capture\.|var\((sess|req)\.)")
_SECTION = re.compile(
    r"\s*(global|defaults|frontend|backend|listen|peers|log-forward|resolvers|userlist|cache|ring|http-errors|mailers)"
    r"(\s|$)"
)


class NeedsReload(Exception):
    """Only a new main process can make this change."""


@frozen(eq=False)
class Unit:
    """What moves from one process to another as a whole."""

    name: str
    text: str  # its frontends. A backend that only checks servers has none.
    backends: Mapping[str, BackendSection]
    rules: tuple[Frontend, ...] = ()
    socket: Socket | None = None
    owner: str | None = None  # None if several objects share it

    @property
    def frontends(self) -> list[str]:
        return re.findall(r"^frontend (\S+)", self.text, re.MULTILINE)


def ports_of(rendered: Rendered, before: Mapping[str, Unit] | None = None) -> dict[str, Unit]:
    """A unit that has not changed stays the same object as it is in `before`."""
    units, sections = {}, rendered.sections.items()
    for text, rules in rendered.frontends:
        frontend = rules[0]
        known = before.get(frontend.name) if before else None
        if known and known.rules is rules and known.backends.items() <= sections:
            units[frontend.name] = known
            continue
        backends = {part.name: rendered.sections[part.name] for reached in rules for part in reached.parts}
        owner = next((section.source.route.object for section in backends.values() if frontend.exclusive), None)
        units[frontend.name] = Unit(frontend.name, text, backends, rules, frontend.socket, owner)
    return units


def checks_of(rendered: Rendered) -> dict[str, Unit]:
    """The backends in which HAProxy checks the servers of UDP routes."""
    sections = rendered.sections.items() if rendered.udp_sockets else ()
    return {name: Unit(name, "", {name: section}) for name, section in sections if section.mode == "udp"}


def relayed_unit(section: BackendSection) -> Unit:
    return Unit(relay_name(section), _relay_frontend(section), {section.name: section}, owner=_owner(section))


def relay_name(section: BackendSection) -> str:
    return f"relayed:{section.name}"


def _owner(section: BackendSection) -> str:
    return f"Service/{section.backend.service}" if section.counter else section.source.route.object


@once_for_each
def _relay_frontend(section: BackendSection) -> str:
    variables = {"name": relay_name(section), "socket": _relay_socket(section), "carried": _CARRIED}
    return render_template("relayed.cfg.j2", section=section, **variables)


def _relay_socket(section: BackendSection) -> str:
    return f"{digest(section.name)}.sock"


def relay_to(section: BackendSection, annex: str, is_up: bool) -> BackendSection:
    """What stands for a backend in the main process. `annex` is the folder of the process that has the real one."""
    words = f"unix@{annex}/{_relay_socket(section)} send-proxy-v2"
    words += " proto h2 ws h1" if section.backend.http2 and section.mode == "http" else ""
    lines = {annex.replace("/", "-"): words} if is_up else {}
    return replace(section, name="", head="", servers=[], relay=lines)


@once_for_each
def shape_of(section: BackendSection) -> str:
    """Its text without its name and its route's. A spare can stand for any backend of its own shape."""
    text = section.head.replace(f"backend {section.name}", f"backend {_SPARE}", 1)
    text = text.replace(f"str({section.name}),map_str(checks.map)", f"str({_SPARE}),map_str(checks.map)")

    def from_map(words: re.Match[str]) -> str:
        value, identity = words[0].removeprefix("str(").removesuffix(")"), _identity(section)
        return _field(identity.index(value) + 1) if value in identity else words[0]

    return one_copy(_IDENTITY.sub(from_map, text))


def _identity(section: BackendSection) -> tuple[str, str]:
    """A shared backend takes its object from each request's rule."""
    return section.source.cluster, "" if section.counter else section.source.route.object


def _field(number: int) -> str:
    return f"str({_SPARE}),map_str({SPARES_MAP}),field({number},;)"


@once_for_each
def _can_be_relayed(section: BackendSection) -> bool:
    """An annex knows a request and its client's address, but nothing else that the first frontend saw."""
    text = "\n".join(line for line in section.head.splitlines() if "txn.stream" not in line)
    if "ssl_c_" in text:
        return False
    known = {*_CARRIED, *re.findall(r"set-var(?:-fmt)?\(txn\.(\w+)", text)}
    lines = "\n".join(section.operator_lines)
    reads_counter = re.search(r"\bsc\d?_", lines) and "track-sc" not in lines
    return known.issuperset(re.findall(r"txn\.(\w+)", text)) and not (_READS_FRONTEND.search(lines) or reads_counter)


class Spare(NamedTuple):
    name: str
    shape: str
    is_relay: bool


class Spares:
    """The spare backends of one main process, in the shapes that its shared ports used when it started."""

    def __init__(self, rendered: Rendered, with_relays: bool) -> None:
        ports = [unit for unit in ports_of(rendered).values() if not unit.owner]
        shared = united(unit.backends for unit in ports)
        shapes = Counter(shape for shape in map(shape_of, shared.values()) if not _NOT_FOR_SPARES.search(shape))
        budget = max(_FEWEST_SPARES, len(shared) // 2)
        counts = {
            shape: max(_FEWEST_OF_A_SHAPE, budget * uses // shapes.total())
            for shape, uses in shapes.most_common(_MOST_SHAPES)
        }
        variables = {"name": _SPARE, "around": rendered.around, "carried": _CARRIED, "field": _field}
        self._relays = {mode: render_template("relay.cfg.j2", mode=mode, **variables) for mode in ("http", "tcp")}
        if with_relays:
            takes_streams = any("mode tcp" in unit.text for unit in ports)
            counts |= {self._relays["http"]: budget, self._relays["tcp"]: budget // 4 if takes_streams else 0}
        numbered = enumerate(shape for shape, count in counts.items() for _ in range(count))
        spares = [Spare(f"spare:{number}", shape, shape in self._relays.values()) for number, shape in numbered]
        self.files = {
            SPARES_CFG: "\n".join(spare.shape.replace(_SPARE, spare.name) for spare in spares),
            SPARES_MAP: "# SPARE, then the CLUSTER;OBJECT of the backend that it stands for.\n",
        }
        self._free: dict[str, deque[Spare]] = {}
        self.give_back(spares)
        self.taken: dict[str, Spare] = {}  # by the name of the backend that each stands for
        self._restrictions: dict[str, frozenset[str]] = {}  # of those backends
        self.vacated: list[Spare] = []  # their servers may still have connections

    def give_back(self, spares: Iterable[Spare]) -> None:
        for spare in spares:
            self._free.setdefault(spare.shape, deque()).append(spare)

    def withhold(self) -> None:
        """For a process that had to start without them."""
        self._free.clear()

    def choose(self, sections: Iterable[BackendSection]) -> dict[str, Spare]:
        """Changes nothing, so that the choice can still be dropped."""
        free = {shape: iter(spares) for shape, spares in self._free.items()}

        def find(section: BackendSection, shape: str) -> Spare | None:
            present = self.taken.get(section.name)
            # A stream is known by its backend, so one that began before a login was asked for must not share it.
            if present and present.shape == shape and self._restrictions[section.name] == section.restrictions:
                return present
            return next(free.get(shape, iter(())), None)

        chosen = {}
        for section in sections:
            spare = find(section, shape_of(section))
            if not spare and _can_be_relayed(section):
                spare = find(section, self._relays[section.mode])
            if not spare:
                raise NeedsReload
            chosen[section.name] = spare
        return chosen

    def take(self, chosen: dict[str, Spare], sections: Mapping[str, BackendSection]) -> None:
        before, after = set(self.taken.values()), set(chosen.values())
        for spare in after - before:
            self._free[spare.shape].remove(spare)
        self.vacated += before - after
        self.taken, self._restrictions = chosen, {name: sections[name].restrictions for name in chosen}

    def in_maps(self, maps: Maps, sections: Mapping[str, BackendSection]) -> Maps:
        """The same entries, leading to the spares."""
        names = {name: spare.name for name, spare in self.taken.items()}
        if not names:
            return maps
        shares = {
            key: ";".join([names.get(word, word) for word in value.split(";")])
            if ";" in value
            else names.get(value, value)
            for key, value in maps["shares.map"].items()
        }
        hosts = maps.get("checks.map", {})
        checks = {**hosts, **{spare: hosts[name] for name, spare in names.items() if name in hosts}}
        identities = {spare: ";".join(_identity(sections[name])) for name, spare in names.items()}
        return {SPARES_MAP: identities, **maps, "shares.map": shares, "checks.map": checks}


def with_alternatives(maps: Maps) -> set[str]:
    """The backends whose traffic can go to another while they have no healthy server."""
    values = (value for key, value in maps["shares.map"].items() if key != f"0|{value};")
    return {word for value in values for word in value.split(";")}


def maps_for(units: Collection[Unit]) -> Maps:
    """Of two units with the same frontend or backend, the later one counts."""
    frontends = {frontend.name: frontend for unit in units for frontend in unit.rules}
    backends = united(unit.backends for unit in units)
    hosts = {name: section.check_host for name, section in backends.items() if section.check_host}
    return maps_of(frontends.values(), hosts)


def annex_files(head: str, units: Collection[Unit], others: Mapping[str, str]) -> dict[str, str]:
    """`others` are the main process's files, of which it takes those that its sections name."""
    backends = united(unit.backends for unit in units).values()
    config = "\n".join([_without_listeners(head), *(unit.text for unit in units), *(use.text for use in backends)])
    maps = maps_for(units)
    files = {name: text for name, text in others.items() if name not in HEADERS and name in config}
    files |= {name: map_text(header, maps.get(name, {})) for name, header in HEADERS.items() if name in config}
    return files | {"haproxy.cfg": config}


def _without_listeners(head: str) -> str:
    """The sockets that the operator's blocks add stay with the main process."""
    kept, listens = [], False
    for line in head.splitlines(keepends=True):
        if section := _SECTION.match(line):
            listens = section[1] in ("frontend", "listen", "peers", "log-forward")
        is_socket = re.match(r"\s*stats\s+socket\s", line) and f"unix@{ADMIN_SOCKET} " not in line
        if not listens and not is_socket:
            kept.append(line)
    return "".join(kept)
