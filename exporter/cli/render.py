"""`render`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, this_command
from exporter.errors import ExporterError

_MOST_FILES = 50


def render(
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder of this stack's tree.")],
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    offline: Annotated[bool, typer.Option("--offline", help="Take the old tree, not Consul, as published.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Write nothing, and exit 2 if the tree is stale.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on error findings.")] = False,
    templates: Annotated[Path | None, typer.Option(metavar="DIR", help="HAProxy blocks, as for the agent.")] = None,
    interface: Annotated[str | None, typer.Option(help="The VRRP interface in keepalived.conf.")] = None,
    router_id: Annotated[int, typer.Option(min=1, max=255, help="The VRRP router id.")] = 51,
    peers: Annotated[list[str] | None, typer.Option("--peer", metavar="ADDRESS", help="A VRRP unicast peer.")] = None,
    certificates: Annotated[Path | None, typer.Option(metavar="DIR", help="Certificates to name, not copy.")] = None,
    validate: Annotated[bool, typer.Option(help="With --templates, have `haproxy -c` check the result.")] = True,
) -> None:
    """Write the Consul keys, balancer files and in-cluster manifests as a tree for Git.

    \b
    Examples:
      service-exporter render --stack prod --out rendered/prod
      service-exporter render --stack prod --out rendered/prod --offline --manifests k8s/ --check
    """
    from exporter.config.load import load_config
    from exporter.model.published import StackState
    from exporter.pipeline import read_and_plan
    from exporter.report.wording import counted, plain
    from exporter.targets.haproxy.rendering import RenderOptions
    from exporter.tree import folder
    from exporter.tree.layout import tree_files

    config = load_config(stack, overrides or [], manifests=manifests or [])
    if certificates and not os.path.isdir(certificates):
        raise ExporterError(f"--certificates {certificates} is not a folder; correct the path")
    tree = folder.open_tree(out)
    published = folder.published_in(tree) if offline else None
    # The tree remembers its clusterId and kvPrefix as a stack's outputs do.
    state = StackState(config.stack_id, tree.identity or {}, rerun=this_command())
    run = read_and_plan(config, stack=state, offline=published, namespace=namespace)
    if stops := run.plan.blocked_by("stop"):
        raise ExporterError(*(verdict.describe() for verdict in stops))
    options = RenderOptions(templates, certificates, interface, router_id, tuple(peers or ()))
    texts, warnings = tree_files(run, options, validate)
    for line in [*(f"{each.severity}: {each}" for each in run.plan.findings), *(f"warning: {w}" for w in warnings)]:
        print(plain(line), file=sys.stderr)

    files = folder.with_index(texts, config.settings)
    actions = folder.stale_files(tree, files)
    if actions and not check:
        folder.write_tree(tree, files, actions)
    for name, action in list(actions.items())[:_MOST_FILES]:
        print(f"{action:6}  {plain(name)}")
    outcome = f"{counted(len(actions), 'file')} {'stale' if check else 'changed'}" if actions else "up to date"
    print(f"{out}: {outcome}.")
    if holds := run.plan.blocked_by("hold"):
        raise ExporterError(*(verdict.describe() for verdict in holds))
    raise typer.Exit(1 if strict and run.plan.errors else 2 if check and actions else 0)
