"""One `sync`, from its options to its metrics file."""

import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from exporter.errors import ExporterError
from exporter.report.text import counted
from exporter.sync.converge import apply, guard_texts, log_findings, survey_again, take_survey
from exporter.sync.engine import Engine, Supervision
from exporter.sync.metrics import Metrics, write_metrics
from exporter.sync.selection import StackChoice, choose_stack

log = logging.getLogger(__name__)

MOST_UPDATES = 3  # pending operations, a provider's new settings, and then the drift that those hid


class _Signals(Supervision):
    """Lets the engine save its state and release its lock before this process ends."""

    updating = False

    def starting(self, pid: int) -> None:
        self.updating = True

    def ended(self, pid: int, locked_out: bool) -> None:
        self.updating = False

    def handle(self, _number: int, _frame: FrameType | None) -> None:
        if not self.updating or self.interrupted:
            raise ExporterError("interrupted")
        self.interrupted = True


def run_sync(
    name: str | None,
    overrides: Sequence[str],
    manifests: Sequence[str],
    namespace: str,
    metrics_file: Path | None,
    rerun: str,
) -> None:
    metrics, started, succeeded = Metrics(name or ""), time.monotonic(), False
    problems: list[str] = []
    try:
        stack = choose_stack(name, overrides, manifests)
        metrics.stack = stack.name
        _sync(stack, namespace, rerun, metrics)
        succeeded = True
    except ExporterError as error:
        problems += error.problems
    finally:
        metrics.finished(succeeded, time.monotonic() - started)
        try:
            if metrics_file:
                write_metrics(metrics_file, metrics)
        except ExporterError as error:
            problems += error.problems
    if problems:
        raise ExporterError(*problems)


def _sync(stack: StackChoice, namespace: str, rerun: str, metrics: Metrics) -> None:
    signals = _Signals()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signals.handle)
    engine = Engine(stack.name, stack.config.directory, signals)
    survey = take_survey(engine, stack, rerun, namespace)
    metrics.plan = survey.plan
    log_findings(survey.plan)
    if not survey.needs_update and not guard_texts(survey.plan):
        log.info("Nothing to do: %s up to date.", counted(len(survey.plan.entries), "key"))
    for _ in range(MOST_UPDATES):
        if not survey.needs_update:
            break
        apply(engine, stack, survey)
        if not survey.needs_another:
            break
        if signals.interrupted:
            raise ExporterError("interrupted")
        survey = survey_again(engine, survey)
        metrics.plan = survey.plan
    else:
        raise ExporterError(
            f"the state of {stack.name} does not settle; see what `pulumi up` says", *guard_texts(survey.plan)
        )
    if texts := guard_texts(survey.plan):
        raise ExporterError(*texts)
