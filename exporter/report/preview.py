"""What `pulumi preview` says beside the engine's own diff, which shows a changed key only as its whole new value."""

from collections.abc import Mapping

from exporter.errors import ExporterError
from exporter.model.annotations import BOOLEANS
from exporter.model.findings import Finding
from exporter.pipeline import Run
from exporter.report.table import report_lines
from exporter.report.wording import counted, plain

_MOST_ROWS = 50


def preview_text(run: Run) -> str:
    return "\n".join(plain(text) for text, _ in report_lines(run, _MOST_ROWS) if text)


def strict_failure(run: Run, environ: Mapping[str, str]) -> str | None:
    """Why a strict preview fails, if it does."""
    if not (_is_strict(run, environ) and (errors := new_errors(run))):
        return None
    objects = sorted({each.object for each in errors})
    return (
        f"the preview is strict, and has {counted(len(errors), 'new error')}, in {', '.join(objects[:5])}"
        f"{' and others' if len(objects) > 5 else ''}. `pulumi up --skip-preview` would still apply everything else."
    )


def new_errors(run: Run) -> list[Finding]:
    """Those that the overlay brings. Without one, those of objects that had none at the stack's last update."""
    known = () if run.baseline else run.inputs.stack.outputs.get("objectsWithErrors", ())
    return [each for each in run.plan.errors if run.is_new(each) and each.object not in known]


def _is_strict(run: Run, environ: Mapping[str, str]) -> bool:
    if not (text := environ.get("EXPORTER_STRICT")):
        return run.plan.settings.strict
    if text not in BOOLEANS:
        raise ExporterError(f"EXPORTER_STRICT is {text!r:.50}; write true or false")
    return BOOLEANS[text]
