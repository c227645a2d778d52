"""A mapping whose copy costs as much as its recent changes, however many items it has."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

V = TypeVar("V")
_MOST_RECENT = 256


class Layered(Mapping[str, V]):
    """Copies share the older items, which are never changed in place."""

    def __init__(self) -> None:
        self._older: dict[str, V] = {}
        self._recent: dict[str, V | None] = {}  # None: removed
        self._length = 0

    def put(self, key: str, value: V | None) -> None:
        """None removes the key, if it is there."""
        self._length += (value is not None) - (key in self)
        self._recent[key] = value

    def copy(self) -> "Layered[V]":
        if len(self._recent) > _MOST_RECENT:
            self._older, self._recent = self.flat(), {}
        twin: Layered[V] = Layered()
        twin._older, twin._recent, twin._length = self._older, self._recent.copy(), self._length
        return twin

    def flat(self) -> dict[str, V]:
        return {key: value for key, value in (self._older | self._recent).items() if value is not None}

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._recent.get(key, self._older.get(key)) is not None

    def __getitem__(self, key: str) -> V:
        if (value := self._recent.get(key, self._older.get(key))) is None:
            raise KeyError(key)
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self.flat())

    def __len__(self) -> int:
        return self._length
