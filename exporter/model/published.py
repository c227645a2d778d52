"""What is already there: in Consul, and in the stack's state."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from exporter.model.keys import owner_flags


@dataclass(frozen=True)
class Entry:
    """One Consul key. Consul knows only its value and flags."""

    value: str
    flags: int = 0
    owner: str = field(default="", compare=False)
    held: bool = field(default=False, compare=False)  # its last good value, not what its owner now asks for


def owned(value: str, owner: str, held: bool = False) -> Entry:
    return Entry(value, owner_flags(owner), owner, held)


@dataclass(frozen=True)
class Instance:
    """One entry of Consul's catalog."""

    id: str
    name: str
    address: str
    port: int
    owner: str


@dataclass(frozen=True)
class Published:
    entries: Mapping[str, Entry] = field(default_factory=dict)  # any cluster's
    instances: Mapping[str, Instance] = field(default_factory=dict)  # this cluster's, by id
    leader_locked: bool = False  # kube-service-exporter is still running
    refused_keys: frozenset[str] = frozenset()  # this Consul would not store them


@dataclass(frozen=True)
class StackState:
    """What a run knows of its own stack. `plan` knows the name at most."""

    name: str | None = None  # project/stack
    outputs: Mapping[str, Any] = field(default_factory=dict)  # of its last run
    keys: frozenset[str] | None = None  # those in its state; None if not read
    rerun: str | None = None  # the command that a guard's approval goes with; None: `pulumi up`
    instances: frozenset[str] | None = None  # the ids of the catalog instances in its state; None if not read
    approve_with: str | None = None  # a command that takes the digests as its last word, in place of `rerun`


def json_object(value: str) -> dict[str, Any]:
    """A published value's fields, or none if it is junk."""
    try:
        found = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}
