"""Decides what to serve when Consul shows a change half made, junk, or nothing."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from exporter.model.routes import Route, UnreadableDocument, encode
from exporter.targets.haproxy.reader import Reader

# A cluster's keys vanish one at a time, in any order. A deletion waits for a pause, to see if the config goes too.
SETTLE_SECONDS = 3
MAX_SETTLE_SECONDS = 30


@dataclass(frozen=True)
class Selection:
    """The values to render."""

    values: dict[str, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)  # routes that are gone from Consul
    refused: dict[str, str] = field(default_factory=dict)  # routes that get no servers, and why
    grace_ends: dict[str, float | None] = field(default_factory=dict)  # None while Consul is empty
    notes: list[str] = field(default_factory=list)
    review_at: float | None = None


class LastGood:
    def __init__(self, reader: Reader, grace: float, settle: float, served: Selection) -> None:
        self._reader, self._grace, self._settle = reader, grace, min(settle, grace)
        self.served = served
        self.rejected: dict[tuple[str, str], str] = {}  # why HAProxy or a template refuses a key's value
        self._missed_at: dict[str, float] = {}
        self._grace_ends = dict(served.grace_ends)

    def choose(self, published: Mapping[str, str] | None, now: float) -> Selection:
        """`published` is None until Consul answers."""
        served = self.served
        live = {key: value for key, value in (published or {}).items() if self._reader.place(key)}
        if not live:
            notes = []
            if published is not None and served.values:
                self._grace_ends = dict.fromkeys(served.values)
                notes = [f"Consul has nothing under {self._reader.prefix}, so the last good routes are served"]
            rejected = {key: why for (key, value), why in self.rejected.items() if served.values.get(key) == value}
            return Selection(served.values, served.held, served.refused | rejected, dict(self._grace_ends), notes)

        kept = {key: end for key, end in self._deadlines(live, now).items() if end > now}
        notes = self._vanished_notes(kept)
        # Configs and groups come first, because routes need them.
        shared = {key: value for key, value in served.values.items() if self._part(key) != "routes"}
        for key, value in live.items():
            if self._part(key) != "routes":
                if isinstance(problem := self._reader.decode(key, value), UnreadableDocument):
                    notes.append(f"{key} {'keeps its last good value' if key in shared else 'is left out'}: {problem}")
                else:
                    shared[key] = value
        routes = {key: served.values[key] for key in kept if self._part(key) == "routes"}
        held = sorted(routes)
        for key, value in live.items():
            if self._part(key) == "routes" and (form := self._form(key, value, shared, notes)):
                routes[key] = form

        needed = {need for key, value in routes.items() for need in self._needs(key, value)}
        notes += [
            f"{key} is missing, so its last good value is used" for key in sorted(needed - live.keys() - kept.keys())
        ]
        values = routes | {key: value for key, value in shared.items() if key in live or key in needed or key in kept}
        refused = {key: self.rejected[key, value] for key, value in routes.items() if (key, value) in self.rejected}
        refused |= self._misdirected(routes, live)
        return Selection(values, held, refused, dict(self._grace_ends), notes, min(kept.values(), default=None))

    def _deadlines(self, live: Mapping[str, str], now: float) -> dict[str, float]:
        """When each served key that is gone from Consul stops being served."""
        self._missed_at = {key: self._missed_at.get(key, now) for key in self.served.values if key not in live}
        latest: dict[str, float] = {}
        for key, missed_at in self._missed_at.items():
            latest[self._cluster(key)] = max(missed_at, latest.get(self._cluster(key), 0))
        # A key stays in its grace period when the config returns: the cluster is written back one key at a time too.
        ends = {
            key: self._grace_ends.get(key) or now + self._grace
            for key in self._missed_at
            if key in self._grace_ends or self._reader.config_key(self._cluster(key)) not in live
        }
        self._grace_ends = dict(ends)
        settling = {
            key: min(latest[self._cluster(key)] + self._settle, missed_at + MAX_SETTLE_SECONDS)
            for key, missed_at in self._missed_at.items()
        }
        return settling | ends

    def _vanished_notes(self, kept: Mapping[str, float]) -> list[str]:
        clusters = sorted({self._cluster(key) for key in kept if key in self._grace_ends})
        return [f"cluster {each} vanished from Consul; its routes are kept for {self._grace:g} s" for each in clusters]

    def _form(self, key: str, value: str, shared: Mapping[str, str], notes: list[str]) -> str | None:
        """The route's published value if that can be served, else its last good one."""
        last = self.served.values.get(key)
        if isinstance(decoded := self._reader.decode(key, value), UnreadableDocument):
            problem = str(decoded)
        elif missing := [need for need in self._needs(key, value) if need not in shared]:
            problem = f"{missing[0]} is missing"
        elif (key, value) in self.rejected and last and key not in self.served.refused:
            if (key, last) in self.rejected:
                return value
            problem = self.rejected[key, value]
            # Its backends and source ranges must stay current, and only its attributes are a template's input.
            mended = encode(
                self._route(key, value).model_copy(update={"attributes": self._route(key, last).attributes})
            )
            if (key, mended) not in self.rejected:
                notes.append(f"{key} keeps its last good attributes: {problem}")
                return mended
        else:
            return value
        notes.append(f"{key} {'keeps its last good form' if last else 'is left out'}: {problem}")
        return last

    def _misdirected(self, routes: Mapping[str, str], live: Mapping[str, str]) -> dict[str, str]:
        """Old forms whose node port now belongs to another Service, or whose pod to another namespace."""
        old = {key for key, value in routes.items() if live.get(key) != value}
        if not old:
            return {}
        owners = {place: owner for key in routes if key not in old for place, owner in self._dialled(key, routes[key])}
        return {
            key: f"its {place[1]} now belongs to {owners[place]!r}"
            for key in old
            for place, owner in self._dialled(key, routes[key])
            if owners.get(place, owner) != owner
        }

    def _dialled(self, key: str, value: str) -> Iterator[tuple[tuple[str, str], str]]:
        cluster = self._cluster(key)
        for backend in self._route(key, value).backends.values():
            if backend.node_port:
                yield (cluster, f"node port {backend.node_port}"), backend.service
            for pod in backend.endpoints if backend.pods else ():
                yield (cluster, f"pod {pod.address} port {pod.port}"), backend.service.partition("/")[0]

    def _needs(self, key: str, value: str) -> list[str]:
        cluster = self._cluster(key)
        return [self._reader.config_key(cluster), *self._reader.group_keys(cluster, self._route(key, value)).values()]

    def _route(self, key: str, value: str) -> Route:
        route = self._reader.decode(key, value)
        assert isinstance(route, Route)
        return route

    def _cluster(self, key: str) -> str:
        place = self._reader.place(key)
        return place.cluster if place else ""

    def _part(self, key: str) -> str:
        place = self._reader.place(key)
        return place.part if place else ""
