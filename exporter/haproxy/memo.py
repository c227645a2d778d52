"""Caches that let a small change cost little, and that forget what is no longer served."""

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

K = TypeVar("K")
T = TypeVar("T")

_UNKNOWN: Any = object()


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
    """As `cached_property`, for a function outside the argument's class: the result is kept on the argument."""
    attribute = sys.intern(f"{function.__module__}.{function.__qualname__}")

    @wraps(function)
    def cached(argument: K) -> T:
        result: T = getattr(argument, attribute, _UNKNOWN)
        if result is _UNKNOWN:
            object.__setattr__(argument, attribute, result := function(argument))
        return result

    return cached


def one_copy(value: T) -> T:
    """An equal one that was seen lately, since thousands of routes may have it. `sys.intern` would never forget one."""
    return cast(T, _first_seen(cast(Hashable, value)))


@lru_cache(256, typed=True)
def _first_seen(value: Hashable) -> Hashable:
    return value


def united(mappings: Iterable[Mapping[K, T]]) -> dict[K, T]:
    """Several times as quick as a comprehension, since no Python runs for an entry."""
    union: dict[K, T] = {}
    for mapping in mappings:
        union.update(mapping)
    return union
