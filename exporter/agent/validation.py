"""Has HAProxy and keepalived check their files, and finds what is to blame."""

import re
from dataclasses import dataclass
from pathlib import Path

from exporter.agent.programs import complaints, find_program
from exporter.errors import ExporterError
from exporter.targets.haproxy.certificates import Certificates
from exporter.targets.haproxy.rendering import Rendered


@dataclass(frozen=True)
class Objection:
    summary: str
    routes: dict[str, str]  # the reason for each key
    certificates: dict[str, str]


def check_haproxy(generation: Path, rendered: Rendered, certificates: Certificates) -> Objection | None:
    config = generation / "haproxy.cfg"
    output = complaints([find_program("haproxy"), "-c", "-f", str(config)], generation.parents[1])
    if output is None:
        return None
    alerts = [re.sub(r"^.*?\) : (config : )?", "", line) for line in output if line.startswith("[ALERT]")] or output
    alerts = [line.replace(f"{generation}/", "")[:400] for line in alerts]
    lines = rendered.files["haproxy.cfg"].splitlines()
    routes: dict[str, str] = {}
    bad_certificates = {}
    for alert in alerts:
        for name in certificates.names if "crt-list" in alert else ():
            if f"'{certificates.folder}/{name}'" in alert:
                bad_certificates[name] = f"HAProxy refuses it: {alert}"
        for section in _sections_named(alert, lines):
            if section in rendered.owners and not bad_certificates:
                routes.setdefault(rendered.owners[section], f"HAProxy refuses it: {alert}")
    return Objection(f"haproxy -c refuses the new files: {' '.join(alerts[:3])}", routes, bad_certificates)


def check_keepalived(generation: Path) -> None:
    command = [find_program("keepalived"), "-t", "-f", str(generation / "keepalived.conf")]
    if output := complaints(command, generation):
        raise ExporterError(f"keepalived -t refuses the new file: {' '.join(output[:3])}")


def _sections_named(alert: str, lines: list[str]) -> list[str]:
    if place := re.search(r"haproxy\.cfg:(\d+)", alert):
        heading = next((line for line in reversed(lines[: int(place[1])]) if line[:1].isalpha()), "")
        return heading.split()[1:]
    return re.findall(r"[-\w.]+(?::[-\w.]*)+", alert)
