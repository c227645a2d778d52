"""The rules of an HTTP port, host by host and in the order in which they win."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from exporter.model.routes import Match
from exporter.targets.cloud.assembly import Assembly
from exporter.targets.cloud.cloud_sites import Branch, Entrance

_Place = tuple[str | None, str, Match]


@dataclass
class PathTable:
    paths: list[Branch] = field(default_factory=list)  # the first that matches wins
    rest: Branch | None = None  # takes every other path. None: nothing does.


@dataclass(frozen=True)
class HostTables:
    """A request uses one table: its host's, else its wildcard's, else that of `None`, which is always there."""

    tables: Mapping[str | None, PathTable]
    canaries: Mapping[_Place, Branch]

    def canary_of(self, branch: Branch) -> Branch | None:
        canary = self.canaries.get(_place(branch))
        return canary if canary and canary.route.namespace == branch.route.namespace else None


def wildcard_of(host: str) -> str:
    return "*." + host.partition(".")[2]


def covers(wide: Branch, narrow: Branch) -> bool:
    """Whether the prefix of `wide` also matches the path of `narrow`."""
    return wide.rule.match == "prefix" and f"{narrow.rule.path}/".startswith(f"{wide.rule.path}/")


def host_tables(entrance: Entrance, assembly: Assembly) -> HostTables:
    rules: dict[_Place, Branch] = {}
    canaries: dict[_Place, Branch] = {}
    for branch in entrance.branches:
        (rules if branch.rule.canary is None else canaries).setdefault(_place(branch), branch)
    fallback = next((each for each in rules.values() if each.rule.match == "fallback"), None)
    by_host: dict[str | None, list[Branch]] = {None: []}
    for branch in rules.values():
        if branch.rule.match != "fallback":
            by_host.setdefault(branch.rule.host, []).append(branch)
    tables = {host: _table(_with_inherited(host, by_host), fallback) for host in sorted(by_host, key=_specific_first)}
    for table in tables.values():
        _warn_of_ways_around(table, assembly)
    return HostTables(tables, canaries)


def _place(branch: Branch) -> _Place:
    return branch.rule.host, branch.rule.path, branch.rule.match


def _specific_first(host: str | None) -> tuple[bool, bool, int, str]:
    wild = bool(host and host.startswith("*"))
    return host is None, wild, -(host or "").count(".") * wild, host or ""


def _with_inherited(host: str | None, by_host: Mapping[str | None, list[Branch]]) -> list[Branch]:
    """A host that is only there for a certificate's challenge goes on being served as it was."""
    own = by_host[host]
    if host is None or not all(each.answers_challenges for each in own):
        return own
    taken = {_place(each)[1:] for each in own}
    wider = by_host.get(wildcard_of(host), by_host[None])
    return own + [each for each in wider if _place(each)[1:] not in taken]


def _table(branches: Iterable[Branch], fallback: Branch | None) -> PathTable:
    table, root, default = PathTable(), None, None
    for branch in sorted(branches, key=lambda each: (each.rule.match != "exact", -len(each.rule.path), each.rule.path)):
        if branch.rule.match == "default":
            default = branch
        elif branch.rule.match == "prefix" and branch.rule.path == "/":
            root = branch
        else:
            table.paths.append(branch)
    table.rest = root or default or fallback
    return table


def _warn_of_ways_around(table: PathTable, assembly: Assembly) -> None:
    """HAProxy compares paths as a server would read them. A cloud's balancer may compare them as they are spelt."""
    for narrow in (each for each in table.paths if each.rule.blocked or each.limits_clients):
        for wide in [*(each for each in table.paths if covers(each, narrow)), *filter(None, [table.rest])]:
            if wide.backend.service == narrow.backend.service and not (wide.rule.blocked or wide.limits_clients):
                assembly.findings.warn(
                    narrow.route.object,
                    f"its path {narrow.rule.path} is restricted, but {wide.route.object} serves the same Service at "
                    f"{wide.rule.path}, and on balancer {assembly.plan.name} another spelling, such as "
                    f"/{narrow.rule.path}, may take that way; restrict both, or use a Service for each",
                )
