"""What a target is, and the registry of targets. A target turns one balancer's routes into resources."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from exporter.model.features import Feature, Objection
from exporter.model.findings import Finding
from exporter.model.objects import KeyPair
from exporter.model.resources import OutputOf, Resource
from exporter.model.routes import BalancerConfig, Group, Route

if TYPE_CHECKING:
    from exporter.consul.connection import ConsulConnection
    from exporter.model.settings import Balancer, Settings

DEFAULT_TARGET = "haproxy"
# Each is the TARGET of exporter.targets.<name>.target, and is imported only when a balancer names it.
_BUILT_IN = (DEFAULT_TARGET, "octavia", "gce", "f5", "alibaba")


# Stands for an address that the cloud allocates. As a balancer's address, it is the one that its hosts share. As a
# listener's, it is an address for that route alone.
CLOUD_ADDRESS = "0.0.0.0"


@dataclass(frozen=True)
class Support:
    """What a target can serve. The planner turns anything else that an object asks for into a finding."""

    transports: frozenset[str] = frozenset({"TCP"})
    # No restriction is assumed, so that a target which says nothing never serves a route more openly than it asks.
    features: frozenset[Feature] = frozenset({Feature.HTTP, Feature.TCP, Feature.OWN_ADDRESS})
    most_ports: int | None = None  # of one route
    most_rules: int | None = None  # of one route
    most_source_ranges: int | None = None  # of one route
    allocates_addresses: bool = False  # so it takes no pools, and needs no `address`
    one_cluster: bool = False  # each stack builds its own balancer: nothing is shared, and there is no agent
    needs_instances: bool = False  # its backends name a node's instance and zone, not only its address
    weighs_local: bool = False  # with the Local policy, it takes the nodes that hold pods, weighted by how many
    takes_certificates: bool = False  # it is given the keys of TLS Secrets as Pulumi secrets
    takes_pre_shared: bool = False  # it takes the names of certificates that the cloud already holds


@dataclass(frozen=True)
class Review:
    """What a target has to say about a whole balancer."""

    size: Mapping[str, int] = field(default_factory=dict)  # figures for `plan --format json`, such as servers
    summary: str = ""  # the same in a few words, for `plan`
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class BalancerPlan:
    """All that a target may build from: what this cluster publishes for one balancer, and the settings."""

    name: str
    settings: "Settings"
    config: BalancerConfig
    routes: tuple[Route, ...]  # sorted by key
    groups: Mapping[str, Group]  # by name
    consul: Callable[[], "ConsulConnection"]  # only `build` may call it
    key_pairs: Mapping[str, KeyPair] = field(default_factory=dict, repr=False)  # by a certificate's fingerprint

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

    def objections(self, route: Route, balancer: "Balancer") -> Iterable[Objection]:
        """What `support` cannot express. The route has no pool address yet, and has not been through contests."""
        return ()

    def review(self, balancer: BalancerPlan) -> Review:
        """Its size, and findings on the whole of it. They change nothing that is published."""
        return Review()


_registered: dict[str, Target] = {}


def register_target(target: Target) -> None:
    _registered[target.name] = target


def target_names() -> list[str]:
    return list(dict.fromkeys([*_BUILT_IN, *_registered]))


def target_named(name: str) -> Target:
    if name not in _registered and name in _BUILT_IN:
        register_target(import_module(f"exporter.targets.{name}.{name}_target").TARGET)
    return _registered[name]
