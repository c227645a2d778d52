"""Has HAProxy check a rendered file. Templates, and tenants' attributes in them, can make one that does not start."""

import tempfile
from pathlib import Path

from exporter.agent.programs import find_program
from exporter.agent.validation import check_haproxy
from exporter.errors import ExporterError
from exporter.targets.haproxy.certificates import Certificates
from exporter.targets.haproxy.rendering import Rendered


def validate(balancer: str, rendered: Rendered) -> list[str]:
    """Returns warnings. It alters no file, since a tree must not depend on the host that rendered it."""
    try:
        find_program("haproxy")
    except ExporterError:
        return ["haproxy is not on PATH, so the templates' lines are unchecked; install it"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "balancers", balancer)
        folder.mkdir(parents=True)
        for name, text in rendered.files.items():
            (folder / name).write_text(text, encoding="utf-8")
        objection = check_haproxy(folder, rendered, Certificates())
    if objection is None:
        return []
    problems = [f"{key}: {why}" for key, why in objection.routes.items()] or [objection.summary]
    remedy = "Correct the attributes or the templates, or pass --no-validate if only this host is at fault."
    raise ExporterError(*(f"balancer {balancer}: {each.rstrip('.')}. {remedy}" for each in problems))
