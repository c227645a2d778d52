"""A cache that forgets what a whole round did not use."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

T = TypeVar("T")


class Memo:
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
