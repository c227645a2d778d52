"""The registry of sources."""

from collections.abc import Iterator
from typing import Any

from exporter.model.kinds import KINDS
from exporter.model.objects import Namespaced, Snapshot
from exporter.model.settings import Settings
from exporter.sources.classes import Choice
from exporter.sources.config_map import ConfigMapSource
from exporter.sources.ingress import IngressSource
from exporter.sources.interface import Source
from exporter.sources.service import ServiceSource

SOURCES: dict[str, Source[Any]] = {}  # by kind


def register_source(source: Source[Any]) -> None:
    KINDS[source.kind.name] = source.kind
    SOURCES[source.kind.name] = source


for _built_in in (ServiceSource(), IngressSource(), ConfigMapSource()):
    register_source(_built_in)


def claimable(settings: Settings, snapshot: Snapshot) -> Iterator[Namespaced]:
    """The objects that a balancer might claim, the oldest first."""
    return iter(sorted(claimable_in_any_order(settings, snapshot), key=lambda each: each.seniority))


def claimable_in_any_order(settings: Settings, snapshot: Snapshot) -> list[Namespaced]:
    return [
        each
        for each in (snapshot.objects if settings.balancers else ())
        if isinstance(each, Namespaced) and each.kind in SOURCES and settings.covers(each.namespace)
        if not SOURCES[each.kind].ignores(each, settings)
    ]


def choose(target: Namespaced, settings: Settings) -> Choice:
    return SOURCES[target.kind].choose(target, settings)
