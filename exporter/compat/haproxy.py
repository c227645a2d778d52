"""The released steps of rendering, on top of today's."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from exporter.model.routes import Backend, Protocol
from exporter.targets.haproxy.backend_sections import BackendSection, Watching, sections_of
from exporter.targets.haproxy.cluster_parts import ClusterPart
from exporter.targets.haproxy.frontend_sections import Surroundings, frontend_text
from exporter.targets.haproxy.maps import HEADERS, maps_of
from exporter.targets.haproxy.memo import Memo
from exporter.targets.haproxy.merge import Merger
from exporter.targets.haproxy.merged import Frontend, Merged, MergedRule, Socket
from exporter.targets.haproxy.ranges import Ranges
from exporter.targets.haproxy.reader import ClusterRoute, Documents
from exporter.targets.haproxy.servers import Server, servers_for
from exporter.targets.haproxy.template_blocks import Overrides

HOSTS_HEADER, PATHS_HEADER = HEADERS["hosts.map"], HEADERS["paths.map"]


class Shares(NamedTuple):
    sticky: bool
    weights: tuple[tuple[str, int], ...]

    def __str__(self) -> str:
        pairs = (f"{name};{weight}" for name, weight in self.weights)
        return ";".join(["by-client" if self.sticky else "random", *pairs])


def merge(documents: Documents, held: Collection[str], memo: Memo) -> Merged:
    return Merger(may_share=False).merge(documents, held)


def servers_of(source: ClusterRoute, backend: Backend) -> list[Server]:
    route = source.route.model_copy(update={"backends": {"only": backend}})
    return servers_for([ClusterPart(replace(source, route=route), "only", "tcp")], None)


def backend_section(part: ClusterPart, overrides: Overrides | None) -> BackendSection:
    return sections_of((replace(part, refused=overrides is None),), None, overrides or Overrides({}), Watching())[0]


def shares_of(target: MergedRule, sections: Mapping[ClusterPart, BackendSection]) -> Shares:
    parts = [replace(part, refused=not sections[part].servers) for part in target.parts]
    weights = replace(target, parts=parts).weights
    named = tuple((part.name, weight) for part, weight in weights.items())
    return Shares(any(part.wanted.affinity for part in weights), named)


def map_entries(frontend: Frontend, shares: list[Shares]) -> tuple[dict[str, str], dict[str, str]]:
    maps = maps_of([frontend], {})
    return maps["hosts.map"], maps["paths.map"]


def frontend_section(
    name: str,
    socket: Socket,
    protocol: Protocol,
    source_ranges: tuple[str, ...],
    only: Shares | None,
    width: int,
    strict_sni: bool,
    owner: ClusterRoute | None,
    overrides: Overrides | None,
) -> tuple[str, frozenset[str]]:
    return frontend_text(
        Frontend(socket, protocol),
        owner,
        overrides or Overrides({}),
        Surroundings(width, True, strict_sni, Watching()),
        (Ranges("", source_ranges, ()),) if source_ranges else (),
        only.weights[0][0] if only and width == 1 else None,
    )
