"""What a target is, and the registry of targets. A target turns one balancer's routes into resources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from exporter.model.resources import OutputOf, Resource
from exporter.model.routes import BalancerConfig, Group, Route

if TYPE_CHECKING:
    from exporter.consul.connection import ConsulConnection
    from exporter.model.settings import Balancer, Settings

DEFAULT_TARGET = "haproxy"
# Each is the TARGET of exporter.targets.<name>.target, and is imported only when a balancer names it.
_BUILT_IN = (DEFAULT_TARGET, "octavia", "gce", "f5", "alibaba")


@dataclass(frozen=True)
class Support:
    """What a target can serve. The planner turns anything else that an object asks for into a finding."""

    transports: frozenset[str] = frozenset({"TCP"})


@dataclass(frozen=True)
class BalancerPlan:
    """All that a target may build from: what this cluster publishes for one balancer, and the settings."""

    name: str
    settings: "Settings"
    config: BalancerConfig
    routes: tuple[Route, ...]  # sorted by key
    groups: Mapping[str, Group]  # by name
    consul: Callable[[], "ConsulConnection"]

    @property
    def balancer(self) -> "Balancer":
        return self.settings.balancers[self.name]

    @property
    def options(self) -> Any:
        """An instance of the target's own `options` model."""
        return self.balancer.options


@dataclass(frozen=True)
class Allocated:
    """An address or host name that the cloud chooses. It reaches a status only once `after` exist."""

    address: OutputOf
    after: tuple[Resource, ...] = ()
    is_hostname: bool = False


@dataclass(frozen=True)
class Built:
    resources: tuple[Resource, ...] = ()  # each after those that it refers to
    allocated: Mapping[str, Allocated] = field(default_factory=dict)  # by Route.object


class Target(ABC):
    name: ClassVar[str]
    support: ClassVar[Support] = Support()
    options: ClassVar[type[BaseModel] | None] = None  # the model of a balancer's settings under the key `name`

    @abstractmethod
    def build(self, balancer: BalancerPlan) -> Built:
        """A pure function, which must import no SDK."""


_registered: dict[str, Target] = {}


def register_target(target: Target) -> None:
    _registered[target.name] = target


def target_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_registered]))


def target_named(name: str) -> Target:
    if name not in _registered and name in _BUILT_IN:
        register_target(import_module(f"exporter.targets.{name}.target").TARGET)
    return _registered[name]
