"""What a source is. A source turns one kind of Kubernetes object into routes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from exporter.model.findings import Findings
from exporter.model.kinds import Kind
from exporter.model.objects import Namespaced, Snapshot, WithStatus
from exporter.model.routes import Route
from exporter.model.settings import Balancer, Settings
from exporter.sources.backends import BackendMaker
from exporter.sources.classes import Choice
from exporter.sources.draft import Draft

T = TypeVar("T", bound=Namespaced)


@dataclass(frozen=True)
class ShownLease:
    """The pool addresses that an object itself shows. They restore its lease if Consul has lost the route."""

    addresses: tuple[str, ...]
    ports: tuple[int, ...] = ()
    ours: bool = False  # we wrote them
    tenant_can_write: bool = False  # so they count last, and only within the cluster's own pool


@dataclass(frozen=True)
class TlsEntry:
    secret: str  # in the object's own namespace, as the tenant wrote it
    hosts: tuple[str, ...]  # none: all of the object's


class Source(ABC, Generic[T]):
    """A new source defines `kind` and the three abstract methods. The rest have defaults."""

    kind: ClassVar[Kind]
    short_names: ClassVar[tuple[str, ...]] = ()  # as kubectl takes them
    checks_by_probe: ClassVar[bool] = False  # its backends take their health checks from the pods' readiness probes

    @abstractmethod
    def choose(self, found: T, settings: Settings) -> Choice:
        """Which balancer claims the object, if any."""

    @abstractmethod
    def services(self, found: T, settings: Settings) -> Iterable[str]:
        """The namespace/name of each Service that its route needs, so that those and their endpoints are read."""

    @abstractmethod
    def draft(self, found: T, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        """Raises Broken if the object cannot be served as it stands."""

    def tls_entries(self, found: T) -> Iterable[TlsEntry]:
        """The certificates that it asks for."""
        return ()

    def restricted(self, found: T, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot) -> Route:
        """An older route of the object, closed to whoever the object now keeps out. It never raises Broken."""
        return route

    def is_listed(self, settings: Settings) -> bool:
        return bool(settings.balancers)

    def label_selector(self, settings: Settings) -> str:
        """Narrows the list that the API server sends."""
        return ""

    def ignores(self, found: T, settings: Settings) -> str | None:
        """Why the object is none of our business, if it is not."""
        return None

    def unclaimed_warning(self, found: T, settings: Settings) -> str | None:
        """For an object that no balancer claims, although it seems to want one."""
        return None

    def shown_lease(self, found: T, choice: Choice) -> ShownLease | None:
        return None

    def has_status(self, found: T, settings: Settings) -> bool:
        """Whether its addresses go to `status.loadBalancer`."""
        return isinstance(found, WithStatus)

    def write_back(
        self, found: T, addresses: tuple[str, ...], error: str | None, findings: Findings
    ) -> Mapping[str, str] | None:
        """For a kind that has no status: the keys to patch into its `data`."""
        return None
