"""What a balancer's logins and limits need beside their backends' lines: a frontend, Lua, and the agent's help."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from exporter.frozen import frozen
from exporter.haproxy.backends import digest
from exporter.haproxy.gateways import is_loadable
from exporter.haproxy.login_lines import client_tests, id_of
from exporter.haproxy.memo import once_for_each, united
from exporter.haproxy.reader import ClusterRoute
from exporter.haproxy.table import Frontend
from exporter.model.features import BodyLimit, ClientCertificate, Filter, Login, RateLimit
from exporter.model.logins import Passwords
from exporter.model.pools import networks_of
from exporter.model.route import BalancerConfig
from exporter.model.values import is_address

CHECKER_SOCKET = "logins.sock"
_NEVER_REACHED = ("0.0.0.0/8", "169.254.0.0/16", "224.0.0.0/3", "::/128", "::ffff:0:0/96", "fe80::/10", "ff00::/8")
_LOOPBACK = ("127.0.0.0/8", "::1/128")


class Check(NamedTuple):
    """Something that only the agent can check a client against."""

    source: ClusterRoute
    against: Passwords | ClientCertificate


@frozen
class LoginNeeds:
    # Of "limits", "lua", "logins", "outside" and "dns". Each adds lines before the frontends.
    parts: frozenset[str] = frozenset()
    checks: Mapping[str, Check] = field(default_factory=dict)  # by id
    authorities: Mapping[str, str] = field(default_factory=dict)  # for each host that asks for a certificate, its CAs

    @property
    def files(self) -> dict[str, str]:
        bundles = {authority_file(bundle): bundle for bundle in self.authorities.values()}
        return bundles | {"haproxy.cfg.lua": _lua()}


def authority_file(bundle: str) -> str:
    return f"clients-{digest(bundle)}.pem"


def needs_of(frontends: Iterable[Frontend]) -> LoginNeeds:
    needs = [_needs_of(slice_) for frontend in frontends for slice_ in frontend.slices]
    parts = frozenset[str]().union(*(need.parts for need in needs))
    return LoginNeeds(parts, united(need.checks for need in needs), united(need.authorities for need in needs))


@once_for_each
def _needs_of(frontend: Frontend) -> LoginNeeds:
    parts: set[str] = set()
    checks = {}
    for part in frontend.parts:
        for given in part.handling.filters:
            parts.update(_parts_for(given))
            against = given.passwords if isinstance(given, Login) else given
            if isinstance(against, Passwords | ClientCertificate):
                checks[id_of(against)] = Check(part.source, against)
    bundles: dict[str, set[str]] = {}
    for key, rule in frontend.targets.items() if checks and frontend.protocol == "https" else ():
        for given in (given for part in rule.every_part for given in part.handling.filters):
            if key.host and isinstance(given, ClientCertificate) and given.ca and is_loadable(given.ca):
                bundles.setdefault(key.host, set()).add(given.ca)
    return LoginNeeds(frozenset(parts), checks, {host: "".join(sorted(own)) for host, own in bundles.items()})


def _parts_for(given: Filter) -> list[str]:
    if isinstance(given, Login) and given.service and given.service.networks:
        return ["lua", "logins", "outside", *([] if is_address(given.service.host or "") else ["dns"])]
    if isinstance(given, Login | ClientCertificate):
        return ["lua", "logins"]
    return ["lua"] if isinstance(given, BodyLimit) else ["limits"] if isinstance(given, RateLimit) else []


class LoginFrontend(NamedTuple):
    """What templates/logins.j2 is given."""

    socket: str
    checker: str | None
    forbidden: list[str]  # ranges that no login's name may lead to, whatever externalBackends allows


@lru_cache(maxsize=8)
def login_frontend(name: str, configs: tuple[BalancerConfig, ...], runtime: Path | None) -> LoginFrontend:
    first, *others = configs
    own = [text for config in (first, *others) for text in (config.address, *config.pool, *config.shared_pool)]
    is_on_loopback = first.address.startswith("127.") or first.address == "::1"
    return LoginFrontend(
        f"abns@service-exporter-logins-{digest(name, first.address, str(first.http_port))}",
        str(runtime / CHECKER_SOCKET) if runtime else None,
        client_tests([*_NEVER_REACHED, *(() if is_on_loopback else _LOOPBACK), *networks_of(own)]),
    )


class LimitLines(NamedTuple):
    """What templates/limits.j2 is given."""

    rate: RateLimit | None
    key: str
    exempt: list[str]
    most_bytes: int | None


def limits_in(filters: Iterable[Filter]) -> LimitLines:
    """A backend can count by one key only, so a canary has its main Ingress's rates if that has any."""
    filters = list(filters)
    rate = next((given for given in filters if isinstance(given, RateLimit)), None)
    most_bytes = min((given.most_bytes for given in filters if isinstance(given, BodyLimit)), default=None)
    return LimitLines(rate, id_of(rate)[:8] if rate else "", client_tests(rate.exempt) if rate else [], most_bytes)


@cache
def _lua() -> str:
    """Not through `templating`, since a plan merges routes and should not load Jinja for that."""
    return (Path(__file__).parent / "templates/logins.lua").read_text(encoding="utf-8")
