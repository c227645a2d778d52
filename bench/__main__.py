"""Measures the figures of docs/performance.md. Each result is saved as it comes. Keep the machine idle meanwhile."""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path

from bench import agent, figures
from bench.report import table
from bench.world import World
from tests.sandbox import ConsulServer, KubeServer

NODES = {50: 20, 500: 100, 5000: 1000}
FIGURES = {
    each.__name__: each
    for each in (
        *(figures.first, figures.plan, figures.idle, figures.watch),
        *(figures.change, figures.preview, figures.memory, agent.agent),
    )
}
SLOW = ("first", "change", "preview")  # at the largest size, a run takes about a minute


def parse_options():
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, choices=NODES, default=list(NODES), help="numbers of Services")
    parser.add_argument("--figures", nargs="+", choices=FIGURES, default=list(FIGURES))
    parser.add_argument("--runs", type=int, default=5, help="of each figure and each baseline (default: 5)")
    parser.add_argument("--slow-runs", type=int, default=3, help=f"instead, for {', '.join(SLOW)} (default: 3)")
    parser.add_argument("--memory-size", type=int, choices=NODES, default=500, help="for memory (default: 500)")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "service-exporter-bench.json"))
    parser.add_argument("--show", type=Path, metavar="FILE", help="print the table of earlier results, and exit")
    options = parser.parse_args()
    if min(options.runs, options.slow_runs) < 1:
        parser.error("--runs and --slow-runs must be at least 1")
    return options


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed CPU'}, {memory:.0f} GiB"


def measure(options, world):
    results = {"machine": machine(), "sizes": {}}
    for size in sorted(set(options.sizes)):
        print(f"Creating {size} Services and {NODES[size]} Nodes", file=sys.stderr)
        world.grow(size, NODES[size])
        for name, figure in FIGURES.items():
            if name not in options.figures or (name == "memory" and size != options.memory_size):
                continue
            load = os.getloadavg()[0]
            found = figure(world, options.slow_runs if name in SLOW else options.runs) | {"load_before": load}
            found = json.loads(json.dumps(found), parse_float=lambda text: round(float(text), 3))
            results["sizes"].setdefault(str(size), {})[name] = found
            options.out.write_text(json.dumps(results, indent=1) + "\n")
            print(f"  {name}: {json.dumps(found)}", file=sys.stderr)
    return results


def main():
    options = parse_options()
    if options.show:
        results = json.loads(options.show.read_text())
    else:
        with tempfile.TemporaryDirectory(prefix="bench-") as name:
            folder = Path(name)
            with KubeServer(folder / "kube") as kube, ConsulServer(folder / "consul") as consul:
                results = measure(options, World(folder, kube, consul))
        print(f"Saved in {options.out}", file=sys.stderr)
    print(f"{results['machine']}\n\n{table(results)}")


main()
