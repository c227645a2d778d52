"""Decides what to serve when Consul shows a change half made, junk, or a past that a snapshot has restored.

An old route is one that Consul does not have in the form that the agent serves. It must not send its traffic to another
tenant, and it must not stay open when its object has asked for a restriction.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import field, replace

from exporter.consul.client import KeyValue
from exporter.consul.reading import Reading
from exporter.frozen import frozen
from exporter.haproxy.memo import Memo
from exporter.haproxy.reader import Nodes, Reader
from exporter.model.codec import ROUTE_VERSION, RouteReading, UnreadableDocument, encode
from exporter.model.match import sharing_a_host
from exporter.model.published import as_retired, differing_keys, is_retired, json_object, with_drains
from exporter.model.route import Route, restriction

# A cluster's keys vanish one at a time, in any order. A deletion waits for a pause, to see if the config goes too.
SETTLE_SECONDS = 3
_MAX_SETTLE_SECONDS = 30
# A route is new for longer than a stack waits between writing it and deleting the one that it replaces.
_NEW_SECONDS = 15

_ABSENT = 0


@frozen
class Selection:
    """The values to render."""

    values: dict[str, str] = field(default_factory=dict)
    held: list[str] = field(default_factory=list)  # routes that are gone from Consul. They lose every clash.
    refused: dict[str, str] = field(default_factory=dict)  # routes that get no servers, and why
    grace_ends: dict[str, float | None] = field(default_factory=dict)  # None while Consul is empty
    notes: list[str] = field(default_factory=list)
    review_at: float | None = None
    unsafe: list[str] = field(default_factory=list)  # the refused routes that stay so until they are published again
    newer: list[str] = field(default_factory=list)  # the held routes that a restore of Consul took back


@frozen
class _KnownValue:
    value: str
    cluster: str
    is_route: bool
    problem: str | None = None  # why it cannot be read
    route: Route | None = None
    nodes: Nodes | None = None
    needs: tuple[str, ...] = ()  # the keys of a route's config and groups
    may_restrict: bool = False  # it cannot be read, yet it is no junk, so it may ask for anything
    retired: bool = False  # a config that `pulumi destroy` or `prune --retire` has marked


_Known = dict[str, _KnownValue]


class LastGood:
    def __init__(self, reader: Reader, grace: float, settle: float, served: Selection) -> None:
        self._reader, self._grace, self._settle = reader, grace, min(settle, grace)
        self._known = _KnownValues(reader)
        self.served = served
        self.rejected: dict[tuple[str, str], str] = {}  # why HAProxy or a template refuses a key's value
        self._missed_at: dict[str, float] = {}
        self._arrived_at: dict[str, float] = {}
        self._grace_ends = dict(served.grace_ends)
        self._chosen: Selection | None = None  # the last that was chosen from what Consul has

    def choose(self, published: Mapping[str, str] | None, now: float, outdated: Collection[str] = ()) -> Selection:
        """`published` is None until Consul answers. Its `outdated` keys are older than what is served."""
        values = with_drains(self._reader.kv_prefix, published or {})
        if not outdated and (chosen := self._with_sound_routes(values, now)):
            self._chosen = chosen
        elif current := self._known.next_round(values):
            self._chosen = self._weigh_all(current, now, outdated)
        else:
            return self._without_consul(is_empty=published is not None)
        return self._chosen

    def _with_sound_routes(self, published: Mapping[str, str], now: float) -> Selection | None:
        """The usual change, without weighing the other keys: all was well, and only routes have been written."""
        served = self.served.values
        if self.rejected or not served or self.served is not self._chosen or self.served != Selection(served):
            return None
        self._known.forget_unused()
        written = {}
        for key in sorted(differing_keys(served, published)):
            if key not in published:
                return None
            if known := self._known.of(key, published[key]):
                needs = [self._known.of(need, served[need]) if need in served else None for need in known.needs]
                if not known.route or not all(need and not need.retired for need in needs):
                    return None
                written[key] = known.value
        self._missed_at = {}
        self._note_arrivals(written, now)
        return Selection(served | written)

    def _note_arrivals(self, keys: Iterable[str], now: float) -> None:
        served = self.served.values
        recent = {key: at for key, at in self._arrived_at.items() if now < at + _NEW_SECONDS}
        self._arrived_at = recent | {key: now for key in keys if served and key not in served}

    def _weigh_all(self, current: _Known, now: float, outdated: Collection[str]) -> Selection:
        current, served = self._without_retired(current, self._known.of_all(self.served.values))
        gone = set(self.served.held) - set(self.served.newer)
        newer = {key: served[key] for key in outdated if key in served and key not in gone}
        for key in outdated:
            current.pop(key, None)
            if key in gone and key not in self._grace_ends:
                served.pop(key, None)
        live = current | newer
        self._note_arrivals(live, now)
        kept = {key: end for key, end in self._deadlines(live, served, now).items() if end > now}
        notes = self._restore_notes(outdated) + self._vanished_notes(kept, served)

        # Configs and groups come first, because routes need them.
        shared = self._configs_and_groups(live, served, notes)
        routes = {key: served[key] for key in kept if served[key].is_route}
        newer_routes = sorted(key for key, value in newer.items() if value.is_route)
        held = sorted([*routes, *newer_routes])
        for key, known in live.items():
            if known.is_route and (form := self._form(key, known, served.get(key), shared, notes)):
                routes[key] = form
        needed = {need for route in routes.values() for need in route.needs}
        notes += [
            f"{key} is missing, so its last good value is used" for key in sorted(needed - live.keys() - kept.keys())
        ]
        chosen = routes | {key: value for key, value in shared.items() if key in live or key in needed or key in kept}

        old = {key: route for key, route in routes.items() if route is not current.get(key)}
        # The route that showed the danger may go again, while its Service keeps the port.
        unsafe = {key: self.served.refused[key] for key in self.served.unsafe if old.get(key, False) is served.get(key)}
        unsafe |= _find_hazards(old, current, chosen)
        values = {key: value.value for key, value in chosen.items()}
        review_at = min(kept.values(), default=None)
        refused = self._rejected_among(values) | unsafe
        return Selection(values, held, refused, dict(self._grace_ends), notes, review_at, sorted(unsafe), newer_routes)

    def unsafe_without(self, choice: Selection) -> set[str]:
        """The served routes that must not stay as they are if `choice` cannot be loaded."""
        served, wanted = self._known.of_all(self.served.values), self._known.of_all(choice.values)
        old = {key: known for key, known in served.items() if known.is_route and known is not wanted.get(key)}
        return {*_find_hazards(old, wanted, served), *choice.unsafe} & served.keys() - self.served.refused.keys()

    def _without_consul(self, is_empty: bool) -> Selection:
        served, notes = self.served, []
        if is_empty and not all(map(is_retired, served.values.values())):
            self._grace_ends = dict.fromkeys(served.values)
            notes = [f"Consul has nothing under {self._reader.prefix}, so the last good routes are served"]
        refused = served.refused | self._rejected_among(served.values)
        return replace(served, refused=refused, grace_ends=dict(self._grace_ends), notes=notes, review_at=None)

    def _rejected_among(self, values: Mapping[str, str]) -> dict[str, str]:
        return {key: why for (key, value), why in self.rejected.items() if values.get(key) == value}

    def _without_retired(self, current: _Known, served: _Known) -> tuple[_Known, _Known]:
        """A retired cluster gets no grace. Its config stays while Consul has any of its keys, to remember that."""
        marks = {key: known for key, known in (served | current).items() if known.retired}
        if not marks:
            return current, served
        for key, mark in marks.items():
            # A cluster that Consul had lost is marked without its settings, and the balancer needs an address.
            if mark.problem and key in served:
                marks[key] = self._known.of(key, as_retired(served[key].value)) or mark
        retired, remaining = {mark.cluster for mark in marks.values()}, {known.cluster for known in current.values()}
        return (
            {key: known for key, known in current.items() if known.cluster not in retired}
            | {key: mark for key, mark in marks.items() if mark.cluster in remaining},
            {key: known for key, known in served.items() if known.cluster not in retired},
        )

    def _deadlines(self, live: _Known, served: _Known, now: float) -> dict[str, float]:
        """When each served key that is gone from Consul stops being served."""
        self._missed_at = {key: self._missed_at.get(key, now) for key in served if key not in live}
        latest: dict[str, float] = {}
        for key, missed_at in self._missed_at.items():
            latest[served[key].cluster] = max(missed_at, latest.get(served[key].cluster, 0))
        # A key stays in its grace period when the config returns: the cluster is written back one key at a time too.
        ends = {
            key: self._grace_ends.get(key) or now + self._grace
            for key in self._missed_at
            if key in self._grace_ends or self._reader.config_key(served[key].cluster) not in live
        }
        self._grace_ends = dict(ends)
        settling = {
            key: min(latest[served[key].cluster] + self._settle, missed_at + _MAX_SETTLE_SECONDS)
            for key, missed_at in self._missed_at.items()
        }
        return settling | dict.fromkeys(self._replaced(live, served), now) | ends

    def _replaced(self, live: _Known, served: _Known) -> Iterator[str]:
        """The deleted routes that must not outrank a new one. A cluster that adds routes is not vanishing.

        A restricted one still waits, since its requests could go to an open route before its own successor comes.
        """
        gone, new = _routes_by_cluster(served, self._missed_at), _routes_by_cluster(live, self._arrived_at)
        for cluster in gone.keys() & new.keys():
            unrestricted = {key: route for key, route in gone[cluster].items() if not restriction(route)}
            yield from sharing_a_host(unrestricted, new[cluster].values())

    def _restore_notes(self, outdated: Collection[str]) -> list[str]:
        if not outdated:
            return []
        return [
            f"Consul went back to an older state, as after a restore. For up to {self._grace:g} s the newer routes are "
            f"served instead of {len(outdated)} of its keys; run `sync` or `pulumi up` for each cluster"
        ]

    def _vanished_notes(self, kept: Mapping[str, float], served: _Known) -> list[str]:
        clusters = sorted({served[key].cluster for key in kept if key in self._grace_ends})
        return [
            f"cluster {cluster} vanished from Consul; its routes are kept for {self._grace:g} s" for cluster in clusters
        ]

    def _configs_and_groups(self, live: _Known, served: _Known, notes: list[str]) -> _Known:
        shared = {key: last for key, last in served.items() if not last.is_route}
        for key, known in live.items():
            if known.is_route:
                continue
            if known.problem:
                notes.append(
                    f"{key} {'keeps its last good value' if key in shared else 'is left out'}: {known.problem}"
                )
            else:
                shared[key] = known
        return shared

    def _form(
        self, key: str, new: _KnownValue, last: _KnownValue | None, shared: _Known, notes: list[str]
    ) -> _KnownValue | None:
        """The route's published value if that can be served, else its last good one."""
        if new.problem:
            problem = new.problem
        elif missing := [need for need in new.needs if need not in shared]:
            problem = f"{missing[0]} is missing"
        elif (key, new.value) in self.rejected and last and key not in self.served.refused:
            assert new.route and last.route
            # An attribute that the last good form lacks may be an allow-list.
            if (key, last.value) in self.rejected or new.route.attributes.keys() - last.route.attributes.keys():
                return new
            problem = self.rejected[key, new.value]
            # Its backends and source ranges must stay current, and only its attributes are a template's input.
            mended = encode(new.route.model_copy(update={"attributes": last.route.attributes}))
            if (key, mended) not in self.rejected:
                notes.append(f"{key} keeps its last good attributes: {problem}")
                return self._known.of(key, mended)
        else:
            return new
        notes.append(f"{key} {'keeps its last good form' if last else 'is left out'}: {problem}")
        return last


def _routes_by_cluster(values: _Known, keys: Iterable[str]) -> dict[str, dict[str, Route]]:
    routes: dict[str, dict[str, Route]] = {}
    for key in keys:
        if (known := values.get(key)) and known.route:
            routes.setdefault(known.cluster, {})[key] = known.route
    return routes


class _KnownValues:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._published: dict[str, _KnownValue] = {}
        self._others = Memo()

    def next_round(self, published: Mapping[str, str]) -> dict[str, _KnownValue]:
        """Within a round, equal values give one object."""
        self.forget_unused()
        self._published = self.of_all(published)
        return dict(self._published)

    def forget_unused(self) -> None:
        self._others.next_round()

    def of_all(self, values: Mapping[str, str]) -> dict[str, _KnownValue]:
        """Leaves out the keys that are no part of the balancer's model."""
        published = self._published
        return {
            key: known
            for key, value in values.items()
            # Nearly every value is the published one, and spares the call.
            if ((known := published.get(key)) and known.value is value) or (known := self.of(key, value))
        }

    def of(self, key: str, value: str) -> _KnownValue | None:
        known = self._published.get(key)
        return known if known and known.value == value else self._others.call(self._work_out, key, value)

    def _work_out(self, key: str, value: str) -> _KnownValue | None:
        if not (place := self._reader.place(key)):
            return None
        cluster, is_route = place.cluster, place.part == "routes"
        match self._reader.decode(key, value):
            case RouteReading(route):
                needs = (self._reader.config_key(cluster), *self._reader.group_keys(cluster, route).values())
                return _KnownValue(value, cluster, True, route=route, needs=needs)
            case Nodes() as nodes:
                return _KnownValue(value, cluster, False, nodes=nodes)
            case UnreadableDocument() as problem:
                fields = json_object(value)
                is_newer = isinstance(version := fields.get("version"), int) and version > ROUTE_VERSION
                may_restrict, retired = is_newer or "listeners" in fields, place.part == "config" and is_retired(value)
                return _KnownValue(value, cluster, is_route, str(problem), may_restrict=may_restrict, retired=retired)
            case _:
                return _KnownValue(value, cluster, False, retired=is_retired(value))


# Where a backend sends traffic: a cluster or an address, and what it dials there, in words.
_Place = tuple[str, str]


def _find_hazards(
    old: Mapping[str, _KnownValue], current: Mapping[str, _KnownValue], chosen: Mapping[str, _KnownValue]
) -> dict[str, str]:
    """Why each such route must lose its servers. `current` is what Consul has, and `chosen` is all that is served."""
    if not old:
        return {}
    return _misdirected(old, current, chosen) | dict(_left_open(old, current))


def _left_open(old: Mapping[str, _KnownValue], current: Mapping[str, _KnownValue]) -> Iterator[tuple[str, str]]:
    objects = {stale.route.object for stale in old.values() if stale.route}
    shared = {
        published.route.object: published.route
        for published in current.values()
        if published.route and published.route.shared and published.route.object in objects
    }
    for key, known in old.items():
        assert known.route
        if key in current and current[key].may_restrict:
            yield key, "its new form cannot be read, and may ask for a restriction; upgrade the agent"
            continue
        newer = current[key].route if key in current else shared.get(known.route.object) if known.route.shared else None
        if newer and restriction(newer) and restriction(newer) != restriction(known.route):
            yield key, "it now asks for a restriction that its last good form lacks"


def _misdirected(
    old: Mapping[str, _KnownValue], current: Mapping[str, _KnownValue], chosen: Mapping[str, _KnownValue]
) -> dict[str, str]:
    # A cluster that is gone has nodes no more, and another cluster may have been given their addresses.
    successors: dict[str, set[str]] = {}
    for key, group in chosen.items():
        if group.nodes and key not in current:
            addresses = _addresses(group)
            heirs = {
                published.cluster for published in current.values() if not addresses.isdisjoint(_addresses(published))
            }
            successors.setdefault(group.cluster, set()).update(heirs)

    owners: dict[_Place, set[str]] = {}
    for known in current.values():
        for place, owner in _dialled(known, [known.cluster]):
            owners.setdefault(place, set()).add(owner)
    return {
        key: f"its {place[1]} now belongs to {min(owners[place])!r}"
        for key, stale in old.items()
        for place, owner in _dialled(stale, {stale.cluster, *successors.get(stale.cluster, ())})
        if owner not in owners.get(place, {owner})
    }


def _addresses(group: _KnownValue) -> set[str]:
    return {address for of_node in group.nodes.addresses.values() for address in of_node} if group.nodes else set()


def _dialled(known: _KnownValue, clusters: Collection[str]) -> Iterator[tuple[_Place, str]]:
    """A node port belongs to a Service, and a pod to a namespace. A pod's address is the same from every cluster."""
    for backend in known.route.backends.values() if known.route else ():
        for cluster in clusters if backend.node_port else ():
            yield (cluster, f"node port {backend.node_port}"), backend.service
        for pod in backend.endpoints if backend.pods else ():
            yield (pod.address, f"pod {pod.address} port {pod.port}"), backend.service.partition("/")[0]


@frozen
class History:
    """Where Consul stood when it was last read. It is saved, since a restore may happen while the agent is stopped."""

    written_at: dict[str, int] = field(default_factory=dict)  # each key's modify index
    index: int = 0
    outdated: list[str] = field(default_factory=list)  # keys that a restore took back, and nobody has written since
    until: float = 0  # when Consul is believed again


class Rewind:
    def __init__(self, history: History, grace: float) -> None:
        self.history, self._grace = history, grace
        self._is_first = True

    def see(self, reading: Reading[KeyValue], went_back: bool, now: float) -> None:
        """`went_back` is whether the follower has seen Consul go back since the last call."""
        before = self.history
        written_at = {key: entry.modify_index for key, entry in reading.entries.items()}
        outdated, until = set(), before.until
        if now < until:
            outdated = {key for key in before.outdated if written_at.get(key) == before.written_at.get(key)}
        if went_back or self._is_first:
            older = _taken_back(before, written_at)
            # Missing keys prove nothing by themselves: they may have been deleted while the agent was stopped.
            if older and (went_back or older & written_at.keys()):
                outdated, until = outdated | older, now + self._grace
        self._is_first = False
        self.history = History(written_at, reading.index, sorted(outdated), until if outdated else 0)


def _taken_back(before: History, written_at: Mapping[str, int]) -> set[str]:
    """The keys that differ without a new write. None if no key is as it was, because then this is another Consul."""
    if not before.written_at.items() & written_at.items():
        return set()
    changed = {key for key, _ in before.written_at.items() ^ written_at.items()}
    return {key for key in changed if written_at.get(key, _ABSENT) <= before.index}
