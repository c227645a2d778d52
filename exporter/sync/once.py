"""One `sync`, from its options to its metrics file."""

import logging
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from exporter.errors import ExporterError
from exporter.report.wording import counted
from exporter.sync.converge import guard_texts, log_findings
from exporter.sync.engine import Supervision
from exporter.sync.metrics import Metrics, write_metrics
from exporter.sync.selection import choose_stack
from exporter.sync.ways import ThroughTheEngine, WritingThrough

log = logging.getLogger(__name__)

# A dead leader's lock, pending operations, a provider's new settings, the drift that those hid, and the targets.
MOST_UPDATES = 5


class _Signals:
    """Lets the engine save its state and release its lock before this process ends."""

    def __init__(self, supervision: Supervision) -> None:
        self._supervision = supervision
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._handle)

    def _handle(self, _number: int, _frame: FrameType | None) -> None:
        if not self._supervision.updating or self._supervision.interrupted:
            raise ExporterError("interrupted")
        self._supervision.interrupted = True


def run_sync(
    name: str | None,
    overrides: Sequence[str],
    manifests: Sequence[str],
    namespace: str,
    metrics_file: Path | None,
    rerun: str,
    write_through: bool = False,
) -> None:
    metrics, started, succeeded = Metrics(name or ""), time.monotonic(), False
    problems: list[str] = []
    try:
        stack = choose_stack(name, overrides, manifests)
        metrics.stack = stack.name
        with (WritingThrough if write_through else ThroughTheEngine)(stack, namespace, rerun) as way:
            _sync(way, metrics)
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


def _sync(way: ThroughTheEngine, metrics: Metrics) -> None:
    supervision = way.engine.supervision
    _Signals(supervision)
    survey = way.first_survey()
    metrics.plan = survey.plan
    log_findings(survey.plan)
    if not (way.has_written or survey.needs_update or guard_texts(survey.plan)):
        log.info("Nothing to do: %s up to date.", counted(len(survey.plan.entries), "key"))
    for _ in range(MOST_UPDATES):
        if not survey.needs_update or (way.update(survey) and not survey.needs_another):
            break
        if supervision.interrupted:
            raise ExporterError("interrupted")
        survey = way.next_survey(survey)
        metrics.plan = survey.plan
    else:
        raise ExporterError(
            f"the state of {way.engine.stack} does not settle; see what `pulumi up` says", *guard_texts(survey.plan)
        )
    way.finish(survey)
    if texts := guard_texts(survey.plan):
        raise ExporterError(*texts)
