"""Keeps HAProxy's limits on connections in step with its load, and notes who meets them."""

import ipaddress
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from exporter.agent.runtime_api import AdminSession, Command, open_session
from exporter.frozen import frozen
from exporter.haproxy.slots import CLIENTS, NAMESPACES, Limits, limits_for

_LOOK_SECONDS = 0.5
_WARN_SECONDS = 60  # so that a scrape sees a short peak
_MOST_WARNINGS = 10
_REFUSED = "has reached its share of the balancer's {}, so its new ones are refused"


@frozen
class Load:
    connections: int = 0
    slots: int = 0
    warnings: tuple[str, ...] = ()  # one for each limit that was reached lately


class SlotKeeper:
    def __init__(self) -> None:
        self._given: dict[int, Limits] = {}  # by process
        self._warned_at: dict[str, float] = {}
        self._due = 0.0
        self.load = Load()

    def hurry(self) -> None:
        """A new HAProxy starts with limits that may be too high."""
        self._due = 0

    def note_udp(self, holders: Iterable[str]) -> None:
        for holder in holders:
            self._warned_at[f"{holder} {_REFUSED.format('UDP sessions')}"] = time.monotonic()

    def tend(self, folders: Iterable[Path]) -> None:
        """Each has the admin socket of one HAProxy, and the main one comes first."""
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _LOOK_SECONDS
        loads: dict[int, tuple[int, int]] = {}
        for folder in folders:
            with suppress(OSError), open_session(folder) as session:
                loads[session.pid] = int(session.info["CurrConns"]), int(session.info["Maxconn"])
                self._warned_at |= dict.fromkeys(self._share_out(session, *loads[session.pid]), now)
        self._given = {pid: limits for pid, limits in self._given.items() if pid in loads}
        connections, slots = sum(held for held, _ in loads.values()), next(iter(loads.values()), (0, 0))[1]
        self._warned_at = {text: at for text, at in self._warned_at.items() if now < at + _WARN_SECONDS}
        self.load = Load(connections, slots, tuple(self._warned_at)[:_MOST_WARNINGS])

    def _share_out(self, session: AdminSession, connections: int, slots: int) -> Iterator[str]:
        """Gives the warnings."""
        busiest = dict.fromkeys((NAMESPACES, CLIENTS), 0)
        given = self._given.get(session.pid)
        was_tight = given is not None and min(given.per_namespace, given.per_client) < slots // 2
        # Otherwise nobody is near a limit, and the tables need not be searched.
        for table in busiest if was_tight or connections > slots // 4 else ():
            held = (int(entry["conn_cur"]) for entry in _entries(session, table, "conn_cur", slots // 32))
            busiest[table] = min(max(held, default=0), connections)
            for entry in _entries(session, table, "gpc0_rate", 0):
                yield f"{_holder(table, entry['key'])} {_REFUSED.format('connections')}"
        if connections >= slots:
            yield "HAProxy has no room for another connection; raise the agent's open-file limit, or maxconn"
        limits = limits_for(slots, connections - busiest[NAMESPACES], connections - busiest[CLIENTS])
        if limits != given:
            session.run(Command(("experimental-mode", "on")))
            for name, value in limits._asdict().items():
                session.run(Command(("set", "var", f"proc.{name}", f"int({value})")))
            self._given[session.pid] = limits


def _entries(session: AdminSession, table: str, column: str, above: int) -> list[dict[str, str]]:
    lines = session.send(Command(("show", "table", table, f"data.{column}", "gt", str(above)))).splitlines()
    return [entry for line in lines if "key" in (entry := dict(re.findall(r"(\w+)=(\S+)", line)))]


def _holder(table: str, key: str) -> str:
    if table == NAMESPACES:
        return f"namespace {key}"
    return f"client {ipaddress.IPv6Address(key).ipv4_mapped or f'{key}/64'}"
