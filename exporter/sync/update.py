"""Runs one update through the Automation API.

The program is made here together with its targets, and lives only in this process. So no run can reach a partial
program without them, which would delete everything that it leaves out.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import pulumi

from exporter.declare import memory, sdk
from exporter.declare.contents import contents_to_declare
from exporter.declare.recorded import State
from exporter.declare.stack import Declaration, picked
from exporter.errors import ExporterError
from exporter.model.published import Entry
from exporter.model.resources import Resource
from exporter.plan.result import Plan
from exporter.sync.comparison import exports_outputs, known_outputs
from exporter.sync.engine import Engine, UpdateFailed
from exporter.sync.selection import StackChoice
from exporter.sync.state import users_outputs
from exporter.sync.work import Work
from exporter.sync.write_through import Loan
from exporter.targets.consul_resources import key_input
from exporter.targets.resource_names import KEYS_TYPE

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5
KEYS_ON_LOAN = 24  # at once: enough to keep the engine busy, and few enough that each is soon given back
_HELD = "a guard holds the deletions"


def run_update(
    engine: Engine, stack: StackChoice, plan: Plan, work: Work, state: State | None = None, loan: Loan | None = None
) -> None:
    """`loan` is for keys that are being written through meanwhile."""
    if not work.full and not work.targets:
        raise ValueError("an update with no target is a full one")
    state = state or State()
    program = _Program(stack, plan, work, state, users_outputs(engine, state), loan)
    # Saving the whole state after every step makes an update quadratic. Without it, the state is saved once, at the
    # end. That is safe for keys, but after a kill it would have forgotten a load balancer that it had made.
    variables = {"PULUMI_SKIP_CHECKPOINTS": str(not work.builds).lower()}

    def run_cli(arguments: list[str], more: Mapping[str, str]) -> str:
        # The API can turn a refresh on, but cannot overrule the project's `refresh: always`.
        return engine.write([*arguments, f"--refresh={str(work.refresh).lower()}"], {**more, **variables})

    targets = None if work.full else list(work.targets.values())
    message = f"service-exporter: {'full' if work.full else 'targeted'} update"
    try:
        sdk.up_inline(stack.name, str(engine.directory), run_cli, program.run, targets, message)
    except UpdateFailed as error:
        if program.refusal:
            raise program.refusal from None
        if not (program.held and all(_HELD in each for each in error.problems)):
            raise


class _Program:
    def __init__(
        self, stack: StackChoice, plan: Plan, work: Work, state: State, outputs: Mapping[str, Any], loan: Loan | None
    ) -> None:
        self._stack, self._plan, self._work, self._state = stack, plan, work, state
        self._users_outputs, self._loan = outputs, loan
        self._contents = work.contents or contents_to_declare(plan, stack.config)
        self.refusal: ExporterError | None = None
        self.held = False

    def run(self) -> None:
        work, state = self._work, self._state
        try:
            self._stack.check_engine_config(sdk.whole_config())
        except ExporterError as error:
            self.refusal = error
            raise pulumi.RunError("the config differs from the files") from None
        if work.full:
            memory.last_outputs()  # As under `pulumi up`, this puts Pulumi's own provider in the state.
            resources = [each for each in self._contents.resources if work.builds or not each.balancer]
        else:
            resources = picked(self._contents.resources, lambda *id: id in work.targets)
        declaration = Declaration(self._contents)
        if self._loan:
            _declare_on_loan(declaration, [*resources, *self._wanted_again(self._loan)], self._loan)
        else:
            declaration.add(resources)
        if exports_outputs(state):
            declaration.export(known_outputs(self._contents.outputs, state, frozenset(declaration.declared)))
        declaration.export(self._users_outputs)
        declared = declaration.declared.values()
        _report_progress(declared)
        # A targeted update leaves out its deletes. Only a failure makes a full one skip them.
        if work.full and self._plan.blocked_by("hold"):
            pulumi.Output.all(*(each.urn for each in declared)).apply(self._hold)

    def _wanted_again(self, loan: Loan) -> list[Resource]:
        """The keys that were to be deleted, and whose objects have come back while the engine started."""
        like = next(each for each in self._contents.resources if each.type == KEYS_TYPE)
        going = (id for id, step in self._work.steps.items() if step == "delete" and id.type == KEYS_TYPE)
        paths = {id: key["path"] for id in going for key in self._state.resources[id].outputs.get("keys", ())}
        return [
            replace(like, name=id.name, inputs={**like.inputs, "keys": key_input(path, entry)})
            for id, path in paths.items()
            if (entry := loan.borrow_to_delete(path))
        ]

    def _hold(self, _urns: Any) -> NoReturn:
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

    keys = sorted((each for each in resources if each.type == KEYS_TYPE and not each.balancer), key=_marker_first)
    returns = []
    for each in keys:
        (key,) = each.inputs["keys"]
        declaration.add([replace(each, inputs={**each.inputs, "keys": newest(key, each is keys[0])})])
        returns.append(give_back(key["path"], declaration.declared[each.id]))
    returned: Any = asyncio.gather(*returns)
    pulumi.Output.from_input(returned)  # The program lasts as long as its outputs.
    declaration.add(each for each in resources if each.id not in declaration.declared)


def _marker_first(key: Resource) -> bool:
    """The marker seldom changes, so it loses nothing by waiting."""
    return "/services/" in key.name or not key.name.rpartition("/")[0].endswith("/clusters")


def _report_progress(resources: Collection[pulumi.Resource]) -> None:
    done, reported = 0, time.monotonic()

    def count(_urn: str) -> None:
        nonlocal done, reported
        done += 1
        if time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            log.info("%d of %d resources done", done, len(resources))

    for each in resources:
        each.urn.apply(count)
