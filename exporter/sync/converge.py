"""What `sync` and `watch` share: compare a plan with the state, and update what differs."""

import contextlib
import logging
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from exporter.consul.client import ConsulClient
from exporter.consul.reading import read_published
from exporter.declare.recorded import State
from exporter.errors import ExporterError
from exporter.model.keys import marker_key
from exporter.model.resources import PROVIDERS
from exporter.pipeline import Run, plan_snapshot, read_and_plan
from exporter.plan.result import Plan
from exporter.report.wording import counted, plain
from exporter.sync.drift import Observed, observe
from exporter.sync.engine import Engine
from exporter.sync.selection import StackChoice
from exporter.sync.state import read_state
from exporter.sync.work import Work, find_work
from exporter.sync.write_through import KeyWriter
from exporter.targets.resource_names import key_id

log = logging.getLogger(__name__)

MOST_LINES = 50
MOST_FINDINGS = 100


@dataclass(frozen=True)
class Survey:
    run: Run
    state: State
    work: Work

    @property
    def plan(self) -> Plan:
        return self.run.plan

    @property
    def stopped(self) -> bool:
        return bool(self.plan.blocked_by("stop", "stop-up"))

    @property
    def needs_update(self) -> bool:
        return not self.stopped and bool(self.work or self.state.pending)

    @property
    def builds_next(self) -> bool:
        """Whether, after its update, only the targets' resources are left."""
        return bool(self.work.later) and not (self.state.pending or self.work.reconfigures)

    @property
    def needs_another(self) -> bool:
        """Whether its update only prepares the way, or leaves the targets' resources for the next."""
        return bool(self.state.pending or self.work.reconfigures or self.work.later)


def compare(
    run: Run, state: State, observed: Observed, *, build: bool | None = None, leave_values: bool = False
) -> Survey:
    """The options are those of `find_work`."""
    if run.plan.blocked_by("stop", "stop-up"):
        return Survey(run, state, Work())
    published = run.inputs.published
    work = find_work(run.plan, run.config, published, state, observed, build=build, leave_values=leave_values)
    return Survey(run, state, work)


def take_survey(engine: Engine, stack: StackChoice, rerun: str, namespace: str) -> Survey:
    config = stack.config
    with ThreadPoolExecutor(2) as pool:
        state = pool.submit(read_state, engine)
        observed = pool.submit(lambda: observe(config, state.result()))
        run = read_and_plan(
            config, stack=lambda: state.result().for_guards(config.stack_id, rerun), namespace=namespace
        )
        return compare(run, state.result(), observed.result())


def survey_again(engine: Engine, last: Survey) -> Survey:
    """With the same objects, since standard input can be read only once."""
    config, inputs = last.run.config, last.run.inputs
    client, state = ConsulClient(config.consul), read_state(engine)
    stack = state.for_guards(config.stack_id, inputs.stack.rerun)
    run = plan_snapshot(config, inputs.snapshot, read_published(client, config.settings), stack, client)
    return compare(run, state, observe(config, state))


def apply(engine: Engine, stack: StackChoice, survey: Survey, writer: KeyWriter | None = None) -> None:
    """`writer` is what writes keys through meanwhile."""
    work, started = survey.work, time.monotonic()
    if survey.state.pending:
        _clear_pending(engine, survey)
        return
    if work.full and work.foreign:
        raise ExporterError(
            f"this needs a full update ({work.full}), which would delete {counted(len(work.foreign), 'resource')} "
            f"that service-exporter does not declare, such as {work.foreign[0]}; run `pulumi up` instead"
        )
    if work.builds:
        survey.state.check_confirmed()
    if not survey.state.exists:
        log.info("Creating the stack %s", stack.name)
        engine.read("stack", "init", "--no-select", stack.name)
    log.info("%s", f"Full update, since {work.full}:" if work.full else "Targeted update:")
    steps = [(id, step) for id, step in work.steps.items() if not id.type.startswith(PROVIDERS)]
    for id, step in steps[:MOST_LINES]:
        log.info("  %-6s  %s", step, plain(id.name))
    if len(steps) > MOST_LINES:
        log.info("  and %d more", len(steps) - MOST_LINES)
    from exporter.sync.update import run_update  # Pulumi is slow to import, and most runs have nothing to do.

    with writer.lending() if writer else contextlib.nullcontext() as loan:
        run_update(engine, stack, survey.plan, work, survey.state, loan)
    counts = Counter(step for _, step in steps)
    done = [f"{counts[step]} {step.rstrip('e')}ed" for step in ("create", "update", "repair", "delete") if counts[step]]
    log.info("Done in %.1f s: %s.", time.monotonic() - started, ", ".join(done) or "only the state changed")


def log_findings(plan: Plan) -> None:
    for finding in plan.findings[:MOST_FINDINGS]:
        log.info("%s: %s", finding.severity, plain(str(finding)))
    if len(plan.findings) > MOST_FINDINGS:
        log.info("%d more findings, which `service-exporter plan` lists", len(plan.findings) - MOST_FINDINGS)
    for verdict in plan.verdicts:
        if verdict.approved:
            log.info("%s", plain(verdict.describe()))


def guard_texts(plan: Plan) -> list[str]:
    """A stop hides the holds, which are of a change that will not be made."""
    return [each.describe(MOST_LINES) for each in plan.blocked_by("stop", "stop-up") or plan.blocked_by("hold")]


def _clear_pending(engine: Engine, survey: Survey) -> None:
    """Whatever those operations did is compared with the plan afterwards, so one key's refresh is enough."""
    log.info("Clearing %s that an interrupted update left", counted(survey.state.pending, "pending operation"))
    marker = key_id(marker_key(survey.plan.settings.kv_prefix, survey.plan.settings.cluster_id))
    options = ["--yes", "--skip-preview", "--clear-pending-creates", f"--target=urn:**::{marker.type}::{marker.name}"]
    engine.write(["refresh", "--stack", engine.stack, *options])
