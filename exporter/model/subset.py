"""A stable choice of some nodes out of many."""

import bisect
import hashlib
from collections.abc import Sequence


class Ring:
    """Nodes in hash order. Each taker gets a run of neighbours, so a new or lost node changes one of its members."""

    def __init__(self, names: Sequence[str]) -> None:
        self._places = sorted((_place(name), name) for name in names)

    def pick(self, taker: str, count: int) -> list[str]:
        """At most `count` names, sorted."""
        from_here = bisect.bisect(self._places, (_place(taker), ""))
        chosen = self._places[from_here : from_here + count]
        chosen += self._places[: min(from_here, count - len(chosen))]
        return sorted(name for _, name in chosen)


def _place(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
