"""One reconcile, which `sync` calls once and `watch` in a loop: keys, deletions, statuses, and the engine's updates."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from exporter.consul.client import ConsulClient
from exporter.consul.transactions import Outdated, is_beyond_the_engine, make_deletions
from exporter.controller.engine import Engine, StackChoice, StackLocked, UpdateFailed, read_state
from exporter.controller.leader import Leadership
from exporter.controller.work import BuildRefused, Observed, Work, deletes_after_refusal, find_work
from exporter.controller.write_through import KeyWriter, due_changes
from exporter.declare.state import State
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.kube.api import KubeApi
from exporter.kube.status_writer import write_statuses
from exporter.model.findings import counted, deletions_text, plain
from exporter.model.keys import marker_key, parse_key
from exporter.model.kinds import KINDS
from exporter.model.objects import Namespaced, StatusChange
from exporter.model.published import Change
from exporter.model.resources import PROVIDERS, references
from exporter.pipeline import Run
from exporter.planner.result import Plan
from exporter.stack_contents import STATUSES, WantedStatus, key_id, status_changes

log = logging.getLogger(__name__)

MOST_LINES = 50
MOST_FINDINGS = 100
# A dead leader's lock, pending operations, a provider's new settings, the drift that those hid, and the targets.
MOST_UPDATES = 5


@frozen
class Survey:
    """A plan, and what it would take to carry it out."""

    run: Run
    state: State
    work: Work
    written: tuple[Change, ...] | None = None  # the keys that `watch` has already written and deleted for it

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
    def only_prepares(self) -> bool:
        """Whether its update only clears the way for the one that it needs."""
        return bool(self.state.pending or self.work.reconfigures)

    @property
    def statuses(self) -> tuple[WantedStatus, ...]:
        return self.work.contents.statuses if self.work.contents else ()


def compare(
    run: Run, state: State, observed: Observed, *, build: bool | None = None, leave_values: bool = False
) -> Survey:
    """The options are those of `find_work`."""
    if run.plan.blocked_by("stop", "stop-up"):
        return Survey(run, state, Work())
    published = run.inputs.published
    work = find_work(run.plan, run.config, published, state, observed, build=build, leave_values=leave_values)
    return Survey(run, state, work)


@frozen
class Outcome:
    """Neither failure keeps the rest from being done, so each is handed back and not raised."""

    survey: Survey  # the last
    changed: bool = False  # something was deleted, or the engine was run
    build_failure: ExporterError | None = None  # of what the targets build
    status_failure: ExporterError | None = None


class Reconciler:
    """With a `writer` this process leads, and keys are written through. Otherwise the engine writes them."""

    def __init__(
        self,
        engine: Engine,
        leadership: Leadership,
        writer: KeyWriter | None,
        consul: Callable[[], ConsulClient],
        cluster: Callable[[], KubeApi],
        on_update: Callable[[float], None] = lambda _seconds: None,
    ) -> None:
        self._engine, self._leadership, self._writer = engine, leadership, writer
        self._consul, self._cluster, self._on_update = consul, cluster, on_update
        self._last_update: int | None = None

    def reconcile(
        self, stack: StackChoice, survey: Survey, survey_again: Callable[[bool | None], Survey], may_build: bool = True
    ) -> Outcome:
        """`survey_again` is called between two updates, with the `build` to give to `compare`."""
        outcome, build = Outcome(survey), None
        for _ in range(MOST_UPDATES):
            if survey.stopped:
                return outcome
            if self._writer and survey.written is None:
                self._write_keys(self._writer, survey)
            keys_are_written = bool(self._writer) or not due_changes(survey.run)
            if keys_are_written:
                outcome = self._follow_the_keys(outcome)
            if not survey.needs_update:
                self._last_update = None
                return outcome
            outcome = replace(outcome, changed=True)
            try:
                self._update(stack, survey)
            except StackLocked as error:
                self._leadership.clear_dead_lock(self._engine, error)
            except ExporterError as error:
                if survey.work.full or not survey.work.builds:
                    raise
                outcome = replace(outcome, build_failure=error)
                return self._follow_a_refusal(stack, outcome) if isinstance(error, BuildRefused) else outcome
            else:
                if not (survey.only_prepares or (survey.work.later and may_build)):
                    outcome = outcome if keys_are_written else self._follow_the_keys(outcome)
                    return self._follow_the_clouds(outcome)
                build = None if survey.only_prepares else True
            if self._engine.supervision.interrupted:
                raise ExporterError("interrupted")
            survey = survey_again(build)
            outcome = replace(outcome, survey=survey)
        raise ExporterError(
            f"the state of {self._engine.stack} does not settle; see what `pulumi up` says", *guard_texts(survey.plan)
        )

    def _write_keys(self, writer: KeyWriter, survey: Survey) -> None:
        started = time.monotonic()
        try:
            if written := writer.write(self._consul(), survey.run):
                log.info("Wrote %s in %.2f s.", counted(len(written), "key"), time.monotonic() - started)
        except Outdated as error:
            raise ExporterError(f"{error.key} changed after it was read, so it was not written; run again") from None

    def _follow_the_keys(self, outcome: Outcome) -> Outcome:
        """What replaces a key is written before the key goes, and an object shows its address once it is served."""
        deleted = self._delete(outcome.survey.plan) if outcome.survey.written is None else []
        log_deletions(deleted)
        outcome = replace(outcome, changed=outcome.changed or bool(deleted))
        if (statuses := due_statuses(outcome.survey)) and self._writer:
            time.sleep(max(self._writer.loading.values(), default=0))
        return self._write_statuses(outcome, statuses)

    def _follow_the_clouds(self, outcome: Outcome) -> Outcome:
        """The addresses that an update has been given are only in the state."""
        survey = outcome.survey
        allocated = [status for status in survey.statuses if any(references(status.wanted))]
        if not (allocated and survey.work.builds):
            return outcome
        return self._write_statuses(outcome, _served_changes(allocated, read_state(self._engine)))

    def _follow_a_refusal(self, stack: StackChoice, outcome: Outcome) -> Outcome:
        """The other objects get their addresses, and what they have given up is deleted."""
        survey, state = outcome.survey, read_state(self._engine)
        outcome = self._write_statuses(outcome, _served_changes(survey.statuses, state))
        if work := deletes_after_refusal(survey.work, survey.plan, state):
            try:
                self._update(stack, replace(survey, state=state, work=work))
            except (UpdateFailed, StackLocked) as error:  # The next attempt makes them again.
                log.error("%s", plain(str(error)))
        return outcome

    def _delete(self, plan: Plan) -> list[str]:
        """A leader does not leave them to the engine, which a killed `pulumi up` locks out."""
        if not deleted_names(plan):
            return []
        if self._writer:
            return self._writer.delete(self._consul(), plan)
        if not is_beyond_the_engine(plan):
            return []
        self._engine.supervision.confirm()
        return make_deletions(self._consul(), plan)

    def _write_statuses(self, outcome: Outcome, changes: Sequence[StatusChange]) -> Outcome:
        if not changes:
            return outcome
        self._engine.supervision.confirm()
        try:
            make_status_changes(self._cluster(), changes)
        except ExporterError as error:
            return replace(outcome, status_failure=error)
        return outcome

    def _update(self, stack: StackChoice, survey: Survey) -> None:
        started = time.monotonic()
        try:
            apply(self._engine, stack, survey, self._writer)
        finally:
            self._on_update(time.monotonic() - started)
        plan, kind = survey.plan, (survey.state.pending, survey.work.reconfigures, survey.written)
        this = hash((kind, tuple(survey.work.steps.items()), plan.changes, plan.instance_changes, plan.findings))
        repeated, self._last_update = this == self._last_update, this
        if repeated:
            raise ExporterError("the same update was needed twice in a row; find what is undoing it")


def deleted_names(plan: Plan) -> list[str]:
    return [change.key for change in (*plan.changes, *plan.instance_changes) if change.action == "delete"]


def make_status_changes(api: KubeApi, changes: Sequence[StatusChange]) -> None:
    if written := write_statuses(api, changes):
        cleared = sum(not change.after for change in written)
        log.info("Statuses: %d written, %d cleared.", len(written) - cleared, cleared)


def due_statuses(survey: Survey) -> list[StatusChange]:
    """What the objects do not show yet, and the clearing of those that the stack no longer serves."""
    if survey.stopped or not survey.run.inputs.snapshot.live:
        return []
    wanted = {(status.subject.owner, status.subject.uid) for status in survey.statuses}
    clearings = [StatusChange(owner, uid) for owner, uid in sorted(_formerly_served(survey) - wanted)]
    return [*_served_changes(survey.statuses, survey.state), *clearings]


def _served_changes(statuses: Sequence[WantedStatus], state: State) -> list[StatusChange]:
    served = [status for status in statuses if all(listener in state.resources for listener in status.listeners)]
    return status_changes(served, state.output)


def _formerly_served(survey: Survey) -> set[tuple[str, str]]:
    """By owner and UID. Another stack may serve the same cluster, so our name on a status does not make it ours.

    The state may not have heard of an object yet, so one whose route is being deleted counts too.
    """
    plan, recorded = survey.plan, survey.state.resources.get(STATUSES)
    listed = recorded.outputs.get("objects", {}) if recorded and not plan.blocked_by("hold") else {}
    objects = {(owner, uid) for owner, uid in listed.items() if owner.partition("/")[0] in KINDS}
    return objects | unrouted_objects(survey.run, plan.changes)


def unrouted_objects(run: Run, changes: Sequence[Change]) -> set[tuple[str, str]]:
    """The objects of a live cluster that are still there, and whose routes those changes delete."""
    deletions = (change for change in changes if change.action == "delete")
    owners = {change.owner for change in deletions if parse_key(run.plan.settings.kv_prefix, change.key)}
    subjects = run.inputs.snapshot.objects if owners and run.inputs.snapshot.live else ()
    namespaced = (subject for subject in subjects if isinstance(subject, Namespaced))
    return {(subject.owner, subject.uid) for subject in namespaced if subject.owner in owners}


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
    # Here, so that a run with nothing to do never loads the SDK.
    from exporter.controller.update import run_update  # noqa: PLC0415

    with writer.lending() if writer else contextlib.nullcontext() as loan:
        run_update(engine, stack, survey.plan, work, survey.state, loan)
    counts = Counter(step for _, step in steps)
    done = [f"{counts[step]} {step.rstrip('e')}ed" for step in ("create", "update", "repair", "delete") if counts[step]]
    log.info("Done in %.1f s: %s.", time.monotonic() - started, ", ".join(done) or "only the state changed")


def _clear_pending(engine: Engine, survey: Survey) -> None:
    """Whatever those operations did is compared with the plan afterwards, so one key's refresh is enough."""
    log.info("Clearing %s that an interrupted update left", counted(survey.state.pending, "pending operation"))
    marker = key_id(marker_key(survey.plan.settings.kv_prefix, survey.plan.settings.cluster_id))
    options = ["--yes", "--skip-preview", "--clear-pending-creates", f"--target=urn:**::{marker.type}::{marker.name}"]
    engine.write(["refresh", "--stack", engine.stack, *options])


def log_findings(plan: Plan) -> None:
    for finding in plan.findings[:MOST_FINDINGS]:
        log.info("%s: %s", finding.severity, plain(str(finding)))
    if len(plan.findings) > MOST_FINDINGS:
        log.info("%d more findings, which `service-exporter plan` lists", len(plan.findings) - MOST_FINDINGS)
    for verdict in plan.verdicts:
        if verdict.approved:
            log.info("%s", plain(verdict.describe()))


def log_deletions(names: Sequence[str]) -> None:
    if names:
        log.info("%s", plain(deletions_text(names)))


def guard_texts(plan: Plan) -> list[str]:
    """A stop hides the holds, which are of a change that will not be made."""
    verdicts = plan.blocked_by("stop", "stop-up") or plan.blocked_by("hold")
    return [verdict.describe(MOST_LINES) for verdict in verdicts]
