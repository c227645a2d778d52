"""Notices that Consul was restored from a snapshot, and hides the older keys for the grace period."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from exporter.consul.client import KeyValue
from exporter.consul.follower import Reading

_ABSENT = 0


@dataclass(frozen=True)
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
