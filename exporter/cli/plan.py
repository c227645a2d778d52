"""`plan` and `explain`."""

import json
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from exporter.cli.options import (
    Agents,
    BalancerName,
    Manifests,
    Namespace,
    Offline,
    OverlayBases,
    Overlays,
    Overrides,
    Stack,
)
from exporter.errors import ExporterError

if TYPE_CHECKING:
    from exporter.pipeline import Run


class Format(StrEnum):
    table = "table"
    markdown = "markdown"
    json = "json"


def plan(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    overlay: Overlays = None,
    overlay_base: OverlayBases = None,
    namespace: Namespace = "default",
    offline: Offline = False,
    output: Annotated[Format, typer.Option("--format", "-o", help="How to print it.")] = Format.table,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on errors; with an overlay, on new ones.")] = False,
    detailed: Annotated[bool, typer.Option("--detailed-exitcode", help="Exit 2 if there are changes.")] = False,
    every_stack: Annotated[bool, typer.Option("--all", help="Plan every stack of the project.")] = False,
) -> None:
    """Show what `pulumi up` would change. Reads only, and needs no Pulumi CLI.

    \b
    Examples:
      service-exporter plan --set clusterId=prod --offline
      service-exporter plan --stack prod --overlay k8s/ --format markdown --strict
      helm template web ./chart | service-exporter plan -s prod --overlay - -n shop
      service-exporter plan --all
    """
    from exporter.cli.request import Request
    from exporter.report.summary import exit_code

    request = Request(overrides or [], manifests or [], overlay or [], overlay_base or [], namespace, offline)
    if every_stack:
        from exporter.cli.all_stacks import plan_fleet

        if stack:
            raise ExporterError("--all plans every stack; leave out --stack")
        raise typer.Exit(plan_fleet(request, output, strict, detailed))
    run = request.run(stack)
    _show(run, output)
    raise typer.Exit(exit_code(run, strict, detailed))


def explain(
    name: Annotated[
        str, typer.Argument(metavar="WHAT", help="A URL, host or address, [Kind/]namespace/name or Node/name.")
    ],
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    overlay: Overlays = None,
    overlay_base: OverlayBases = None,
    namespace: Namespace = "default",
    offline: Offline = False,
    agents: Agents = None,
    balancer: BalancerName = None,
    address: Annotated[str | None, typer.Option(metavar="IP", help="The address that the URL's host leads to.")] = None,
    client: Annotated[str | None, typer.Option(metavar="IP", help="The address that the request comes from.")] = None,
) -> None:
    """Say where a request goes and why it fails, or why one object is, or is not, published and served.

    For a URL, host or address it reads only Consul, and needs no project.

    \b
    Examples:
      service-exporter explain https://shop.example.net/cart --agent lb1.example.net:9180
      service-exporter explain 192.0.2.7:5432 --client 198.51.100.20
      service-exporter explain Ingress/shop/storefront --stack prod
      service-exporter explain Node/worker-3 --stack prod
    """
    from exporter.cli.fleet_reading import planned_fleet, published_fleet
    from exporter.cli.request import Request
    from exporter.report import explain as report
    from exporter.report.diagnosis import explain_traffic
    from exporter.report.questions import names_traffic, parse_question
    from exporter.report.table import print_lines

    request = Request(overrides or [], manifests or [], overlay or [], overlay_base or [], namespace, offline)
    if not names_traffic(name):
        if address or client or balancer:
            raise ExporterError("--address, --client and --balancer are for a URL, host or address, not for an object")
        print_lines(report.explain(request.run(stack), name))
        return
    question = parse_question(name, address, client)
    if manifests or overlay or overlay_base or offline:
        fleet = planned_fleet(request, stack, balancer)
    else:
        fleet = published_fleet(stack, overrides or [], balancer, agents or [])
    print_lines(explain_traffic(question, fleet))


def _show(run: "Run", output: Format) -> None:
    if output is Format.json:
        from exporter.report.as_json import plan_json

        print(json.dumps(plan_json(run), indent=2))
    elif output is Format.markdown:
        from exporter.report.markdown import plan_markdown

        print(plan_markdown(run), end="")
    else:
        from exporter.report.table import print_table

        print_table(run)
