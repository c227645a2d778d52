"""The commands about what the balancers serve: `explain`, `routes`, `render`, `drain` and `undrain`."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from exporter.agent.health import fetch_health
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
    this_command,
)
from exporter.cli.plan import Request
from exporter.consul.client import ConsulClient
from exporter.controller.drain import Result
from exporter.controller.drain import drain as drain_cluster
from exporter.controller.drain import undrain as undrain_cluster
from exporter.errors import ExporterError
from exporter.haproxy.rendering import RenderOptions
from exporter.model.findings import counted, plain
from exporter.model.keys import balancer_prefix, belongs_to_cluster
from exporter.model.published import StackState
from exporter.pipeline import Run, read_and_plan
from exporter.report.diagnosis import (
    Question,
    explain_traffic,
    lacks_host,
    names_traffic,
    parse_question,
    unserved_askers,
)
from exporter.report.explain import explain_object
from exporter.report.formats import Line, print_lines
from exporter.report.routes import RouteFilter, Served, route_lines, route_rows, served_balancers
from exporter.report.tree import open_tree, published_in, stale_files, tree_files, with_index, write_tree
from exporter.stack_config import Config, find_project, load_config

_MOST_FILES = 50
_Timeout = Annotated[int, Option(metavar="SECONDS", min=0, max=3600, help="How long to wait for the agents.")]


class _RoutesFormat(StrEnum):
    table = "table"
    json = "json"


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
    address: Annotated[str | None, Option(metavar="IP", help="The address that the URL's host leads to.")] = None,
    client: Annotated[str | None, Option(metavar="IP", help="The address that the request comes from.")] = None,
    method: Annotated[str, Option(metavar="NAME", help="The request's method.")] = "GET",
    header: Annotated[list[str] | None, Option(metavar="'NAME: VALUE'", help="A header of the request.")] = None,
) -> None:
    """Say where a request goes and why it fails, or why one object is, or is not, published and served.

    For a URL, host or address it needs only Consul. In a project, it looks for an unserved host in the clusters too.

    \b
    Examples:
      service-exporter explain https://shop.example.net/cart --agent lb1.example.net:9180
      service-exporter explain 192.0.2.7:5432 --client 198.51.100.20
      service-exporter explain Ingress/shop/storefront --stack prod
      service-exporter explain Node/worker-3 --stack prod
    """
    request = Request(overrides or [], manifests or [], overlay or [], overlay_base or [], namespace, offline)
    if not names_traffic(name):
        if address or client or balancer:
            raise ExporterError("--address, --client and --balancer are for a URL, host or address, not for an object")
        print_lines(explain_object(request.run(stack), name))
        return
    question = parse_question(name, address, client, method, header or [])
    print_lines(_explain_url(question, request, stack, balancer, agents or []))


def routes(
    balancer: BalancerName = None,
    namespace: Annotated[str | None, Option("--namespace", "-n", metavar="NAME", help="Only its objects.")] = None,
    cluster: Annotated[str | None, Option(metavar="ID", help="Only what this cluster has a part in.")] = None,
    host: Annotated[str | None, Option(metavar="NAME", help="Only this host, with its wildcard, or address.")] = None,
    agents: Agents = None,
    output: Annotated[_RoutesFormat, Option("--format", "-o", help="How to print it.")] = _RoutesFormat.table,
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
    fleet = _published_fleet(stack, overrides or [], balancer, agents or [])
    rows = route_rows(fleet, RouteFilter(namespace, cluster, host))
    warnings = list(dict.fromkeys(warning for served in fleet for warning in served.merged.warnings))
    if output is _RoutesFormat.json:
        print(json.dumps({"routes": rows, "warnings": warnings}, indent=2))
        return
    nothing = "No cluster publishes any route here. If one should, check kvPrefix and the address of Consul."
    print_lines(route_lines(rows) if fleet else [(nothing, "")])
    for warning in warnings:
        print(plain(f"warning: {warning}"), file=sys.stderr)


def render(
    out: Annotated[Path, Option("--out", metavar="DIR", help="The folder of this stack's tree.")],
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    offline: Annotated[bool, Option("--offline", help="Take the old tree, not Consul, as published.")] = False,
    check: Annotated[bool, Option("--check", help="Write nothing, and exit 2 if the tree is stale.")] = False,
    strict: Annotated[bool, Option("--strict", help="Exit 1 on error findings.")] = False,
    templates: Annotated[Path | None, Option(metavar="DIR", help="HAProxy blocks, as for the agent.")] = None,
    interface: Annotated[str | None, Option(help="The VRRP interface in keepalived.conf.")] = None,
    router_id: Annotated[int, Option(min=1, max=255, help="The VRRP router id.")] = 51,
    peers: Annotated[list[str] | None, Option("--peer", metavar="ADDRESS", help="A VRRP unicast peer.")] = None,
    certificates: Annotated[Path | None, Option(metavar="DIR", help="Certificates to name, not copy.")] = None,
    validate: Annotated[bool, Option(help="With --templates, have `haproxy -c` check the result.")] = True,
) -> None:
    """Write the Consul keys, balancer files and in-cluster manifests as a tree for Git.

    \b
    Examples:
      service-exporter render --stack prod --out rendered/prod
      service-exporter render --stack prod --out rendered/prod --offline --manifests k8s/ --check
    """
    config = load_config(stack, overrides or [], manifests=manifests or [])
    if certificates and not os.path.isdir(certificates):
        raise ExporterError(f"--certificates {certificates} is not a folder; correct the path")
    tree = open_tree(out)
    published = published_in(tree) if offline else None
    # The tree remembers its clusterId and kvPrefix as a stack's outputs do.
    state = StackState(config.stack_id, tree.identity or {}, rerun=this_command())
    run = read_and_plan(config, stack=state, offline=published, namespace=namespace)
    if stops := run.plan.blocked_by("stop"):
        raise ExporterError(*(verdict.describe() for verdict in stops))
    options = RenderOptions(templates, certificates, interface, router_id, tuple(peers or ()))
    texts, warnings = tree_files(run, options, validate)
    for line in [
        *(f"{finding.severity}: {finding}" for finding in run.plan.findings),
        *(f"warning: {text}" for text in warnings),
    ]:
        print(plain(line), file=sys.stderr)

    files = with_index(texts, config.settings)
    actions = stale_files(tree, files)
    if actions and not check:
        write_tree(tree, files, actions)
    for name, action in list(actions.items())[:_MOST_FILES]:
        print(f"{action:6}  {plain(name)}")
    outcome = f"{counted(len(actions), 'file')} {'stale' if check else 'changed'}" if actions else "up to date"
    print(f"{out}: {outcome}.")
    if holds := run.plan.blocked_by("hold"):
        raise ExporterError(*(verdict.describe() for verdict in holds))
    raise typer.Exit(1 if strict and run.plan.errors else 2 if check and actions else 0)


def drain(
    stack: Stack = None,
    overrides: Overrides = None,
    timeout: _Timeout = 60,
    strict: Annotated[
        bool, Option("--strict", help="Exit 1 if a route that has no other cluster keeps going here.")
    ] = False,
) -> None:
    """Take the stack's cluster out of traffic, and wait until the agents confirm it. Needs only Consul.

    \b
    Examples:
      service-exporter drain --stack west
      service-exporter drain --set clusterId=west --strict
    """
    result = drain_cluster(load_config(stack, overrides or []), timeout)
    _print_result(result)
    if strict and result.warnings:
        raise ExporterError(f"the cluster still gets the traffic of {counted(len(result.warnings), 'object')}")


def undrain(stack: Stack = None, overrides: Overrides = None, timeout: _Timeout = 60) -> None:
    """Put a drained cluster back into traffic, and wait until the agents confirm it.

    \b
    Examples:
      service-exporter undrain --stack west
    """
    _print_result(undrain_cluster(load_config(stack, overrides or []), timeout))


def _print_result(result: Result) -> None:
    for line in result.done:
        print(plain(line))
    for warning in result.warnings:
        print(plain(f"warning: {warning}"), file=sys.stderr)
    if result.failures:
        raise ExporterError(*result.failures)


def _published_fleet(
    stack: str | None, overrides: Sequence[str], balancer: str | None, agents: Sequence[str]
) -> list[Served]:
    config = _config(stack, overrides)
    client, kv_prefix = ConsulClient(config.consul), config.settings.kv_prefix
    root = f"{kv_prefix}/balancers/"
    prefix = balancer_prefix(kv_prefix, balancer) if balancer else root
    client.get(prefix)  # An old Consul answers a list that the token may not read with an empty one, but refuses this.
    values = {entry.key: entry.value.decode(errors="replace") for entry in client.list(prefix).entries}
    if balancer and not values and client.list(root).entries:
        raise ExporterError(f"--balancer: nothing is published under {prefix}; check the name and kvPrefix")
    live = list(map(fetch_health, agents))
    fleet = served_balancers(kv_prefix, values, live)
    for agent, health in zip(agents, live, strict=True):
        # Once every stack is destroyed, Consul and the agent agree that there is nothing.
        if (fleet or health.routes) and health.balancer not in {served.balancer for served in fleet}:
            raise ExporterError(f"the agent at {agent} serves balancer {health.balancer}, which is not under {prefix}")
    return fleet


def _explain_url(
    question: Question, request: Request, stack: str | None, balancer: str | None, agents: Sequence[str]
) -> list[Line]:
    """Consul knows nothing of an Ingress that is not served. So where no rule has the host, the clusters are read."""
    is_planned = request.manifests or request.overlay or request.overlay_base or request.offline
    runs = [request.run(stack)] if is_planned else []
    fleet = _planned_fleet(runs[0], balancer) if runs else _published_fleet(stack, request.overrides, balancer, agents)
    configs = [run.config for run in runs] or _readable_stacks(request, stack)
    options = {config.settings.cluster_id: request.options(config.stack) for config in configs}
    lines = explain_traffic(question, fleet, options)
    if not runs and lacks_host(question, fleet):
        if not configs:
            lines.append(("Run this in the project to see whether an Ingress asks for the host in vain.", "yellow"))
        for config in configs:
            try:
                runs.append(request.run_with(config, None))
            except ExporterError as error:
                where = f"cluster {config.settings.cluster_id} for an Ingress with the host"
                lines.append((f"Could not look in {where}: {error.problems[0]}", "yellow"))
    return [*lines, *(line for run in runs for line in unserved_askers(question, run, options))]


def _readable_stacks(request: Request, stack: str | None) -> list[Config]:
    """The one that is meant, or else all of the project's."""
    with suppress(ExporterError):
        return [request.config(stack)]
    project, configs = None if stack else find_project(Path()), []
    for name in project.stack_names() if project else ():
        with suppress(ExporterError):
            configs.append(request.config(name))
    return configs


def _planned_fleet(run: Run, balancer: str | None) -> list[Served]:
    """As it would be after this stack's next run."""
    prefix, cluster_id = run.plan.settings.kv_prefix, run.plan.settings.cluster_id
    published = run.inputs.published.entries.items()
    others = {key: entry.value for key, entry in published if not belongs_to_cluster(prefix, cluster_id, key)}
    return [
        served for served in served_balancers(prefix, others | run.plan.values) if balancer in (None, served.balancer)
    ]


def _config(stack: str | None, overrides: Sequence[str]) -> Config:
    """Any of the project's stacks will do, if they all publish to the same place."""
    project = None if stack else find_project(Path())
    names = project.stack_names() if project else []
    # Settings are valid only with a cluster's id, although none is read.
    stacks: Sequence[str | None] = names or (stack,)
    configs = [load_config(name, ["clusterId=any", *overrides]) for name in stacks]
    if len({(config.settings.kv_prefix, *sorted(config.consul_config.items())) for config in configs}) > 1:
        raise ExporterError(f"the stacks publish to different places; pass --stack with one of {', '.join(names)}")
    return configs[0]
