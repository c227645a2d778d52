"""Every rule that a balancer serves, with its clusters, shares and servers, for people to read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from exporter.model.claims import socket_text
from exporter.model.routes import Backend, Certificate, Protocol
from exporter.targets.haproxy.cluster_parts import ClusterPart
from exporter.targets.haproxy.merge import Merger
from exporter.targets.haproxy.merged import Frontend, Merged, MergedRule, Socket
from exporter.targets.haproxy.reader import ClusterRoute, Reader
from exporter.targets.haproxy.servers import Server, servers_for


@dataclass(frozen=True)
class ServedBackend:
    """One cluster's backend for a rule, or its canary."""

    name: str  # HAProxy's. An agent whose templates tell Ingresses apart uses another for a `shared:` backend.
    source: ClusterRoute
    backend: Backend
    share: float  # from 0 to 1, while every backend is healthy
    canary: bool
    held: bool
    part: ClusterPart = field(repr=False)
    merged: Merged = field(repr=False, compare=False)

    @property
    def cluster(self) -> str:
        return self.source.cluster

    @property
    def drained(self) -> bool:
        return not self.source.config.weight

    @cached_property
    def servers(self) -> list[Server]:
        return servers_for(self.merged.backends[self.name], self.merged.node_limit)

    def admits(self, client: str) -> bool:
        return all(ranges.admits(client) for ranges in self.part.handling.ranges)


@dataclass(frozen=True)
class ServedRule:
    protocol: Protocol
    socket: Socket
    host: str | None  # None: any
    match: str  # exact, prefix, default, fallback or passthrough. A TCP or UDP port's one rule is a fallback.
    path: str  # of an exact or prefix rule, else empty
    object: str
    backends: tuple[ServedBackend, ...]
    blocked: bool
    redirect_port: int | None  # it redirects to HTTPS there
    certificate: Certificate | None  # from a Secret. Without one, a TLS host depends on the certificate folder.

    def __str__(self) -> str:
        if self.protocol in ("tcp", "udp"):
            return f"{self.protocol}://{socket_text(*self.socket)}"
        host = self.host or "any host"
        return {
            "exact": f"the exact path {self.path} of {host}",
            "prefix": f"the prefix {self.path} of {host}",
            "default": f"the default backend of {host}",
            "fallback": "the balancer's default backend",
            "passthrough": f"TLS passthrough for {host}",
        }[self.match]


def merged_routes(kv_prefix: str, name: str, values: Mapping[str, str], held: Collection[str] = ()) -> Merged:
    """`values` maps Consul keys to values, for every cluster. A running agent has the result in `Rendered.merged`."""
    documents = Reader(kv_prefix, name).read(values)
    merged = Merger().merge(documents, held)
    return replace(merged, warnings=[*documents.warnings, *merged.warnings])


def served_rules(merged: Merged) -> list[ServedRule]:
    """Sorted by address, port, host and path."""
    return [
        served_rule(merged, frontend, frontend.targets[key]) for frontend in merged.frontends for key in frontend.keys
    ]


def served_rule(merged: Merged, frontend: Frontend, rule: MergedRule) -> ServedRule:
    total = sum(rule.shares.values())
    backends = tuple(
        ServedBackend(
            name=part.name,
            source=part.source,
            backend=part.wanted,
            share=rule.shares.get(part, 0) / total,
            canary=part not in rule.parts,
            held=part.held,
            part=part,
            merged=merged,
        )
        for part in rule.every_part
    )
    host, match, path = rule.key
    owners = frontend.tls_hosts.get(host or "", []) if match != "passthrough" else []
    certificates = (
        source.certificates.get(host or "") for source in owners if source.route.namespace == owners[0].route.namespace
    )
    return ServedRule(
        protocol=frontend.protocol,
        socket=frontend.socket,
        host=host,
        match=match,
        path=path or ("/" if match == "prefix" else ""),
        object=rule.parts[0].source.route.object,
        backends=backends,
        blocked=rule.blocked,
        redirect_port=rule.redirect_port,
        certificate=next(filter(None, certificates), None),
    )
