"""Has HAProxy and keepalived check their files, and finds what is to blame."""

import re
from dataclasses import dataclass
from pathlib import Path

from exporter.agent.programs import complaints, find_program
from exporter.errors import ExporterError
from exporter.targets.haproxy.certificates import Certificates
from exporter.targets.haproxy.rendering import Rendered

_MAX_ALERT = 400


@dataclass(frozen=True)
class Refusal:
    summary: str
    routes: dict[str, str]  # the reason for each key
    certificates: dict[str, str]


def check_haproxy(generation: Path, rendered: Rendered, certificates: Certificates) -> Refusal | None:
    config = generation / "haproxy.cfg"
    output = complaints([find_program("haproxy"), "-c", "-f", str(config)], generation.parents[1])
    if output is None:
        return None
    alerts = [alert.replace(f"{generation}/", "") for alert in alerts_in(output)]
    lines = rendered.files["haproxy.cfg"].splitlines()
    routes: dict[str, str] = {}
    bad_certificates = {}
    for alert in alerts:
        why = f"HAProxy refuses it: {alert[:_MAX_ALERT]}"
        for name in certificates.names:
            if f"'{Path(certificates.folder or '', name)}'" in alert:
                bad_certificates[name] = why
        for section in _sections_named(alert, lines):
            if section in rendered.owners and not bad_certificates:
                routes.setdefault(rendered.owners[section], why)
    summary = " ".join(alert[:_MAX_ALERT] for alert in alerts[:3])
    return Refusal(f"haproxy -c refuses the new files: {summary}", routes, bad_certificates)


def alerts_in(output: list[str]) -> list[str]:
    """Each of HAProxy's alerts as one line. Since 3.0 an alert may go on for several, and name its file in the last."""
    messages = re.split(r"^(?=\[[A-Z]+\])", "\n".join(output), flags=re.MULTILINE)
    alerts = [" ".join(each.splitlines()) for each in messages if each.startswith("[ALERT]")]
    return [re.sub(r"^.*?\) : (config : )?", "", each) for each in alerts] or output


def check_keepalived(generation: Path) -> None:
    command = [find_program("keepalived"), "-t", "-f", str(generation / "keepalived.conf")]
    if output := complaints(command, generation):
        raise ExporterError(f"keepalived -t refuses the new file: {' '.join(output[:3])}")


def _sections_named(alert: str, lines: list[str]) -> list[str]:
    if place := re.search(r"haproxy\.cfg:(\d+)", alert):
        heading = next((line for line in reversed(lines[: int(place[1])]) if line[:1].isalpha()), "")
        return heading.split()[1:]
    return re.findall(r"[-\w.]+(?::[-\w.]*)+", alert)
