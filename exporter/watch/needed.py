"""What the listed objects point to, kept current at a cost that follows the size of each change."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from exporter.model.findings import Broken
from exporter.model.objects import ClusterObject, Namespaced, Service, Snapshot
from exporter.model.published import Published
from exporter.model.settings import Settings
from exporter.plan.needs import backend_needs, outside_services, wanted_secrets
from exporter.sources.ingress import parse_default_backend
from exporter.sources.registry import SOURCES

PodLabels = tuple[str, tuple[str, ...]]  # a namespace, and the names of a selector's labels


class Needed:
    """It only grows. Reading more than is needed changes no plan, so it is enough to make a new one now and then."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._services: dict[str, Service] = {}  # by namespace/name, as are the next
        self._users: dict[str, dict[str, Namespaced]] = {}  # the objects whose routes lead to each, by owner
        self.named: set[str] = set()  # Secrets, and Services outside `namespaces`, as Kind/namespace/name
        self.slices: dict[str, set[str]] = {}  # the names of Services, by namespace
        self.pods: dict[PodLabels, set[tuple[str, ...]]] = {}  # the values of each selector
        defaults = filter(None, (each.default_backend for each in settings.balancers.values()))
        self._defaults = [f"{namespace}/{each.service}" for namespace, each in map(parse_default_backend, defaults)]

    def add_names(self, changed: Iterable[ClusterObject]) -> None:
        """Comes first, since an object that is read by name may be a Service whose backends are needed."""
        part = Snapshot(tuple(changed))
        self.named |= {f"Service/{name}" for name in outside_services(self._settings, part)}
        self.named |= {f"Secret/{name}" for name in wanted_secrets(self._settings, part)}

    def add_backends(self, changed: Sequence[ClusterObject], published: Published | None = None) -> None:
        """With `published`, the routes that are held there count too."""
        if not self._settings.balancers:
            return
        affected: dict[str, Namespaced] = {}
        for found in changed:
            if isinstance(found, Service):
                self._services[found.ref] = found
                affected |= self._users.get(found.ref, {})
        affected |= {each.owner: each for each in changed if isinstance(each, Namespaced) and each.kind in SOURCES}
        wanted = set(self._defaults)
        for owner, user in affected.items():
            with suppress(Broken):
                for name in SOURCES[user.kind].services(user, self._settings):
                    self._users.setdefault(name, {})[owner] = user
                    wanted.add(name)
        if affected or published:
            services = {each.owner: each for each in map(self._services.get, wanted) if each}
            self._add(Snapshot(tuple((services | affected).values())), published or Published())

    def _add(self, part: Snapshot, published: Published) -> None:
        needs = backend_needs(self._settings, part, published)
        for service in map(part.services.__getitem__, needs.endpoints):
            self.slices.setdefault(service.namespace, set()).add(service.name)
        for service in map(part.services.__getitem__, needs.probes):
            labels, values = zip(*sorted(service.selector.items()), strict=True)
            self.pods.setdefault((service.namespace, labels), set()).add(values)
