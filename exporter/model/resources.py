"""Pulumi resources as plain data, so that declaring, comparing and reporting all read the same list."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class ResourceId(NamedTuple):
    """The type and name make up the URN, which is a stored format."""

    type: str  # Pulumi's token, such as consul:index/keys:Keys
    name: str


@dataclass(frozen=True)
class OutputOf:
    """Stands in an input for an output of an earlier resource in the list, and makes this one depend on it."""

    resource: ResourceId
    output: str = "id"


@dataclass(frozen=True)
class Secret:
    """Stands in an input for a value that Pulumi must encrypt in the state."""

    value: Any

    def __repr__(self) -> str:
        return "Secret(...)"


@dataclass(frozen=True)
class Resource:
    type: str
    name: str
    inputs: Mapping[str, Any]  # JSON with Pulumi's camelCase names, plus OutputOf and Secret at any depth
    depends_on: tuple[ResourceId, ...] = ()
    delete_before_replace: bool = False
    provider: ResourceId | None = None  # None: the package's default provider

    @property
    def id(self) -> ResourceId:
        return ResourceId(self.type, self.name)

    def output(self, name: str = "id") -> OutputOf:
        return OutputOf(self.id, name)
