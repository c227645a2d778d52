"""Keeps the agent's own key in Consul, under a session, so that the key goes when the agent does.

It works in a thread of its own, and whatever fails here costs only the report.
"""

import logging
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from itertools import zip_longest
from pathlib import Path

from exporter.consul.client import ConsulClient, ConsulConnection, ConsulDenied, KeyValue
from exporter.consul.reading import Reading
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.backends import digest
from exporter.haproxy.rendering import Rendered
from exporter.model.codec import ROUTE_VERSION
from exporter.model.keys import agents_prefix, parse_key
from exporter.model.published import Agent, encode_agent, standings

log = logging.getLogger(__name__)

# Every write wakes each `watch`, so a burst of changes shares one.
_TICK_SECONDS = 1
_RENEW_SECONDS = 5
_TTL_SECONDS = 15
_DENIED_SECONDS = 60
_STOP_SECONDS = 1
_MOST_ROUTES = 200
_LONGEST_TEXT = 400
# The real reason may quote another tenant's route.
_STUCK = "its latest change is not served, because the agent cannot apply changes; tell the balancer's operator"


@frozen
class Outcome:
    """How the agent's last update ended."""

    reading: Reading[KeyValue]  # what it was to serve
    served: Mapping[str, str]  # the values that it does serve
    rendered: Rendered | None
    warnings: list[str]  # one about a route starts with the route's key
    problem: str | None


class Reporter:
    def __init__(self, connect: Callable[[], ConsulConnection], kv_prefix: str, balancer: str, folder: Path) -> None:
        self._connect, self._kv_prefix, self._balancer = connect, kv_prefix, balancer
        self._host, self._version = socket.gethostname(), version("service-exporter")
        self._key = agents_prefix(kv_prefix, balancer) + _name(self._host, folder)
        self._outcome: Outcome | None = None
        self._index = 0
        self._client: ConsulClient | None = None
        self._session: str | None = None
        self._renew_at = 0.0
        self._described: tuple[Outcome, bytes] | None = None
        self._stored: bytes | None = None
        self._has_written = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="report", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join(_STOP_SECONDS)

    def tell(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def _run(self) -> None:
        pause, is_failing = _TICK_SECONDS, False
        while not self._stopped.wait(pause):
            try:
                if outcome := self._outcome:
                    self._publish(self._value(outcome))
                pause, is_failing = _TICK_SECONDS, False
            except Exception as error:  # whatever answered, this thread must go on
                if not is_failing:
                    log.warning("the stacks cannot see what this agent serves, which affects no route: %s", error)
                # Connecting anew reads a rotated token.
                self._client, self._renew_at, is_failing = None, 0, True
                pause = _DENIED_SECONDS if isinstance(error, ConsulDenied) else _RENEW_SECONDS
        if self._client and self._session:
            with suppress(ExporterError):
                self._client.call("PUT", f"session/destroy/{self._session}")

    def _value(self, outcome: Outcome) -> bytes:
        if not self._described or self._described[0] is not outcome:
            self._index = self._index if outcome.problem else outcome.reading.index
            routes = _troubled_routes(outcome, self._kv_prefix)
            agent = Agent(
                balancer=self._balancer,
                host=self._host,
                version=self._version,
                formats=tuple(range(1, ROUTE_VERSION + 1)),
                index=self._index,
                problem=outcome.problem and outcome.problem[:_LONGEST_TEXT],
                routes=fair_share(routes, _MOST_ROUTES),
                omitted=max(len(routes) - _MOST_ROUTES, 0),
                clusters=standings(self._kv_prefix, outcome.served, outcome.reading.entries),
            )
            self._described = outcome, encode_agent(agent)
        return self._described[1]

    def _publish(self, value: bytes) -> None:
        client = self._client = self._client or ConsulClient(self._connect(), retries=0)
        if time.monotonic() >= self._renew_at:
            self._renew(client)
        if value != self._stored and client.call("PUT", f"kv/{self._key}", {"acquire": str(self._session)}, value):
            self._stored, self._has_written = value, True

    def _renew(self, client: ConsulClient) -> None:
        """Also finds out what the key holds, since it may have been deleted or restored."""
        stored = client.get(self._key)
        if not (self._session and client.call("PUT", f"session/renew/{self._session}")):
            body = {"Name": f"service-exporter agent on {self._host}", "Checks": [], "NodeChecks": []}
            body |= {"TTL": f"{_TTL_SECONDS}s", "LockDelay": "0s", "Behavior": "delete"}
            self._session = client.call("PUT", "session/create", body=body)["ID"]
        is_ours = stored is not None and stored.session == self._session
        if stored and not is_ours and not self._has_written:
            # This agent has the folder's lock, so the one that left the key is dead.
            client.call("DELETE", f"kv/{self._key}", {"cas": str(stored.modify_index)})
        self._stored = stored.value if stored and is_ours else None
        self._renew_at = time.monotonic() + _RENEW_SECONDS


def _name(host: str, folder: Path) -> str:
    """The same after a restart of the agent, and another on each host, even if two have one name."""
    boot = ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return f"{re.sub(r'[^-A-Za-z0-9]', '-', host)}-{digest(boot, str(folder), length=8)}"


def _troubled_routes(outcome: Outcome, kv_prefix: str) -> dict[str, str]:
    """One text for each. If several apply, the first."""
    texts: dict[str, str] = {}
    for key, text in _troubles(outcome):
        if key not in texts and (place := parse_key(kv_prefix, key)) and place.part == "routes":
            texts[key] = text[:_LONGEST_TEXT]
    return texts


def _troubles(outcome: Outcome) -> Iterator[tuple[str, str]]:
    if outcome.problem:
        for key, entry in outcome.reading.entries.items():
            if entry.value.decode(errors="replace") != outcome.served.get(key):
                yield key, _STUCK
    for warning in outcome.warnings:
        key, _, rest = warning.partition(" ")
        yield key, f"its route {rest}"
    for frontend, reason in outcome.rendered.unbound.items() if outcome.rendered else ():
        yield from ((part.source.key, f"{frontend.place} is not served: {reason}") for part in frontend.parts)


def fair_share(routes: Mapping[str, str], most: int) -> dict[str, str]:
    """The namespaces take turns, so that one with many broken routes does not hide another's."""
    by_namespace: dict[str, list[str]] = {}
    for key in sorted(routes):
        by_namespace.setdefault(key.split("/")[-2], []).append(key)
    in_turn = [key for turn in zip_longest(*by_namespace.values()) for key in turn if key]
    return {key: routes[key] for key in sorted(in_turn[:most])}
