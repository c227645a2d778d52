"""The frame of a cloud target: one pass over a balancer gives its resources, addresses and findings."""

import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from exporter.model.features import Effect, Objection
from exporter.model.findings import Finding, Findings
from exporter.model.resources import Resource, ResourceId
from exporter.model.routes import Route
from exporter.model.settings import Balancer
from exporter.model.targets import Allocated, BalancerPlan, Built, Review, Target
from exporter.targets.cloud.known_fields import unknown_fields


def digest(*parts: object, length: int = 10) -> str:
    """It is part of resources' names, so it is a stored format."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:length]


class Assembly:
    """Collects one balancer's resources, each after those that it refers to."""

    def __init__(self, plan: BalancerPlan) -> None:
        self.plan = plan
        self.owner = f"Balancer/{plan.name}"
        self.resources: dict[ResourceId, Resource] = {}
        self.allocated: dict[str, Allocated] = {}
        self.findings = Findings()

    def add(
        self, type: str, name: str, inputs: dict[str, Any], after: Iterable[Resource] = (), **options: Any
    ) -> Resource:
        """Inputs that are None are left out."""
        depends_on = tuple(dict.fromkeys(each.id for each in after))
        resource = Resource(type, f"{self.plan.name}/{name}", without_none(inputs), depends_on, **options)
        return self.resources.setdefault(resource.id, resource)

    def cloud_name(self, name: str, limit: int = 63) -> str:
        """A name that all four clouds take. Its digest keeps `a-b/c` apart from `a/b-c`, and long names apart."""
        cluster, balancer = self.plan.settings.cluster_id, self.plan.name
        words = re.sub("[^a-z0-9]+", "-", f"k8s-{cluster}-{balancer}-{name}".lower())
        ending = digest(cluster, balancer, name)
        return f"{words[: limit - len(ending) - 1].rstrip('-')}-{ending}"

    def owner_of(self, route: Route) -> str:
        return self.owner if route.kind == "Default" else route.object


def without_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_none(item) for key, item in value.items() if item is not None}
    return [without_none(item) for item in value] if isinstance(value, list | tuple) else value


def without_https(route: Route, advice: str) -> Iterator[Objection]:
    """For a balancer that has no certificate."""
    secure = [listener.protocol == "https" for listener in route.listeners]
    if all(secure) or any(listener.redirect_hosts for listener in route.listeners):
        yield Objection(f"it is not served, since it asks for HTTPS and the balancer has none; {advice}", Effect.CLOSE)
    elif any(secure) and route.kind != "Default":
        yield Objection(f"it is served over HTTP alone; {advice}", Effect.WARN)


class CloudTarget(Target):
    @abstractmethod
    def assemble(self, assembly: Assembly) -> None: ...

    @abstractmethod
    def own_objections(self, route: Route, balancer: Balancer) -> Iterable[Objection]:
        """The names and limits of this cloud, which its provider's preview does not check."""

    def objections(self, route: Route, balancer: Balancer) -> Iterator[Objection]:
        if unknown := unknown_fields(route):
            advice = "it may be a restriction, so the route is not served; use a balancer of another target"
            yield Objection(f"the {self.name} target does not know {', '.join(unknown)}: {advice}", Effect.CLOSE)
        if route.attributes:
            advice = "only HAProxy's templates read them; if they restrict access, use source ranges"
            yield Objection(f"its custom-attrs have no effect on the {self.name} target: {advice}", Effect.WARN)
        yield from self.own_objections(route, balancer)

    def build(self, balancer: BalancerPlan) -> Built:
        assembly = Assembly(balancer)
        self.assemble(assembly)
        return Built(tuple(assembly.resources.values()), assembly.allocated)

    def review(self, balancer: BalancerPlan) -> Review:
        assembly = Assembly(balancer)
        self.assemble(assembly)
        count = len(assembly.resources)
        findings: list[Finding] = sorted(assembly.findings.found)
        return Review({"resources": count}, f"{count} {self.name} resource{'s' * (count != 1)}", tuple(findings))
