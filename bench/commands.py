"""The cost of each command on a cluster of one size. A figure and its baseline alternate, to share any noise."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from bench import running
from bench.measures import Measure
from bench.objects import ref
from bench.running import Daemon, run
from bench.world import SYNC, UP
from exporter.controller.leader import LOCK_DELAY_SECONDS
from exporter.model.annotations import KSE

EVENTS = 10_000
_PLAN = ("service-exporter", "plan")
_PREVIEW = ("pulumi", "preview", "--expect-no-changes", "--non-interactive", "--stack", "prod")
_LINEAR = "growth 12x"
_BARE_PROGRAM = """
import asyncio
import json

import pulumi

stored = json.load(open("resources.json"))
versions = {each["urn"]: each.get("inputs", {}).get("version") for each in stored if ":providers:" in each["type"]}
for each in stored:
    if each["type"] == "pulumi:pulumi:Stack":
        for name, value in each["outputs"].items():
            pulumi.export(name, value)
    elif each["urn"] not in versions:
        options = pulumi.ResourceOptions(version=versions[each["provider"].rpartition("::")[0]])
        pulumi.CustomResource(each["type"], each["urn"].split("::", 3)[3], each["inputs"], options)
# If no call is under way when a program ends, the SDK's wait is quadratic. That would flatter our figure.
pulumi.run(lambda: asyncio.sleep(0))
"""


def alternating(runs, ours, baseline):
    return zip(*[(ours(), baseline()) for _ in range(runs)], strict=True)


def _time_and_memory(label, costs, baseline=(), against="", goal=_LINEAR):
    yield Measure(label, "s", [each.seconds for each in costs], baseline, against, goal)
    yield Measure(f"{label}: memory", "MiB", [each.mib for each in costs], goal=_LINEAR)


def write_through(world, options):
    report = run(world.new_stack(), *_PLAN, "--format", "json").output
    keys = len(json.loads(report[report.index("{") :])["changes"])

    def until_every_key():
        stack = world.new_stack()
        time.sleep(LOCK_DELAY_SECONDS)  # Consul gives nobody the lock so soon after the last run was killed.
        started = time.monotonic()
        with Daemon([*SYNC, "--write-through"], stack.dir / "sync.log", stack.env) as sync:
            sync.until(lambda: world.count_keys() >= keys, pause=0.1)
            return time.monotonic() - started

    ours, plans = alternating(options.runs, until_every_key, lambda: run(world.new_stack(), *_PLAN).seconds)
    yield Measure("First `sync --write-through`, until every key is in Consul", "s", ours, plans, "`plan`", "2x")


def first(world, options):
    yield from _time_and_memory("First `sync`", [world.first_sync() for _ in range(options.slow_runs)])


def plan(world, options):
    stack = world.published()
    kubectl = ("kubectl", "get", "services,nodes,ingresses,endpointslices,pods", "-A", "-o", "json")
    run(stack, "kubectl", "api-resources")  # fills its discovery cache
    ours, theirs = alternating(options.runs, lambda: run(stack, *_PLAN), lambda: run(stack, *kubectl).seconds)
    yield from _time_and_memory("`plan`", ours, theirs, "`kubectl get`", f"0.5x (1x at 500), {_LINEAR}")


def idle(world, options):
    stack = world.imported()
    ours, plans = alternating(
        options.runs, lambda: run(stack, *SYNC, expect="Nothing to do"), lambda: run(stack, *_PLAN).seconds
    )
    yield from _time_and_memory("`sync`, nothing to do", ours, plans, "`plan`", f"1.2x, {_LINEAR}")


def _after_edit(world, *command):
    stack, published = world.imported(), world.edit()
    cost = run(stack, *command)
    published()
    return cost


def change(world, options):
    stack = world.imported()
    ours, plans = alternating(options.runs, lambda: _after_edit(world, *SYNC), lambda: run(stack, *_PLAN).seconds)
    yield from _time_and_memory("`sync`, one change", ours, plans, "`plan`", f"2x, {_LINEAR}")


def exported(world, options):
    """An option in the backend's URL makes `sync` ask the CLI for the state, as it must for a bucket."""
    stack = world.imported()
    sync = ("env", f"PULUMI_BACKEND_URL={stack.env['PULUMI_BACKEND_URL']}?no_tmp_dir=true", *SYNC)
    for label, once in (
        ("nothing to do", lambda: run(stack, *sync, expect="Nothing to do").seconds),
        ("one change", lambda: _after_edit(world, *sync).seconds),
    ):
        ours, plans = alternating(options.runs, once, lambda: run(stack, *_PLAN).seconds)
        yield Measure(f"`sync`, {label}, with the state from the CLI", "s", ours, plans, "`plan`", _LINEAR)


def _watch(world, samples):
    with running.watch(world.imported()) as watch:
        world.edit()()  # to warm it up
        seconds = []
        for _ in range(samples):
            watch.rest()
            seconds.append(world.edit()())
        return seconds, watch.mib()


def watch(world, options):
    seconds, mib = _watch(world, options.samples)
    milliseconds = [1000 * each for each in seconds]
    yield Measure("`watch`, from an edit to Consul", "ms", milliseconds, goal="growth 2x")
    yield Measure("`watch`: memory", "MiB", [mib], goal="300 MiB")


def preview_and_up(world, options):
    stack, bare = world.imported(), world.folder / "bare"
    run(stack, *SYNC)  # records what `watch` has only written through
    shutil.rmtree(bare, ignore_errors=True)
    shutil.copytree(stack.dir, bare, symlinks=True, ignore=shutil.ignore_patterns(".sandbox"))
    (bare / "resources.json").write_text(json.dumps(stack.state()["deployment"]["resources"]))
    (bare / "__main__.py").write_text(_BARE_PROGRAM)
    ours, theirs = alternating(
        options.slow_runs, lambda: run(stack, *_PREVIEW).seconds, lambda: run(stack, *_PREVIEW, cwd=bare).seconds
    )
    yield Measure("`pulumi preview`", "s", ours, theirs, "a bare program", "1.15x")
    ups = [_after_edit(world, "env", "PULUMI_SKIP_CHECKPOINTS=true", *UP).seconds for _ in range(options.slow_runs)]
    yield Measure("`pulumi up` without checkpoints, one change", "s", ups, ours, "`pulumi preview`", _LINEAR)


def preview(world, options):
    stack = world.imported()
    run(stack, *SYNC)  # records what `watch` has only written through
    world.edit()
    ours = [run(stack, "service-exporter", "preview", expect=" to update") for _ in range(options.runs)]
    plain = [argument for argument in _PREVIEW if argument != "--expect-no-changes"]
    theirs = [run(stack, *plain, expect=" to update").seconds for _ in range(options.slow_runs)]
    assert not any("Full preview" in cost.output for cost in ours)
    yield from _time_and_memory("`preview`, one change", ours, theirs, "`pulumi preview`", f"0.1x, {_LINEAR}")
    run(stack, *SYNC)


def up_with_checkpoints(world, options):
    seconds = [_after_edit(world, *UP).seconds for _ in range(options.slow_runs)]
    yield Measure("`pulumi up` with checkpoints, one change", "s", seconds)


def leak(world, _options):
    """A tenth as many events again come first, to warm it up."""

    def event(number):
        if number % 2:
            kind, name, namespace, note = "Node", f"worker-{number % world.nodes}", None, "example.com/beat"
        else:
            namespace, name = ref(3 + number % 50 // 10 * 10).split("/")
            kind, note = "Service", f"{KSE}load-balancer-dns-name"
        world.kube.patch(kind, name, namespace, {"metadata": {"annotations": {note: f"event-{number}.example"}}})

    with running.watch(world.imported()) as watch, ThreadPoolExecutor(2) as pool:
        sizes = []
        for numbers in (range(EVENTS // 10), range(EVENTS // 10, EVENTS + EVENTS // 10)):
            list(pool.map(event, numbers))
            watch.rest()
            sizes.append(watch.mib("VmRSS"))
    yield Measure(f"`watch`: memory after {EVENTS:,} edits", "MiB", sizes[1:], sizes[:1], "before them")
