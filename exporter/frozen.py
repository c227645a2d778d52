"""Frozen dataclasses that are quick to define.

`dataclass` compiles six methods for each class, which was a quarter of a small stack's `plan`. Three of them need no
compiling, so `frozen` gives the same class in about half the time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: type[T] | None = None, /, *, eq: bool = True, kw_only: bool = False) -> Any:
    """As `dataclass(frozen=True)`."""
    if cls is None:
        return lambda cls: _define(cls, eq, kw_only)
    return _define(cls, eq, kw_only)


def _define(cls: Any, eq: bool, kw_only: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would work out its signature for that
    dataclass(cls, frozen=True, eq=False, repr=False, kw_only=kw_only)
    for name, method in {"__repr__": _describe, **(_comparison(cls) if eq else {})}.items():
        if not vars(cls).get(name):
            setattr(cls, name, method)
    return cls


def _describe(self: Any) -> str:
    shown = (f"{part.name}={getattr(self, part.name)!r}" for part in fields(self) if part.repr)
    return f"{type(self).__qualname__}({', '.join(shown)})"


def _comparison(cls: Any) -> dict[str, Callable[..., Any]]:
    compared = _getter([part.name for part in fields(cls) if part.compare])
    hashed = _getter([part.name for part in fields(cls) if (part.compare if part.hash is None else part.hash)])

    def equals(self: Any, other: Any) -> Any:
        return compared(self) == compared(other) if type(other) is type(self) else NotImplemented

    return {"__eq__": equals, "__hash__": lambda self: hash(hashed(self))}


def _getter(names: list[str]) -> Callable[[Any], Any]:
    return attrgetter(*names) if names else lambda _: ()
