"""What the agent needs to know of each Consul value, worked out once for as long as the value stays the same."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from exporter.model.routes import LATEST_ROUTE_VERSION, Route, UnreadableDocument, is_too_new
from exporter.targets.haproxy.reader import Nodes, Reader


@dataclass(frozen=True)
class KnownValue:
    value: str
    cluster: str
    is_route: bool
    problem: str | None = None  # why it cannot be read
    route: Route | None = None
    nodes: Nodes | None = None
    needs: tuple[str, ...] = ()  # the keys of a route's config and groups
    partly_read: bool = False  # a route of a newer version, of which this release reads the safe older form
    may_restrict: bool = False  # it cannot be read, yet it is no junk, so it may ask for anything
    retired: bool = False  # a config that `prune --retire` has marked


class KnownValues:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._known: dict[tuple[str, str], KnownValue | None] = {}
        self._before: dict[tuple[str, str], KnownValue | None] = {}

    def next_round(self) -> None:
        """Forgets the values that the last round did not ask for."""
        self._before, self._known = self._known, {}

    def of_all(self, values: Mapping[str, str]) -> dict[str, KnownValue]:
        """Leaves out the keys that are no part of the balancer's model."""
        return {key: known for key, value in values.items() if (known := self.of(key, value))}

    def of(self, key: str, value: str) -> KnownValue | None:
        pair = key, value
        if pair not in self._known:
            self._known[pair] = self._before[pair] if pair in self._before else self._work_out(key, value)
        return self._known[pair]

    def _work_out(self, key: str, value: str) -> KnownValue | None:
        if not (place := self._reader.place(key)):
            return None
        cluster, is_route = place.cluster, place.part == "routes"
        match self._reader.decode(key, value):
            case Route() as route:
                needs = (self._reader.config_key(cluster), *self._reader.group_keys(cluster, route).values())
                return KnownValue(value, cluster, True, route=route, needs=needs, partly_read=is_too_new(value))
            case Nodes() as nodes:
                return KnownValue(value, cluster, False, nodes=nodes)
            case UnreadableDocument() as problem:
                fields = _fields(value)
                is_newer = isinstance(version := fields.get("version"), int) and version > LATEST_ROUTE_VERSION
                return KnownValue(
                    value, cluster, is_route, str(problem), may_restrict=is_newer or "listeners" in fields
                )
            case _:
                return KnownValue(value, cluster, False, retired=_fields(value).get("retired") is True)


def _fields(value: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(value), dict):
            return found
    return {}
