"""The commands for a balancer's hosts: `agent` and `keygen`."""

import logging
import os
import re
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from exporter.agent.bgp import bgp_options
from exporter.agent.loop import AgentOptions, run_agent
from exporter.cli.options import Overrides, Stack
from exporter.consul.client import resolve_consul
from exporter.errors import ExporterError
from exporter.haproxy.rendering import RenderOptions
from exporter.model.keys import key_problem
from exporter.model.setting_types import suggestion
from exporter.sealing import generate_key
from exporter.stack_config import config_from, load_config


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
    if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,62}", balancer):
        raise ExporterError(f"--balancer: cannot use {balancer!r}; give a name from the stacks' exporter:balancers")
    if problem := key_problem(kv_prefix):
        raise ExporterError(f"--kv-prefix: cannot use {kv_prefix!r}: {problem}; give the stacks' exporter:kvPrefix")


def keygen(file: Annotated[Path, typer.Argument(help="Where to write the private key. It must not exist.")]) -> None:
    """Write a balancer's private key to FILE, and print only its public key.

    Give FILE to the balancer's agents with --private-key, and set the public key as the balancer's publicKey. Ingresses
    are then served with the certificates of their TLS Secrets.

    \b
    Example:
      service-exporter keygen edge.key
    """
    private, public = generate_key()
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise ExporterError(f"{file} already exists, and a key is never overwritten; name a new file") from None
    try:
        with open(descriptor, "w", encoding="ascii") as output:
            output.write(private)
    except OSError:
        file.unlink()
        raise
    print(public)
