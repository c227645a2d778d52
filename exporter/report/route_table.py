"""`routes`: one row for each rule that the fleet serves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from exporter.model.claims import socket_text
from exporter.model.targets import CLOUD_ADDRESS
from exporter.report.differences import address_text
from exporter.report.served import Served
from exporter.report.table import Line
from exporter.report.wording import counted
from exporter.targets.haproxy.listing import ServedBackend, ServedRule, served_rules
from exporter.targets.haproxy.merged import wildcard_of

Row = dict[str, Any]  # as `--format json` prints it. Fields may be added, but never renamed or removed.
_WIDEST_COLUMN = 60


@dataclass(frozen=True)
class RouteFilter:
    namespace: str | None = None
    cluster: str | None = None
    host: str | None = None

    def keeps(self, rule: ServedRule) -> bool:
        host = (self.host or "").lower().removesuffix(".")
        return (
            self.namespace in (None, *(each.source.route.namespace for each in rule.backends))
            and self.cluster in (None, *(each.cluster for each in rule.backends))
            and (not host or rule.host in (host, wildcard_of(host)) or rule.socket[0] == host)
        )


def route_rows(fleet: Sequence[Served], wanted: RouteFilter) -> list[Row]:
    return [_row(each, rule) for each in fleet for rule in served_rules(each.merged) if wanted.keeps(rule)]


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
        "object": rule.object,
        "action": "refuse" if rule.blocked else "redirect" if rule.redirect_port else "forward",
        "backends": [_backend(served, each) for each in rule.backends],
        "certificateExpires": expires.isoformat() if expires else None,
        "certificateProblem": live.problem if live else None,
    }


def _backend(served: Served, backend: ServedBackend) -> Row:
    health = served.health(backend)
    return {
        "cluster": backend.cluster,
        "object": backend.source.route.object,
        "share": round(backend.share, 4),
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
    table = [("BALANCER", "ROUTE", "OBJECT", "CLUSTERS", "BACKENDS", "CERTIFICATE"), *map(_cells, rows)]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*table, strict=True)]
    styles = ["bold", *("red" if _is_failing(row) else "" for row in rows)]
    return [
        ("  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True)).rstrip(), style)
        for cells, style in zip(table, styles, strict=True)
    ]


def _cells(row: Row) -> tuple[str, ...]:
    shares = ", ".join(
        f"{each['cluster']}{' canary' * each['canary']} {each['share']:.0%}{' (drained)' * each['drained']}"
        for each in row["backends"]
    )
    backends = {"refuse": "refused", "redirect": "redirect to HTTPS"}.get(row["action"]) or ", ".join(_services(row))
    certificate = row["certificateProblem"] or (f"until {date[:10]}" if (date := row["certificateExpires"]) else "-")
    return row["balancer"], _where(row), row["object"], shares, backends, certificate


def _where(row: Row) -> str:
    address = address_text(row["address"] or CLOUD_ADDRESS)
    is_usual = (row["protocol"], row["port"]) in (("http", 80), ("https", 443))
    place = socket_text(row["host"] or address, row["port"]).removesuffix(f":{row['port']}" if is_usual else "")
    match = f" ({row['match']})" if row["match"] not in (None, "prefix") else ""
    return f"{row['protocol']}://{place}{row['path'] or ''}{match}"


def _services(row: Row) -> Iterator[str]:
    by_service: dict[str, list[Row]] = {}
    for each in row["backends"]:
        by_service.setdefault(f"{each['service']}:{each['servicePort']}", []).append(each)
    for service, found in by_service.items():
        servers = sum(each["servers"] for each in found)
        if any(each["serversUp"] is not None for each in found):
            yield f"{service} ({sum(each['serversUp'] or 0 for each in found)} of {servers} up)"
        else:
            yield f"{service} ({counted(servers, 'server')})"


def _is_failing(row: Row) -> bool:
    answering = any(each["servers"] and each["serversUp"] != 0 for each in row["backends"] if each["share"])
    return bool(row["certificateProblem"]) or not (answering or row["action"] == "redirect")
