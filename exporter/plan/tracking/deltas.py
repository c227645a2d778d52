"""Finds the few items that differ between two large collections, most of which are the very same objects."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_STRIDE = 128  # slices are compared at once, by identity first, which is far quicker than a loop


def replaced(old: Sequence[T], new: Sequence[T]) -> tuple[list[T], list[T]]:
    """The items that went, and those that came."""
    start, end = _shared_ends(old, new)
    before, after = (dict(zip(map(id, part), part, strict=True)) for part in _middles(old, new, start, end))
    went = [before[each] for each in before.keys() - after.keys()]
    return went, [after[each] for each in after.keys() - before.keys()]


class KeyTracker:
    """Says which keys of a mapping differ from the last one that it was shown."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._mapping, self._keys, self._values = mapping, list(mapping), list(mapping.values())

    def changed_in(self, mapping: Mapping[str, Any]) -> set[str]:
        if mapping is self._mapping:
            return set()
        keys, values = list(mapping), list(mapping.values())
        start, end = map(min, _shared_ends(self._keys, keys), _shared_ends(self._values, values))
        parts = zip(_middles(self._keys, keys, start, end), _middles(self._values, values, start, end), strict=True)
        before, after = (dict(zip(*part, strict=True)) for part in parts)
        self._mapping, self._keys, self._values = mapping, keys, values
        return {key for key, _ in before.items() ^ after.items()}


def _shared_ends(old: Sequence[T], new: Sequence[T]) -> tuple[int, int]:
    """At least how many items at the start are equal, and how many others at the end."""
    most, start, end = min(len(old), len(new)), 0, 0
    while start + _STRIDE <= most and old[start : start + _STRIDE] == new[start : start + _STRIDE]:
        start += _STRIDE
    while start + end + _STRIDE <= most and _last(old, end) == _last(new, end):
        end += _STRIDE
    return start, end


def _last(items: Sequence[T], skipped: int) -> Sequence[T]:
    return items[len(items) - skipped - _STRIDE : len(items) - skipped]


def _middles(old: Sequence[T], new: Sequence[T], start: int, end: int) -> tuple[Sequence[T], Sequence[T]]:
    return old[start : len(old) - end], new[start : len(new) - end]
