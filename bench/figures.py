"""Each figure's runs. Those of a figure and of its baseline alternate, so that a slow minute hits both."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.world import PREVIEW, SYNC, UP, peak_mib, timed
from exporter.model.annotations import KSE
from tests.sync.helpers import Replica
from tests.waiting import wait_for

EVENTS = 10_000
_BARE_PROGRAM = """
import asyncio
import json

import pulumi
import pulumi_consul as consul

for key, (value, flags) in json.load(open("keys.json")).items():
    consul.Keys(
        key,
        keys=[consul.KeysKeyArgs(path=key, value=value, flags=flags, delete=True)],
        opts=pulumi.ResourceOptions(delete_before_replace=True),
    )
for name, value in json.load(open("outputs.json")).items():
    pulumi.export(name, value)
# If no call is under way when a program ends, the SDK's wait is quadratic. That would flatter our figure.
pulumi.run(lambda: asyncio.sleep(0))
"""


def alternating(runs, ours, baseline):
    pairs = [(ours(), baseline()) for _ in range(runs)]
    return {"seconds": [each for each, _ in pairs], "baseline": [each for _, each in pairs]}


def first(world, runs):
    return {"seconds": [world.first_sync() for _ in range(runs)]}


def plan(world, runs):
    stack, command = world.imported(), ("service-exporter", "plan")
    kubectl = ("kubectl", "get", "services,nodes", "-A", "-o", "json")
    timed(stack, *kubectl)  # fills its discovery cache
    result = alternating(runs, lambda: timed(stack, *command), lambda: timed(stack, *kubectl))
    return result | {"mib": peak_mib(stack, *command)}


def preview(world, runs):
    stack, bare = world.imported(), world.folder / "bare"
    shutil.rmtree(bare, ignore_errors=True)
    shutil.copytree(stack.dir, bare, symlinks=True, ignore=shutil.ignore_patterns(".sandbox"))
    keys = {key: (each.value, each.flags) for key, each in world.consul.entries().items() if "/leadership/" not in key}
    (bare / "keys.json").write_text(json.dumps(keys))
    (bare / "outputs.json").write_text(json.dumps(stack.outputs()))
    (bare / "__main__.py").write_text(_BARE_PROGRAM)
    return alternating(runs, lambda: timed(stack, *PREVIEW), lambda: timed(stack, *PREVIEW, cwd=bare))


def idle(world, runs):
    stack = world.imported()
    return alternating(runs, lambda: timed(stack, *SYNC, expect="Nothing to do"), world.empty_up)


def change(world, runs):
    stack = world.imported()

    def one(*command):
        is_published = world.edit()
        seconds = timed(stack, *command, expect="1 updated")
        assert is_published()
        return seconds

    return alternating(runs, lambda: one(*SYNC), lambda: one(*UP))


def watch(world, runs):
    replica = Replica(world.imported())

    def one():
        started = time.monotonic()
        wait_for(world.edit(), pause=0.02)
        seconds = time.monotonic() - started
        replica.settle(quiet=3)
        return seconds

    try:
        replica.settle(quiet=3)
        return alternating(runs, one, world.empty_up)
    finally:
        replica.stop()


def memory(world, _runs):
    """The resident size of `watch` after each tenth of the events, and after a tenth more beforehand to warm it up."""
    replica, kube = Replica(world.imported()), world.kube
    step = EVENTS // 10

    def event(number):
        if number % 2:
            path = f"/api/v1/nodes/worker-{number % world.nodes}"
            kube.request("PATCH", path, {"metadata": {"annotations": {"example.com/beat": str(number)}}})
        else:
            path = f"/api/v1/namespaces/team-{number % 50}/services/app-{number % 50}"
            notes = {f"{KSE}load-balancer-dns-name": f"event-{number}.example"}
            kube.request("PATCH", path, {"metadata": {"annotations": notes}})

    try:
        replica.settle()
        sizes = []
        with ThreadPoolExecutor(2) as pool:
            for start in range(0, EVENTS + step, step):
                list(pool.map(event, range(start, start + step)))
                replica.settle()
                status = Path(f"/proc/{replica.process.pid}/status").read_text()
                sizes.append(int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024)
        counts = {"events": "watch_events_total", "updates": "update_duration_seconds_count"}
        return {"resident_mib": sizes} | {name: int(replica.metric(metric)) for name, metric in counts.items()}
    finally:
        replica.stop()
