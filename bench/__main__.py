"""Measures the figures of docs/performance.md. Each result is saved as it comes. Keep the machine idle meanwhile."""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from dataclasses import asdict, replace
from pathlib import Path

from bench import commands, connections, data_path, failover, neighbour, traffic
from bench.measures import Measure, tables
from bench.objects import MOST_NODES, MOST_SERVICES
from bench.world import World
from tests.sandbox import BIN, toolchain

# In the order in which they run. The first leaves no state, and the second makes the state that the others use.
COMMANDS = {
    "write-through": commands.write_through,
    "first": commands.first,
    "plan": commands.plan,
    "idle": commands.idle,
    "change": commands.change,
    "exported": commands.exported,
    "watch": commands.watch,
    "preview": commands.preview,
    "pulumi": commands.preview_and_up,
    "checkpoints": commands.up_with_checkpoints,
    "leak": commands.leak,
}
FIGURES = (*COMMANDS, "haproxy", "request", "neighbour", "connections", "failover", *traffic.FIGURES)
ON_REQUEST = ("checkpoints", "leak")


def at_least(least):
    def number(text):
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return number


def parse_options():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    usual = [name for name in FIGURES if name not in ON_REQUEST]
    add = parser.add_argument
    add("--figures", nargs="+", choices=FIGURES, default=usual, help=f"default: all but {', '.join(ON_REQUEST)}")
    add("--sizes", nargs="+", type=at_least(50), default=[500, 5000], help="numbers of Services (default: 500 5000)")
    add("--ingresses", type=at_least(20), default=1000, help=f"for {', '.join(traffic.FIGURES)} (default: 1000)")
    add("--changes", type=at_least(1), default=1000, help="for connections, with as many of each kind (default: 1000)")
    add("--runs", type=at_least(1), default=3, help="of a command and its baseline (default: 3)")
    add("--slow-runs", type=at_least(1), default=1, help="instead, for Pulumi's full runs (default: 1)")
    add("--samples", type=at_least(1), default=7, help="of each latency (default: 7)")
    add("--keep", type=Path, metavar="FOLDER", help="a new folder for the logs and files, which are otherwise deleted")
    add("--out", type=Path, default=Path(tempfile.gettempdir(), "service-exporter-bench.json"))
    add("--show", type=Path, nargs="+", metavar="FILE", help="print the tables of earlier results, and exit")
    options = parser.parse_args()
    if max(options.sizes) > (MOST_SERVICES if options.figures == ["plan"] else 10_000):
        parser.error(f"--sizes can be at most 10000, or {MOST_SERVICES} with --figures plan")
    if options.samples >= options.ingresses:
        parser.error("--samples must be below --ingresses")
    if options.keep and options.keep.exists():
        parser.error(f"--keep: {options.keep} exists")
    return options


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed CPU'}, {memory:.0f} GiB"


def set_up_network():
    """The API server refuses pods on 127.0.0.0/8, so all of 10.0.0.0/8 becomes this namespace's own."""
    is_down = "UP" not in subprocess.check_output([BIN / "ip", "link", "show", "lo"], text=True)
    if not (is_down and [name for _, name in socket.if_nameindex()][:1] == ["lo"]):
        sys.exit("Run scripts/bench, which makes a network namespace for the benchmark.")
    subprocess.run([BIN / "ip", "link", "set", "lo", "up"], check=True)
    subprocess.run([BIN / "ip", "route", "add", "local", "10.0.0.0/8", "dev", "lo", "src", "127.0.0.1"], check=True)


class Results:
    def __init__(self, out):
        self._out, self._started = out, time.monotonic()
        self.saved = {"setting": f"{machine()}. {toolchain.describe()}.", "measures": [], "failed": []}

    def say(self, text):
        print(f"[{time.monotonic() - self._started:4.0f} s, load {os.getloadavg()[0]:.1f}] {text}", file=sys.stderr)

    def take(self, name, measures, size=0):
        """One figure's failure does not cost the others."""
        try:
            for measure in measures:
                self.saved["measures"].append(asdict(replace(measure, size=size)))
                rounded = [[round(each, 3) for each in part] for part in (measure.values, measure.baseline) if part]
                self.say(f"{measure.label}: {' against '.join(map(str, rounded))} {measure.unit}")
        except Exception:
            self.saved["failed"].append(f"{name} at {size}" if size else name)
            self.say(f"{name} failed:\n{traceback.format_exc()}")
        self._out.write_text(json.dumps(self.saved, indent=1) + "\n")


def measure(root, options):
    results, sizes = Results(options.out), sorted(set(options.sizes))

    results.say(f"Saving each result in {options.out}, which --show prints if this run is cut short")

    def folder(name):
        (root / name).mkdir(parents=True)
        return root / name

    if set(traffic.FIGURES) & set(options.figures):
        results.take("traffic", traffic.against_traefik(folder("traffic"), options))
    if "request" in options.figures:
        results.take("request", data_path.request_cpu(folder("request"), options))
    if "connections" in options.figures:
        results.take("connections", connections.through_changes(folder("connections"), options))
    if "failover" in options.figures:
        results.take("failover", failover.with_bfd(folder("failover"), options))
    if "neighbour" in options.figures:
        results.take("neighbour", neighbour.beside_a_large_tenant(folder("neighbour"), options))
    for size in sizes if "haproxy" in options.figures else ():
        results.take("haproxy", data_path.haproxy_memory(folder(f"haproxy-{size}"), size), size)
    if chosen := [name for name in COMMANDS if name in options.figures]:
        with World(folder("commands")) as world:
            for size in sizes:
                nodes = min(size // 5, MOST_NODES)
                results.say(f"Creating {size} Services and {nodes} Nodes")
                world.grow(size, nodes)
                for name in chosen:
                    results.take(name, COMMANDS[name](world, options), size)
    results.say("Done")
    return results.saved


def main():
    options = parse_options()
    if options.show:
        saved = [json.loads(path.read_text()) for path in options.show]
    else:
        set_up_network()
        kept = options.keep and contextlib.nullcontext(options.keep.resolve())
        with kept or tempfile.TemporaryDirectory(prefix="bench-") as root:
            saved = [measure(Path(root), options)]
    print(*dict.fromkeys(each["setting"] for each in saved), sep="\n")
    print(f"\n{tables([Measure(**measure) for each in saved for measure in each['measures']])}")
    if failed := [name for each in saved for name in each["failed"]]:
        sys.exit(f"\nFailed: {', '.join(failed)}")


main()
