"""Caches that let a small change cost little, and that forget what is no longer served."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar, cast
from weakref import ref

K = TypeVar("K")
T = TypeVar("T")


class Memo:
    """Forgets what a whole round did not use."""

    def __init__(self) -> None:
        self._current: dict[Hashable, Any] = {}
        self._previous: dict[Hashable, Any] = {}

    def call(self, function: Callable[..., T], *arguments: Hashable) -> T:
        key = (function, arguments)
        if key not in self._current:
            self._current[key] = self._previous[key] if key in self._previous else function(*arguments)
        return cast(T, self._current[key])

    def next_round(self) -> None:
        self._previous, self._current = self._current, {}


def once_for_each(function: Callable[[K], T]) -> Callable[[K], T]:
    """Keeps the result for as long as the argument lives. The result must not refer to the argument."""
    # By the argument's id, which is several times as quick as a WeakKeyDictionary.
    results: dict[int, tuple[T, object]] = {}

    @wraps(function)
    def cached(argument: K) -> T:
        if not (known := results.get(key := id(argument))):
            known = results[key] = function(argument), ref(argument, partial(results.pop, key))
        return known[0]

    return cached


def united(mappings: Iterable[Mapping[K, T]]) -> dict[K, T]:
    """Several times as quick as a comprehension, since no Python runs for an entry."""
    union: dict[K, T] = {}
    for mapping in mappings:
        union.update(mapping)
    return union
