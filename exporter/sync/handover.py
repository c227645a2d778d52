"""What one leader leaves for the next, as the value of the lock's key."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from exporter.model.keys import owner_flags
from exporter.model.published import Published
from exporter.plan.result import Plan
from exporter.sync.engine import Lock

MOST_ENGINES = 20
MOST_DELETIONS = 10_000  # keeps the value under Consul's limit
# An engine takes the stack's lock as it starts. Both times are of one host's clock, and the lock's is rounded down.
_LOCKING_SECONDS = (-2, 120)


class EngineRun(NamedTuple):
    host: str
    pid: int
    started: float

    def took(self, lock: Lock) -> bool:
        earliest, latest = _LOCKING_SECONDS
        is_timely = earliest <= lock.taken.timestamp() - self.started <= latest
        return (lock.host, lock.pid) == (self.host, self.pid) and is_timely


@dataclass(frozen=True)
class Handover:
    engines: tuple[EngineRun, ...] = ()  # the latest that may have taken the stack's lock
    deleted: Mapping[int, float] = field(default_factory=dict)  # when, by the object's flags
    held: bool = False  # then no deletion ages, or waiting would approve the rest
    unrecorded_since: int | None = None  # keys with a higher index in Consul may be missing from the state

    def document(self, holder: str) -> dict[str, Any]:
        fields = {"holder": holder, "engines": self.engines, "deleted": self.deleted, "held": self.held}
        return fields | {"unrecordedSince": self.unrecorded_since}

    def with_engine(self, engine: EngineRun) -> "Handover":
        return replace(self, engines=(*self.engines, engine)[-MOST_ENGINES:])

    def explains(self, locks: Sequence[Lock]) -> bool:
        """Whether leaders' engines took every one of these. `pulumi cancel` removes them all."""
        return bool(locks) and all(any(engine.took(lock) for engine in self.engines) for lock in locks)

    def recently_deleted(self, now: float, window: float) -> dict[int, float]:
        return {flags: at for flags, at in self.deleted.items() if window and (self.held or now - at < window)}

    def after(self, plan: Plan, published: Published, now: float, window: float) -> "Handover":
        """Once `plan` is under way."""
        recent = self.recently_deleted(now, window)
        verdict = next((each for each in plan.verdicts if each.guard == "delete"), None)
        if not window or (verdict and verdict.approved and not plan.blocked_by("hold")):
            return replace(self, deleted={}, held=False)
        # An object that gains a key has come back, or has only moved. One that keeps its other keys still counts.
        returning = {plan.entries[change.key].flags for change in plan.changes if change.action == "create"}
        for change in plan.changes:
            if change.action == "delete" and not change.owner.startswith("Cluster/"):
                recent[published.entries[change.key].flags or owner_flags(change.owner)] = int(now)
        newest = sorted((each for each in recent.items() if each[0] not in returning), key=lambda each: -each[1])
        return replace(self, deleted=dict(newest[:MOST_DELETIONS]), held=verdict is not None)


def parse_record(value: bytes) -> Handover:
    """Junk is an empty record, which clears no lock."""
    try:
        found = json.loads(value)
        engines = tuple(EngineRun(str(host), int(pid), float(at)) for host, pid, at in found["engines"])
        deleted = {int(flags): int(at) for flags, at in found["deleted"].items()}
        since = found.get("unrecordedSince")
        return Handover(engines, deleted, bool(found["held"]), None if since is None else int(since))
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        return Handover()
