"""What a source is: it says which balancer claims an object, and drafts the object's route."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from exporter.frozen import frozen
from exporter.model import go_formats
from exporter.model.findings import Broken, Findings, quoted
from exporter.model.kinds import Kind
from exporter.model.objects import Ingress, Namespaced, Snapshot, WithStatus
from exporter.model.route import Route
from exporter.model.setting_types import port_span
from exporter.model.settings import Balancer, Settings
from exporter.model.target_registry import DEFAULT_TARGET
from exporter.model.values import CHECK_PATH_PATTERN, HOST_PATTERN, MAX_PATH_LENGTH, PATH_PATTERN
from exporter.sources.backends import BackendMaker

_MAX_HOST_LENGTH = 253
# SSH and the agent's status page. A daemon on every address of a host cannot restart once a route has its port on one.
_HOST_PORTS = (22, 9180)


@frozen
class AddressWish:
    """What an object that listens on its own address asks of the pools."""

    requested: str = ""
    versions: tuple[int, ...] = ()  # the IP versions that it would like, the first one most
    needs_all: bool = False
    also_requested: str = ""  # of the other IP version
    sharing_key: str = ""  # a namespace's objects with the same key get one address, if their ports allow it


@frozen
class Draft:
    owner: str
    balancer: str
    route: Route  # with `wish`, its listeners have no address yet
    wish: AddressWish | None = None
    by_rule: bool = False  # it is served with whichever rules it wins, instead of whole or not at all


def checked_host(text: str, where: str) -> str:
    host = text.lower().removesuffix(".")
    if len(host) > _MAX_HOST_LENGTH or not re.fullmatch(HOST_PATTERN, host):
        raise Broken(f"{where} is {quoted(text)}, which is not a host name; write one such as shop.example.net")
    return host


def is_secret_name(text: str) -> bool:
    """The API server does not check a `secretName`, and it becomes part of a URL."""
    return bool(re.fullmatch("[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", text))


def checked_path(text: str, where: str, query: bool = False) -> str:
    if len(text) > MAX_PATH_LENGTH or not re.fullmatch(CHECK_PATH_PATTERN if query else PATH_PATTERN, text):
        raise Broken(
            f"{where} is {quoted(text)}, which is not a URL path of at most {MAX_PATH_LENGTH} characters; "
            "start it with / and percent-encode spaces, quotes and the like"
        )
    return text


def checked_port(port: int, where: str) -> int:
    if not 1 <= port <= 65535:
        raise Broken(f"{where} is {port}, so no route can be made; use 1 to 65535")
    return port


def reserved_ports(balancer: Balancer) -> list[range]:
    by_default = _HOST_PORTS if balancer.target == DEFAULT_TARGET else ()
    return [port_span(span) for span in (by_default if balancer.reserved_ports is None else balancer.reserved_ports)]


def refusal_of_namespace(namespace: str, balancer: str, settings: Settings) -> str | None:
    if settings.balancers[balancer].admits(namespace):
        return None
    return (
        f"the namespace {namespace} may not use balancer {balancer}, so it is not served; "
        f"use another class, or have an operator add it to balancers.{balancer}.namespaces"
    )


def route_attributes(attributes: dict[str, Any] | None) -> dict[str, Any]:
    """Sorted, and with 3 for 3.0, as a template would want to print them."""
    copied: dict[str, Any] = json.loads(go_formats.dumps(attributes)) if attributes else {}
    return copied


INGRESS_CLASS = "kubernetes.io/ingress.class"


@frozen
class Choice:
    balancer: str | None
    reason: str
    asked: tuple[str, ...] = ()  # the classes that named no balancer
    as_exported: bool = False
    by_default: bool = False  # the object names no class
    also: tuple[str, ...] = ()  # the other balancers of a route that has several parents


def near_miss(choice: Choice, settings: Settings) -> tuple[str, str] | None:
    """A class that is probably a typo, and the balancer that it resembles."""
    for asked in choice.asked:
        for name in settings.classes if asked not in settings.other_classes else ():
            if _within_one_slip(asked.strip().lower().rpartition("/")[2], name):
                return asked, name
    return None


def if_serving(choice: Choice, settings: Settings, serves: Callable[[Balancer], bool]) -> Choice:
    if choice.balancer and not serves(settings.balancers[choice.balancer]):
        return Choice(None, f"balancer {choice.balancer} is set not to serve this kind")
    return choice


def by_class(name: str, settings: Settings) -> Choice:
    if balancer := settings.classes.get(name):
        return Choice(balancer, f"its class is {name}")
    if name:
        return Choice(None, f"its class {name!r} names none of this stack's balancers", (name,))
    if default := settings.default_balancer:
        return Choice(default, f"it has no class, and {default} is the default balancer", by_default=True)
    return Choice(None, "it has no class, and no balancer is the default")


def for_ingress(ingress: Ingress, settings: Settings) -> Choice:
    choice = by_class(ingress.class_name or ingress.annotations.get(INGRESS_CLASS, ""), settings)
    return if_serving(choice, settings, lambda balancer: balancer.ingresses)


def _within_one_slip(one: str, other: str) -> bool:
    """Equal but for one letter added, dropped or changed, or two swapped. A ratio would pair internal with external."""
    same = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[same:], other[same:]
    return one[1:] in (other, other[1:]) or one == other[1:] or (one[:2] == other[1::-1] and one[2:] == other[2:])


T = TypeVar("T", bound=Namespaced)


@frozen
class ShownLease:
    """The pool addresses that an object itself shows. They restore its lease if Consul has lost the route."""

    addresses: tuple[str, ...]
    ports: tuple[int, ...] = ()
    ours: bool = False  # we wrote them
    tenant_can_write: bool = False  # so they count last, and only within the cluster's own pool


@frozen
class TlsEntry:
    secret: str  # in the object's own namespace, as the tenant wrote it
    hosts: tuple[str, ...]  # none: all of the object's


class Source(ABC, Generic[T]):
    """A new source defines `kind` and the three abstract methods. The rest have defaults."""

    kind: ClassVar[Kind]
    short_names: ClassVar[tuple[str, ...]] = ()  # as kubectl takes them
    checks_by_probe: ClassVar[bool] = False  # its backends take their health checks from the pods' readiness probes
    joins: ClassVar[bool] = False  # its route is on a Gateway's address, and is drafted once that is known

    @abstractmethod
    def choose(self, subject: T, settings: Settings) -> Choice:
        """Which balancer claims the object, if any."""

    @abstractmethod
    def services(self, subject: T, settings: Settings) -> Iterable[str]:
        """The namespace/name of each Service that its route needs, so that those and their endpoints are read."""

    @abstractmethod
    def draft(self, subject: T, choice: Choice, settings: Settings, maker: BackendMaker) -> Draft:
        """Raises Broken if the object cannot be served as it stands."""

    def choose_in(self, subject: T, settings: Settings, snapshot: Snapshot) -> Choice:
        """For a kind whose balancer depends on other objects."""
        return self.choose(subject, settings)

    def named(self, subject: T, snapshot: Snapshot) -> Iterable[str]:
        """The Secrets and ConfigMaps to read for it, beside those of `tls_entries`, as Kind/namespace/name."""
        return ()

    def tls_entries(self, subject: T) -> Iterable[TlsEntry]:
        """The certificates that it asks for."""
        return ()

    def restricted(self, subject: T, route: Route, balancer: Balancer, settings: Settings, snapshot: Snapshot) -> Route:
        """An older route of the object, closed to whoever the object now keeps out. It never raises Broken."""
        return route

    def is_listed(self, settings: Settings) -> bool:
        return bool(settings.balancers)

    def label_selector(self, settings: Settings) -> str:
        """Narrows the list that the API server sends."""
        return ""

    def ignores(self, subject: T, settings: Settings) -> str | None:
        """Why the object is none of our business, if it is not."""
        return None

    def unclaimed_warning(self, subject: T, settings: Settings) -> str | None:
        """For an object that no balancer claims, although it seems to want one."""
        return None

    def shown_lease(self, subject: T, choice: Choice) -> ShownLease | None:
        return None

    def has_status(self, subject: T, settings: Settings) -> bool:
        """Whether its addresses go to `status.loadBalancer`."""
        return isinstance(subject, WithStatus)

    def write_back(
        self, subject: T, addresses: tuple[str, ...], error: str | None, findings: Findings
    ) -> Mapping[str, str] | None:
        """For a kind that has no status: the keys to patch into its `data`."""
        return None
