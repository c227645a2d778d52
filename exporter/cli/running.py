"""The commands that change what is served: `sync`, `watch`, `prune`, `agent`, `drain` and `undrain`."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from exporter.cli.options import Manifests, Namespace, Overrides, Stack, this_command
from exporter.errors import ExporterError
from exporter.model.findings import counted, plain

_DAY_SECONDS = 86_400

_WriteThrough = Annotated[
    bool,
    Option("--write-through", help="Write new and changed keys to Consul at once. Pulumi records them afterwards."),
]

# No live key can look unclaimed because of these.
_HARMLESS = {
    f"exporter:{name}" for name in ("clusterId", "kvPrefix", "approve", "maxDeletePercent", "apiTimeoutSeconds")
}


def sync(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    metrics_file: Annotated[
        Path | None, Option(metavar="PATH", help="Write Prometheus metrics here, also when the run fails.")
    ] = None,
    write_through: _WriteThrough = False,
) -> None:
    """Do what `pulumi up` would, for only what has changed. With nothing to do, start no update.

    \b
    Examples:
      service-exporter sync --stack prod
      service-exporter sync --stack prod --metrics-file /var/lib/node-exporter/prod.prom
    """
    from exporter.controller.sync import run_sync

    _log_to_stdout("%(message)s")
    run_sync(stack, overrides or [], manifests or [], namespace, metrics_file, this_command(), write_through)


def watch(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    namespace: Namespace = "default",
    listen: Annotated[str, Option(metavar="HOST:PORT", help="For the probes and /metrics.")] = "127.0.0.1:9181",
    resync: Annotated[
        int,
        Option(metavar="SECONDS", min=1, max=_DAY_SECONDS, help="How often to read everything anew, past the caches."),
    ] = 300,
    deletion_window: Annotated[
        int,
        Option(
            metavar="SECONDS",
            min=0,
            max=_DAY_SECONDS * 30,
            help="How long a deletion counts towards the guard. 0: only its own run.",
        ),
    ] = 600,
    _write_through: Annotated[bool, Option("--write-through", hidden=True)] = False,  # It always does.
) -> None:
    """Publish each change of the cluster at once. Replicas elect one leader.

    \b
    Examples:
      service-exporter watch --stack prod
      service-exporter watch --stack prod --listen 0.0.0.0:9181 --deletion-window 1800
    """
    from exporter.controller.engine import choose_stack
    from exporter.controller.watch import Watcher, WatchOptions
    from exporter.probes import parse_listen

    _log_to_stdout("%(asctime)s %(levelname)s %(message)s")
    # It warns whenever there are more watches than pooled connections.
    logging.getLogger("urllib3.connectionpool").setLevel(logging.ERROR)
    options = WatchOptions(parse_listen(listen), resync, deletion_window, namespace)
    Watcher(choose_stack(stack, overrides or [], manifests or []), options).run()


def _log_to_stdout(layout: str) -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter(layout))
    logger = logging.getLogger("exporter")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def prune(
    stack: Stack = None,
    overrides: Overrides = None,
    manifests: Manifests = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove what is listed.")] = False,
    retire: Annotated[
        bool, typer.Option("--retire", help="Remove all of a dead cluster's keys, once approved. Needs only Consul.")
    ] = False,
) -> None:
    """List this cluster's keys that nothing claims. With --yes, remove them.

    A leftover was written by something else, such as kube-service-exporter. An orphan is ours, and its object is gone.

    \b
    Examples:
      service-exporter prune --stack prod
      service-exporter prune --stack prod --yes
      service-exporter prune --retire --set clusterId=old-prod
    """
    from exporter.controller import leftovers
    from exporter.model.published import StackState
    from exporter.stack_config import load_config, with_overrides

    config = load_config(stack, overrides or [], manifests=manifests or [])
    command = this_command() if retire else this_command("--yes")
    state = StackState(config.stack_id, rerun=command)
    given = {*with_overrides({}, overrides or []), *(["exporter:manifests"] if manifests else [])}
    adjusted = sorted(name for name in given if name.startswith("exporter:") and name not in _HARMLESS)
    pruning = leftovers.find_all(config, state) if retire else leftovers.find_unclaimed(config, state, adjusted)
    for label, name in pruning.rows:
        print(f"{label:8}  {plain(name)}")
    if pruning.verdicts and (pruning.rows or any(verdict.action == "stop" for verdict in pruning.verdicts)):
        texts = [verdict.describe() for verdict in pruning.verdicts]
        if yes or any(verdict.action == "stop" for verdict in pruning.verdicts):
            raise ExporterError(*texts)
        print("\n".join(plain(line) for text in texts for line in text.split("\n")))
    if not pruning.rows:
        print(pruning.note)
    elif not (yes or retire):
        print(f"Nothing was removed. To remove {counted(len(pruning.rows), 'item')}: {command}")
    elif changed := leftovers.remove(pruning, config):
        raise ExporterError(*(f"{key} changed after it was listed, so it stays; run prune again" for key in changed))
    else:
        print(f"Removed {counted(len(pruning.rows), 'item')}.")


def agent(
    balancer: Annotated[str | None, Option(metavar="NAME", help="The balancer that this host serves.")] = None,
    kv_prefix: Annotated[str | None, Option(metavar="PATH", help="The stacks' kvPrefix.")] = None,
    consul_address: Annotated[str | None, Option(metavar="URL", help="Instead of CONSUL_HTTP_ADDR.")] = None,
    datacenter: Annotated[
        str | None, Option(metavar="NAME", envvar="CONSUL_DATACENTER", help="Consul's datacenter.")
    ] = None,
    folder: Annotated[
        Path | None, Option("--dir", help="For the files and the last good routes. Default: under ~/.local/state.")
    ] = None,
    listen: Annotated[str, Option(metavar="HOST:PORT", help="For the status page and the metrics.")] = "127.0.0.1:9180",
    certificates: Annotated[Path | None, Option(help="A folder of certificates and keys for HTTPS.")] = None,
    templates: Annotated[Path | None, Option(help="A folder of *.j2 files with your own HAProxy lines.")] = None,
    interface: Annotated[str | None, Option(metavar="NAME", help="Hold the addresses here, with keepalived.")] = None,
    router_id: Annotated[int, Option(help="The VRRP router id, the same on all of a balancer's hosts.")] = 51,
    peer: Annotated[
        list[str] | None, Option(metavar="ADDRESS", help="A VRRP peer, repeated for each. Default: multicast.")
    ] = None,
    priority: Annotated[int, Option(help="The VRRP priority. The highest wins an election.")] = 100,
    bgp_asn: Annotated[
        str | None, Option(metavar="N", help="Announce the addresses with BIRD, as this AS, in place of --interface.")
    ] = None,
    bgp_peer: Annotated[
        list[str] | None, Option(metavar="ADDRESS,ASN", help="A router to announce them to, repeated for each.")
    ] = None,
    bgp_password_file: Annotated[Path | None, Option(metavar="FILE", help="Holds the BGP sessions' password.")] = None,
    bfd: Annotated[bool, Option("--bfd", help="Let the routers notice a dead host within a second.")] = False,
    reload_command: Annotated[
        str | None, Option(metavar="COMMAND", help="Run this after each change, instead of running the programs.")
    ] = None,
    grace: Annotated[
        int, Option(metavar="SECONDS", min=0, help="How long a cluster that vanishes from Consul is still served.")
    ] = 600,
    once: Annotated[bool, Option("--once", help="Write and validate the files, run any reload command, exit.")] = False,
    stack: Stack = None,
    overrides: Overrides = None,
    private_key: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Opens the certificates of Secrets. Repeat it, or give a folder, to rotate keys."),
    ] = None,
    access_log: Annotated[
        Path | None, Option(metavar="FILE", help="Append a JSON line for each request here. - is standard output.")
    ] = None,
    max_old_processes: Annotated[
        int, Option(metavar="COUNT", min=1, help="How many earlier forms of one route may keep connections.")
    ] = 8,
    close_after: Annotated[
        int, Option(metavar="SECONDS", min=0, help="How long a client that has lost access keeps its connections.")
    ] = 30,
    public_status: Annotated[
        bool, Option("--public-status", help="Show the status page, which names every route, off loopback too.")
    ] = False,
) -> None:
    """Serve one balancer on this host: follow Consul, and run HAProxy, keepalived or BIRD, and nginx for UDP.

    It needs no project. With --stack or --set, the settings supply kvPrefix, Consul and a sole balancer's name.

    \b
    Examples:
      service-exporter agent --balancer edge --dir /var/lib/service-exporter
      service-exporter agent --balancer edge --interface eth0 --private-key /etc/service-exporter/edge.key
      service-exporter agent --balancer edge --bgp-asn 64501 --bgp-peer 192.0.2.1,64500 --bfd
    """
    from exporter.agent.bgp import bgp_options
    from exporter.agent.loop import AgentOptions, run_agent
    from exporter.consul.client import resolve_consul
    from exporter.haproxy.rendering import RenderOptions
    from exporter.model.setting_types import suggestion
    from exporter.stack_config import config_from, load_config

    # The agent serves every cluster, but settings are valid only with an id.
    if stack or overrides:
        config = load_config(stack, ["clusterId=agent", *(overrides or [])])
    else:
        config = config_from({"exporter:clusterId": "agent"}, Path(), None, None)
    known = config.settings.balancers
    if balancer is None and len(known) != 1:
        raise ExporterError(f"pass --balancer with {' or '.join(known) or 'a name from exporter:balancers'}")
    name = next(iter(known)) if balancer is None else balancer
    if known and name not in config.settings.classes:
        raise ExporterError(f"--balancer: no balancer is named {name!r}{suggestion(name, known)}")
    prefix = config.settings.kv_prefix if kv_prefix is None else kv_prefix
    _check_names(name, prefix)
    given = {"address": consul_address, "datacenter": datacenter}
    consul = dict(config.consul_config) | {key: value for key, value in given.items() if value}

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    logging.getLogger("exporter").setLevel(logging.INFO)
    options = AgentOptions(
        balancer=name,
        kv_prefix=prefix,
        connect=lambda: resolve_consul(consul, os.environ, config.directory),
        render=RenderOptions(templates, certificates, interface, router_id, tuple(peer or ()), priority),
        folder=folder,
        listen=listen,
        reload_command=reload_command,
        grace=grace,
        once=once,
        private_keys=tuple(private_key or ()),
        access_log=access_log,
        max_old_processes=max_old_processes,
        close_after=close_after,
        public_status=public_status,
        bgp=bgp_options(bgp_asn, bgp_peer or (), bgp_password_file, bfd),
    )
    run_agent(options)


def _check_names(balancer: str, kv_prefix: str) -> None:
    from exporter.model.keys import key_problem

    if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", balancer):
        raise ExporterError(f"--balancer: cannot use {balancer!r}; give a name from the stacks' exporter:balancers")
    if problem := key_problem(kv_prefix):
        raise ExporterError(f"--kv-prefix: cannot use {kv_prefix!r}: {problem}; give the stacks' exporter:kvPrefix")


if TYPE_CHECKING:
    from exporter.controller.drain import Result

_Timeout = Annotated[int, Option(metavar="SECONDS", min=0, max=3600, help="How long to wait for the agents.")]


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
    from exporter.controller.drain import drain
    from exporter.stack_config import load_config

    result = drain(load_config(stack, overrides or []), timeout)
    _print(result)
    if strict and result.warnings:
        raise ExporterError(f"the cluster still gets the traffic of {counted(len(result.warnings), 'object')}")


def undrain(stack: Stack = None, overrides: Overrides = None, timeout: _Timeout = 60) -> None:
    """Put a drained cluster back into traffic, and wait until the agents confirm it.

    \b
    Examples:
      service-exporter undrain --stack west
    """
    from exporter.controller.drain import undrain
    from exporter.stack_config import load_config

    _print(undrain(load_config(stack, overrides or []), timeout))


def _print(result: "Result") -> None:
    for line in result.done:
        print(plain(line))
    for warning in result.warnings:
        print(plain(f"warning: {warning}"), file=sys.stderr)
    if result.failures:
        raise ExporterError(*result.failures)
