"""Runs one update through the Automation API.

The program is made here together with its targets, and lives only in this process. So no run can reach a partial
program without them, which would delete everything that it leaves out.
"""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pulumi

from exporter.controller.engine import Engine, StackChoice, UpdateFailed, users_outputs
from exporter.controller.work import BuildRefused, Work, exports_outputs, known_outputs
from exporter.controller.write_through import Loan
from exporter.declare import sdk
from exporter.declare.stack import INCOMPLETE, Building, Declaration, picked
from exporter.declare.state import State, contents_to_declare
from exporter.errors import ExporterError
from exporter.model.published import Entry
from exporter.model.resources import Resource, ResourceId
from exporter.planner.result import Plan
from exporter.stack_contents import KEYS_TYPE, key_input

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5
KEYS_ON_LOAN = 24  # at once: enough to keep the engine busy, and few enough that each is soon given back
# For a few keys, nearly all of the engine's time goes to loading and saving the state. The user's own values win.
_QUICKER = {
    "GOGC": "400",  # about a third more memory, which is still less than a full update takes
    "PULUMI_DIY_BACKEND_DISABLE_CHECKPOINT_BACKUPS": "true",  # the history gets the same copy
}
_HELD = "a guard holds the deletions"


def run_update(
    engine: Engine, stack: StackChoice, plan: Plan, work: Work, state: State | None = None, loan: Loan | None = None
) -> None:
    """`loan` is for keys that are being written through meanwhile."""
    if not work.full and not work.targets:
        raise ValueError("an update with no target is a full one")
    state = state or State()
    program = _Program(engine, stack, plan, work, state, loan)
    # Saving the whole state after every step makes an update quadratic. Without it, the state is saved once, at the
    # end. That is safe for keys, but after a kill it would have forgotten a load balancer that it had made.
    variables = {"PULUMI_SKIP_CHECKPOINTS": str(not work.builds).lower()}
    if not (work.full or work.builds or loan):  # With a loan the keys are already written, so nobody waits.
        variables |= {name: os.environ.get(name, value) for name, value in _QUICKER.items()}

    def run_cli(arguments: list[str], more: Mapping[str, str]) -> str:
        # The API can turn a refresh on, but cannot overrule the project's `refresh: always`.
        options = [f"--refresh={str(work.refresh).lower()}", f"--continue-on-error={str(work.builds).lower()}"]
        return engine.write([*arguments, *options], {**more, **variables})

    targets = None if work.full else list(work.targets.values())
    message = f"service-exporter: {'full' if work.full else 'targeted'} update"
    try:
        sdk.up_inline(stack.name, str(engine.directory), run_cli, program.run, targets, message)
    except UpdateFailed as error:
        if program.refusal:
            raise program.refusal from None
        if program.unfinished:
            raise _refused(error, program.unfinished) from None
        if not (program.held and all(_HELD in problem for problem in error.problems)):
            raise


def _refused(error: UpdateFailed, building: Building) -> BuildRefused:
    problems = [problem for problem in error.problems if INCOMPLETE not in problem]

    def reason_for(refused: ResourceId) -> str:
        reasons = (problem.partition(f" {refused.name}: ")[2] for problem in problems)
        return next(filter(None, reasons), "").rpartition(". Correct that")[0]

    return BuildRefused(problems, list(building.findings(reason_for)))


class _Program:
    def __init__(
        self, engine: Engine, stack: StackChoice, plan: Plan, work: Work, state: State, loan: Loan | None
    ) -> None:
        self._stack, self._plan, self._work, self._state = stack, plan, work, state
        self._supervision, self._users_outputs, self._loan = engine.supervision, users_outputs(engine, state), loan
        self._contents = work.contents or contents_to_declare(plan, stack.config, state.outputs)
        self.refusal: ExporterError | None = None
        self.held = False
        self.unfinished: Building | None = None

    def run(self) -> None:
        work, state = self._work, self._state
        try:
            self._stack.check_engine_config(sdk.whole_config())
            self._supervision.confirm()
        except ExporterError as error:
            self.refusal = error
            raise pulumi.RunError("the plan is out of date") from None
        if work.full:
            sdk.stack_outputs()  # As under `pulumi up`, this puts Pulumi's own provider in the state.
            resources = [resource for resource in self._contents.resources if work.builds or not resource.balancer]
        else:
            resources = picked(self._contents.resources, lambda *id: id in work.targets)
        declaration = Declaration(self._contents)
        if self._loan:
            # Declaring a key that was deleted while the engine started would bring it back.
            left = [resource for resource in resources if not _is_key(resource) or self._loan.reserve(_path(resource))]
            _declare_on_loan(declaration, [*left, *self._wanted_again(self._loan)], self._loan)
        else:
            declaration.add(resources)
        if exports_outputs(state):
            declaration.export(known_outputs(self._contents.outputs, state, declaration.ids))
        declaration.export(self._users_outputs)
        _report_progress(declaration)
        declaration.when_done(lambda: self._finish(declaration))

    def _wanted_again(self, loan: Loan) -> list[Resource]:
        """The keys that were to be deleted, and whose objects have come back while the engine started."""
        like = next(resource for resource in self._contents.resources if resource.type == KEYS_TYPE)
        going = (id for id, step in self._work.steps.items() if step == "delete" and id.type == KEYS_TYPE)
        paths = {id: key["path"] for id in going for key in self._state.resources[id].outputs.get("keys", ())}
        return [
            replace(like, name=id.name, inputs={**like.inputs, "keys": key_input(path, entry)})
            for id, path in paths.items()
            if (entry := loan.borrow_to_delete(path))
        ]

    def _finish(self, declaration: Declaration) -> None:
        if declaration.is_incomplete:
            self.unfinished = declaration.building
            raise pulumi.RunError(INCOMPLETE)
        # A targeted update leaves out its deletes. Only a failure makes a full one skip them.
        if self._work.full and self._plan.blocked_by("hold"):
            self.held = True
            raise pulumi.RunError(_HELD)


def _declare_on_loan(declaration: Declaration, resources: Sequence[Resource], loan: Loan) -> None:
    """The provider overwrites a key blindly. So each key's value is taken only as the engine gets to it, and the key
    is not written through from then until the engine is done with it.
    """
    turns, started = asyncio.Semaphore(KEYS_ON_LOAN), asyncio.Event()

    async def newest(key: Mapping[str, Any], is_first: bool) -> list[dict[str, Any]]:
        if not is_first:
            await started.wait()  # The first waits for the provider to start, and the others need not be held so long.
        await turns.acquire()
        return key_input(key["path"], loan.borrow(key["path"], Entry(key["value"], key["flags"])))

    async def give_back(path: str, declared: pulumi.Resource) -> None:
        try:
            await declared.urn.future()
            loan.give_back(path)
        finally:
            started.set()
            turns.release()

    keys = sorted(filter(_is_key, resources), key=_marker_first)
    returns = []
    for resource in keys:
        (key,) = resource.inputs["keys"]
        declaration.add([replace(resource, inputs={**resource.inputs, "keys": newest(key, resource is keys[0])})])
        returns.append(give_back(key["path"], declaration.declared[resource.id]))
    returned: Any = asyncio.gather(*returns)
    pulumi.Output.from_input(returned)  # The program lasts as long as its outputs.
    declared = declaration.ids
    declaration.add(resource for resource in resources if resource.id not in declared)


def _is_key(resource: Resource) -> bool:
    return resource.type == KEYS_TYPE and not resource.balancer


def _path(key: Resource) -> str:
    return str(key.inputs["keys"][0]["path"])


def _marker_first(key: Resource) -> bool:
    """The marker seldom changes, so it loses nothing by waiting."""
    return "/services/" in key.name or not key.name.rpartition("/")[0].endswith("/clusters")


def _report_progress(declaration: Declaration) -> None:
    resources, done, reported = declaration.ids, 0, time.monotonic()

    def count(_ended: object) -> None:
        nonlocal done, reported
        done += 1
        if time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            log.info("%d of %d resources done", done, len(resources))

    for resource in declaration.declared.values():
        resource.urn.apply(count)
    for ending in declaration.building.endings.values():
        ending.add_done_callback(count)
