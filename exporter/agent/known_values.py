"""What the agent needs to know of each Consul value, worked out once for as long as the value stays the same."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from exporter.model.routes import LATEST_ROUTE_VERSION, Route, UnreadableDocument, is_too_new
from exporter.targets.haproxy.memo import Memo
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
        self._published: dict[str, KnownValue] = {}
        self._others = Memo()

    def next_round(self, published: Mapping[str, str]) -> dict[str, KnownValue]:
        """Forgets the values that the last round did not ask for. Within a round, equal values give one object."""
        self._others.next_round()
        self._published = self.of_all(published)
        return dict(self._published)

    def of_all(self, values: Mapping[str, str]) -> dict[str, KnownValue]:
        """Leaves out the keys that are no part of the balancer's model."""
        published = self._published
        return {
            key: known
            for key, value in values.items()
            # Nearly every value is the published one, and spares the call.
            if ((known := published.get(key)) and known.value is value) or (known := self.of(key, value))
        }

    def of(self, key: str, value: str) -> KnownValue | None:
        known = self._published.get(key)
        return known if known and known.value == value else self._others.call(self._work_out, key, value)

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
