"""The `routes` command."""

import json
import sys
from enum import StrEnum
from typing import Annotated

from typer import Option

from exporter.cli.options import Agents, BalancerName, Overrides, Stack


class RoutesFormat(StrEnum):
    table = "table"
    json = "json"


def routes(
    balancer: BalancerName = None,
    namespace: Annotated[str | None, Option("--namespace", "-n", metavar="NAME", help="Only its objects.")] = None,
    cluster: Annotated[str | None, Option(metavar="ID", help="Only what this cluster has a part in.")] = None,
    host: Annotated[str | None, Option(metavar="NAME", help="Only this host, with its wildcard, or address.")] = None,
    agents: Agents = None,
    output: Annotated[RoutesFormat, Option("--format", "-o", help="How to print it.")] = RoutesFormat.table,
    stack: Stack = None,
    overrides: Overrides = None,
) -> None:
    """List what every cluster serves. Reads only Consul, and needs no project.

    \b
    Examples:
      service-exporter routes
      service-exporter routes --namespace shop --agent lb1.example.net:9180
      service-exporter routes --set consul:address=consul.example.net:8500 --format json
    """
    from exporter.cli.fleet_reading import published_fleet
    from exporter.report.route_table import RouteFilter, route_lines, route_rows
    from exporter.report.table import print_lines
    from exporter.report.wording import plain

    fleet = published_fleet(stack, overrides or [], balancer, agents or [])
    rows = route_rows(fleet, RouteFilter(namespace, cluster, host))
    warnings = list(dict.fromkeys(warning for each in fleet for warning in each.merged.warnings))
    if output is RoutesFormat.json:
        print(json.dumps({"routes": rows, "warnings": warnings}, indent=2))
        return
    print_lines(route_lines(rows))
    for warning in warnings:
        print(plain(f"warning: {warning}"), file=sys.stderr)
