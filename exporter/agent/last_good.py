"""Decides what to serve when Consul shows a change half made, junk, its past, or nothing."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from exporter.agent.hazards import find_hazards
from exporter.agent.known_values import KnownValue, KnownValues
from exporter.model.routes import encode
from exporter.targets.haproxy.reader import Reader

# A cluster's keys vanish one at a time, in any order. A deletion waits for a pause, to see if the config goes too.
SETTLE_SECONDS = 3
MAX_SETTLE_SECONDS = 30

_Known = dict[str, KnownValue]


@dataclass(frozen=True)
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


class LastGood:
    def __init__(self, reader: Reader, grace: float, settle: float, served: Selection) -> None:
        self._reader, self._grace, self._settle = reader, grace, min(settle, grace)
        self._known = KnownValues(reader)
        self.served = served
        self.rejected: dict[tuple[str, str], str] = {}  # why HAProxy or a template refuses a key's value
        self._missed_at: dict[str, float] = {}
        self._grace_ends = dict(served.grace_ends)

    def choose(self, published: Mapping[str, str] | None, now: float, outdated: Collection[str] = ()) -> Selection:
        """`published` is None until Consul answers. Its `outdated` keys are older than what is served."""
        current, served = self._known.next_round(published or {}), self._known.of_all(self.served.values)
        if not current:
            return self._without_consul(is_empty=published is not None)

        current, served = self._without_retired(current, served)
        gone = set(self.served.held) - set(self.served.newer)
        newer = {key: served[key] for key in outdated if key in served and key not in gone}
        for key in outdated:
            current.pop(key, None)
            if key in gone and key not in self._grace_ends:
                served.pop(key, None)
        live = current | newer
        kept = {key: end for key, end in self._deadlines(live, served, now).items() if end > now}
        notes = self._restore_notes(outdated) + self._vanished_notes(kept, served)

        # Configs and groups come first, because routes need them.
        shared = self._configs_and_groups(live, served, notes)
        routes = {key: served[key] for key in kept if served[key].is_route}
        newer_routes = sorted(key for key, each in newer.items() if each.is_route)
        held = sorted([*routes, *newer_routes])
        for key, each in live.items():
            if each.is_route and (form := self._form(key, each, served.get(key), shared, notes)):
                routes[key] = form
        needed = {need for each in routes.values() for need in each.needs}
        notes += [
            f"{key} is missing, so its last good value is used" for key in sorted(needed - live.keys() - kept.keys())
        ]
        chosen = routes | {key: each for key, each in shared.items() if key in live or key in needed or key in kept}

        old = {key: each for key, each in routes.items() if each is not current.get(key)}
        # The route that showed the danger may go again, while its Service keeps the port.
        unsafe = {key: self.served.refused[key] for key in self.served.unsafe if old.get(key, False) is served.get(key)}
        unsafe |= find_hazards(old, current, chosen)
        values = {key: each.value for key, each in chosen.items()}
        review_at = min(kept.values(), default=None)
        refused = self._rejected_among(values) | unsafe
        return Selection(values, held, refused, dict(self._grace_ends), notes, review_at, sorted(unsafe), newer_routes)

    def unsafe_without(self, choice: Selection) -> set[str]:
        """The served routes that must not stay as they are if `choice` cannot be loaded."""
        served, wanted = self._known.of_all(self.served.values), self._known.of_all(choice.values)
        old = {key: each for key, each in served.items() if each.is_route and each is not wanted.get(key)}
        return {*find_hazards(old, wanted, served), *choice.unsafe} & served.keys() - self.served.refused.keys()

    def _without_consul(self, is_empty: bool) -> Selection:
        served, notes = self.served, []
        if is_empty and served.values:
            self._grace_ends = dict.fromkeys(served.values)
            notes = [f"Consul has nothing under {self._reader.prefix}, so the last good routes are served"]
        refused = served.refused | self._rejected_among(served.values)
        return replace(served, refused=refused, grace_ends=dict(self._grace_ends), notes=notes, review_at=None)

    def _rejected_among(self, values: Mapping[str, str]) -> dict[str, str]:
        return {key: why for (key, value), why in self.rejected.items() if values.get(key) == value}

    def _without_retired(self, current: _Known, served: _Known) -> tuple[_Known, _Known]:
        """A retired cluster gets no grace. Its config stays while Consul has any of its keys, to remember that."""
        marks = {key: each for key, each in (served | current).items() if each.retired}
        if not marks:
            return current, served
        retired, remaining = {each.cluster for each in marks.values()}, {each.cluster for each in current.values()}
        return (
            {key: each for key, each in current.items() if each.cluster not in retired}
            | {key: each for key, each in marks.items() if each.cluster in remaining},
            {key: each for key, each in served.items() if each.cluster not in retired},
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
            key: min(latest[served[key].cluster] + self._settle, missed_at + MAX_SETTLE_SECONDS)
            for key, missed_at in self._missed_at.items()
        }
        return settling | ends

    def _restore_notes(self, outdated: Collection[str]) -> list[str]:
        if not outdated:
            return []
        return [
            f"Consul went back to an older state, as after a restore. For up to {self._grace:g} s the newer routes are "
            f"served instead of {len(outdated)} of its keys; run `sync` or `pulumi up` for each cluster"
        ]

    def _vanished_notes(self, kept: Mapping[str, float], served: _Known) -> list[str]:
        clusters = sorted({served[key].cluster for key in kept if key in self._grace_ends})
        return [f"cluster {each} vanished from Consul; its routes are kept for {self._grace:g} s" for each in clusters]

    def _configs_and_groups(self, live: _Known, served: _Known, notes: list[str]) -> _Known:
        shared = {key: each for key, each in served.items() if not each.is_route}
        for key, each in live.items():
            if each.is_route:
                continue
            if each.problem:
                notes.append(f"{key} {'keeps its last good value' if key in shared else 'is left out'}: {each.problem}")
            else:
                shared[key] = each
        return shared

    def _form(
        self, key: str, new: KnownValue, last: KnownValue | None, shared: _Known, notes: list[str]
    ) -> KnownValue | None:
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
            if new.partly_read:
                notes.append(f"{key} is of a newer version, so only its safe older form is served; upgrade the agent")
            return new
        notes.append(f"{key} {'keeps its last good form' if last else 'is left out'}: {problem}")
        return last
