"""`routes`: what the fleet serves, worked out from the balancers' keys as their agents do."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from exporter.agent.health import LiveCertificate, LiveHealth, Traffic, percent
from exporter.frozen import frozen
from exporter.haproxy.lookup import ServedBackend, ServedRule, merged_routes, served_rules
from exporter.haproxy.reader import Reader
from exporter.haproxy.table import Merged
from exporter.model.claims import socket_text
from exporter.model.codec import decode_claims
from exporter.model.features import Redirect
from exporter.model.findings import counted
from exporter.model.keys import config_key, parse_key
from exporter.model.match import gateway_names_for, wildcard_of
from exporter.model.published import is_retired, with_drains
from exporter.model.route import BalancerConfig
from exporter.model.targets import CLOUD_ADDRESS
from exporter.report.changes import address_text
from exporter.report.formats import Line

Row = dict[str, Any]  # as `--format json` prints it. Fields may be added, but never renamed or removed.
_WIDEST_COLUMN = 60
_ANSWERS = {"refuse": "refused", "redirect": "redirect to HTTPS", "redirect-to-url": "redirect"}


@frozen
class Served:
    """One balancer, or one of the separate load balancers that a cloud builds for it."""

    balancer: str
    merged: Merged
    configs: Mapping[str, BalancerConfig]  # by cluster
    live: LiveHealth | None = None

    @cached_property
    def traffic(self) -> Traffic:
        return Traffic(self.live)

    def certificate(self, host: str | None) -> LiveCertificate | None:
        return self._live_certificates.get(host or "")

    @cached_property
    def _live_certificates(self) -> dict[str, LiveCertificate]:
        return {certificate.host: certificate for certificate in self.live.tls} if self.live else {}


def served_balancers(kv_prefix: str, values: Mapping[str, str], agents: Sequence[LiveHealth] = ()) -> list[Served]:
    by_balancer: dict[str, dict[str, str]] = {}
    retired = {key for key, value in values.items() if key.endswith("/config") and is_retired(value)}
    for key, value in with_drains(kv_prefix, values).items():
        if (place := parse_key(kv_prefix, key)) and config_key(kv_prefix, place.balancer, place.cluster) not in retired:
            by_balancer.setdefault(place.balancer, {})[key] = value
    live = {agent.balancer: agent for agent in agents}
    fleet = []
    for name, keys in sorted(by_balancer.items()):
        reader = Reader(kv_prefix, name)
        configs = reader.read({key: value for key, value in keys.items() if "/routes/" not in key}).configs
        in_a_cloud = any(config.address == CLOUD_ADDRESS for config in configs.values())
        for part in _separately(kv_prefix, keys) if in_a_cloud else [keys]:
            fleet.append(Served(name, merged_routes(kv_prefix, name, part), configs, live.get(name)))
    return fleet


def _separately(kv_prefix: str, values: Mapping[str, str]) -> Iterator[dict[str, str]]:
    """Consul does not know the addresses that a cloud chose, so routes that only seem to share one are kept apart."""
    shared: dict[str, dict[str, str]] = {}
    routes: dict[tuple[str, str], dict[str, str]] = {}
    for key, value in values.items():
        place = parse_key(kv_prefix, key)
        assert place
        if place.part != "routes":
            shared.setdefault(place.cluster, {})[key] = value
        else:
            route = decode_claims(value)
            routes.setdefault((place.cluster, key if route and route.leases else ""), {})[key] = value
    return (shared.get(cluster, {}) | own for (cluster, _), own in sorted(routes.items()))


@frozen
class RouteFilter:
    namespace: str | None = None
    cluster: str | None = None
    host: str | None = None

    def keeps(self, rule: ServedRule) -> bool:
        host = (self.host or "").lower().removesuffix(".")
        is_on_gateway = any(one.gateway for backend in rule.backends[:1] for one in backend.source.route.listeners)
        names = gateway_names_for(host) if is_on_gateway else (host, wildcard_of(host))
        return (
            self.namespace in (None, *(backend.source.route.namespace for backend in rule.backends))
            and self.cluster in (None, *(backend.cluster for backend in rule.backends))
            and (not host or (rule.host is not None and rule.host in names) or rule.socket[0] == host)
        )


def route_rows(fleet: Sequence[Served], wanted: RouteFilter) -> list[Row]:
    return [_row(served, rule) for served in fleet for rule in served_rules(served.merged) if wanted.keeps(rule)]


def _row(served: Served, rule: ServedRule) -> Row:
    live = served.certificate(rule.host) if rule.protocol == "https" else None
    expires = live.expires if live else rule.certificate.expires if rule.certificate else None
    return {
        "balancer": served.balancer,
        "protocol": rule.protocol,
        "address": None if rule.socket[0] == CLOUD_ADDRESS else rule.socket[0],
        "port": rule.socket[1],
        "host": rule.host,
        "path": rule.path or None,
        "match": rule.match if rule.protocol in ("http", "https") else None,
        "partial": rule.partial,
        "when": rule.when and rule.when.model_dump(mode="json", by_alias=True, exclude_defaults=True),
        "object": rule.object,
        "action": _action(rule),
        "needs": rule.demands,
        "backends": [_backend(served, backend) for backend in served.traffic.now(rule).backends],
        "certificateExpires": expires.isoformat() if expires else None,
        "certificateProblem": live.problem if live else None,
    }


def _action(rule: ServedRule) -> str:
    if rule.blocked or rule.redirect_port:
        return "refuse" if rule.blocked else "redirect"
    return "redirect-to-url" if any(isinstance(given, Redirect) for given in rule.origin.rule.filters) else "forward"


def _backend(served: Served, backend: ServedBackend) -> Row:
    health = served.traffic.health(backend)
    return {
        "cluster": backend.cluster,
        "object": backend.source.route.object,
        "share": round(backend.share, 6),
        "drained": backend.drained,
        "canary": backend.canary,
        "service": backend.backend.service,
        "servicePort": backend.backend.service_port,
        "servers": len(backend.servers),
        "serversUp": health.up if health else None,
        "health": health.summary if health else None,
    }


def route_lines(rows: Sequence[Row]) -> list[Line]:
    if not rows:
        return [("No route is published that matches.", "")]
    # A host's row names no address, so it would be there once for each address of a balancer that is moving.
    rows = list({_cells(row): row for row in rows}.values())
    table = [("BALANCER", "ROUTE", "OBJECT", "CLUSTERS", "BACKENDS", "CERTIFICATE"), *map(_cells, rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*table, strict=True)]
    styles = ["bold", *("red" if _is_failing(row) else "" for row in rows)]
    return [
        ("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), style)
        for cells, style in zip(table, styles, strict=True)
    ]


def _cells(row: Row) -> tuple[str, ...]:
    shares = ", ".join(
        f"{backend['cluster']}{' canary' * backend['canary']} {percent(backend['share'])}"
        f"{' (drained)' * backend['drained']}"
        for backend in row["backends"]
    )
    backends = _ANSWERS.get(row["action"]) or ", ".join(_services(row))
    if row["action"] == "forward":
        backends += "".join(f"; needs {demand}" for demand in row["needs"])
    certificate = row["certificateProblem"] or (f"until {date[:10]}" if (date := row["certificateExpires"]) else "-")
    return row["balancer"], _where(row), row["object"], shares, backends, certificate


def _where(row: Row) -> str:
    address = address_text(row["address"] or CLOUD_ADDRESS)
    is_usual = (row["protocol"], row["port"]) in (("http", 80), ("https", 443))
    place = socket_text(row["host"] or address, row["port"]).removesuffix(f":{row['port']}" if is_usual else "")
    match = f" ({row['match']})" if row["match"] not in (None, "prefix") else ""
    return (
        f"{row['protocol']}://{place}{row['path'] or ''}{'*' * row['partial']}{match}{_conditions(row['when'] or {})}"
    )


def _conditions(when: Row) -> str:
    words = [f"path ~ {when['pathRegex']!r}"] if "pathRegex" in when else []
    words += [when["method"]] if "method" in when else []
    for mark, matches in (("", when.get("headers", ())), ("?", when.get("query", ()))):
        words += [f"{mark}{one['name']} {'~' if one.get('regex') else '='} {one['value']!r}" for one in matches]
    return f" if {', '.join(words)}" if words else ""


def _services(row: Row) -> Iterator[str]:
    by_service: dict[str, list[Row]] = {}
    for backend in row["backends"]:
        by_service.setdefault(f"{backend['service']}:{backend['servicePort']}", []).append(backend)
    for service, group in by_service.items():
        servers = sum(member["servers"] for member in group)
        if not group[0]["service"]:
            yield "an invalid backend"
        elif any(member["serversUp"] is not None for member in group):
            yield f"{service} ({sum(member['serversUp'] or 0 for member in group)} of {servers} up)"
        else:
            yield f"{service} ({counted(servers, 'server')})"


def _is_failing(row: Row) -> bool:
    answering = any(backend["servers"] and backend["serversUp"] != 0 for backend in row["backends"] if backend["share"])
    return bool(row["certificateProblem"]) or not (answering or row["action"].startswith("redirect"))
