"""Runs one update through the Automation API.

The program is made here together with its targets, and lives only in this process. So no run can reach a partial
program without them, which would delete everything that it leaves out.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NoReturn

import pulumi
from pulumi import automation
from pulumi.automation._stack import StackInitMode
from pulumi.runtime.config import CONFIG
from semver import VersionInfo

from exporter.declare import memory
from exporter.declare.stack import declare
from exporter.errors import ExporterError
from exporter.plan.result import Plan
from exporter.sync.engine import Engine, UpdateFailed
from exporter.sync.selection import StackChoice
from exporter.sync.state import Address
from exporter.sync.work import Work

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5
# Saving the whole state after every step makes an update quadratic. Without it, the state is saved once, at the end.
_VARIABLES = {"PULUMI_SKIP_CHECKPOINTS": "true"}
_HELD = "a guard holds the deletions"


def run_update(engine: Engine, stack: StackChoice, plan: Plan, work: Work) -> None:
    if not work.full and not work.targets:
        raise ValueError("an update with no target is a full one")
    program = _Program(stack, plan, work)
    workspace = _Workspace(str(engine.directory), env_vars=_VARIABLES, pulumi_command=_Command(engine, work.refresh))
    try:
        _Stack(stack.name, workspace, StackInitMode.SELECT).up(
            program=program.run,
            target=None if work.full else list(work.targets.values()),
            message=f"service-exporter: {'full' if work.full else 'targeted'} update",
            suppress_outputs=True,
        )
    except UpdateFailed as error:
        if program.refusal:
            raise program.refusal from None
        if not (program.held and all(_HELD in each for each in error.problems)):
            raise


class _Program:
    def __init__(self, stack: StackChoice, plan: Plan, work: Work) -> None:
        self._stack, self._plan, self._work = stack, plan, work
        self.refusal: ExporterError | None = None
        self.held = False

    def run(self) -> None:
        work = self._work
        try:
            self._stack.check_engine_config(CONFIG.get())
        except ExporterError as error:
            self.refusal = error
            raise pulumi.RunError("the config differs from the files") from None
        if work.full:
            memory.last_outputs()  # As under `pulumi up`, this puts Pulumi's own provider in the state.
        declared = declare(
            self._plan, self._stack.config, lambda *each: bool(work.full) or Address(*each) in work.targets
        )
        _report_progress(declared)
        # A targeted update leaves out its deletes. Only a failure makes a full one skip them.
        if work.full and self._plan.blocked_by("hold"):
            pulumi.Output.all(*(each.urn for each in declared)).apply(self._hold)

    def _hold(self, _urns: Any) -> NoReturn:
        self.held = True
        raise pulumi.RunError(_HELD)


def _report_progress(resources: Sequence[pulumi.Resource]) -> None:
    done, reported = 0, time.monotonic()

    def count(_urn: str) -> None:
        nonlocal done, reported
        done += 1
        if time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            log.info("%d of %d resources done", done, len(resources))

    for each in resources:
        each.urn.apply(count)


class _Command(automation.PulumiCommand):
    """The API's own runner gives no hold on the engine's process."""

    def __init__(self, engine: Engine, refresh: bool) -> None:
        self._engine, self._refresh = engine, refresh
        # The oldest that is supported. Asking costs a start of the CLI, and only unlocks options that are not used.
        self.command, self.version = "pulumi", VersionInfo(3, 125)

    def run(
        self, args: list[str], cwd: str, additional_env: Mapping[str, str], on_output: Any = None, on_error: Any = None
    ) -> automation.CommandResult:
        # The API can turn a refresh on, but cannot overrule the project's `refresh: always`.
        output = self._engine.write([*args, f"--refresh={str(self._refresh).lower()}"], additional_env)
        return automation.CommandResult(output, "", 0)


class _Workspace(automation.LocalWorkspace):
    def select_stack(self, stack_name: str) -> None:
        """Every command names its stack, so the one that the user has selected stays selected."""


class _Stack(automation.Stack):
    """After an update the API loads the whole state three more times, for a result that nothing here reads."""

    def outputs(self) -> automation.OutputMap:
        return {}

    def info(self, show_secrets: bool = True) -> automation.UpdateSummary:
        return automation.UpdateSummary("update", datetime.now(UTC), "", {}, {}, "succeeded")
