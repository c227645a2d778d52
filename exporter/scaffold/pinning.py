"""Pins service-exporter, which is on no registry, so that a project installs on another machine."""

import base64
import hashlib
import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from exporter.errors import ExporterError

NAME = "service-exporter"
_PACKAGE = Path(__file__).parents[1]
_WHEEL = "Wheel-Version: 1.0\nGenerator: service-exporter\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_VARIABLES = re.compile(r"\$\{\w+\}(:\$\{\w+\})?")


@dataclass(frozen=True)
class Pin:
    requirement: str  # a line of requirements.txt
    files: dict[str, bytes] = field(default_factory=dict)  # what the project must carry for it


def installed_source() -> Pin:
    return source_from(json.loads(metadata.distribution(NAME).read_text("direct_url.json") or "{}"))


def source_from(origin: dict[str, Any]) -> Pin:
    """`origin` is pip's direct_url.json. Whatever only this machine can reach is packed into the project."""
    if (vcs := origin.get("vcs_info")) and not origin["url"].startswith("file:"):
        folder = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
        return Pin(f"{NAME} @ {vcs['vcs']}+{_without_credentials(origin['url'])}@{vcs['commit_id']}{folder}")
    return _vendored(*_pack_wheel())


def named_source(text: str) -> Pin:
    if re.fullmatch(r"(git\+(https?|ssh|file)|https?)://[^\s\[\]]+", text):
        if _without_credentials(text) != text:
            raise ExporterError("--source holds credentials, which would be committed; give the URL without them")
        if text.startswith("git+") and "@" not in urlsplit(text).path:
            raise ExporterError(f"--source {text} is not pinned; end it with @ and a commit or a tag")
        return Pin(f"{NAME} @ {text}")
    path = Path(text)
    if not re.fullmatch(r"service_exporter-[\w.+!-]+\.whl", path.name) or not zipfile.is_zipfile(path):
        raise ExporterError(
            f"--source {text!r:.200}: name a wheel of {NAME}, or a URL such as git+https://HOST/REPO@v1"
        )
    return _vendored(path.name, path.read_bytes())


def dependency_pins() -> list[str]:
    """Everything that service-exporter needs, directly or not, at the installed version."""
    pins: dict[str, str] = {}
    pending, seen = [(NAME, "")], set()
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        try:
            distribution = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            raise ExporterError(f"{name} is not installed, so it cannot be pinned; install {NAME} again") from None
        pins[name] = distribution.version
        for each in map(Requirement, distribution.requires or []):
            if each.marker is None or each.marker.evaluate({"extra": extra}):
                pending += [(canonicalize_name(each.name), option) for option in ("", *each.extras)]
    return [f"{name}=={version}" for name, version in sorted(pins.items()) if name != NAME]


def _without_credentials(url: str) -> str:
    """Keeps what is no secret: SSH's user name, and the ${VARIABLES} that pip fills in."""
    parts = urlsplit(url)
    user, _, host = parts.netloc.rpartition("@")
    if not user or _VARIABLES.fullmatch(user):
        return url
    kept = f"{user.partition(':')[0]}@" if parts.scheme.endswith("ssh") else ""
    return url.replace(parts.netloc, kept + host, 1)


def _vendored(name: str, wheel: bytes) -> Pin:
    return Pin(f"./vendor/{name}", {f"vendor/{name}": wheel})


def _pack_wheel() -> tuple[str, bytes]:
    """Of the code that is running. The wheel or checkout that it came from may have changed or gone."""
    distribution = metadata.distribution(NAME)
    stem = f"service_exporter-{distribution.version}"
    files = {
        path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes()
        for path in sorted(_PACKAGE.rglob("*"))
        if (path.suffix in (".py", ".typed") or "templates" in path.relative_to(_PACKAGE).parts)
        and path.suffix != ".pyc"
        and path.is_file()
    }
    described = {
        "METADATA": distribution.read_text("METADATA") or distribution.read_text("PKG-INFO"),
        "entry_points.txt": distribution.read_text("entry_points.txt"),
        "WHEEL": _WHEEL,
    }
    files |= {f"{stem}.dist-info/{name}": (text or "").encode() for name, text in described.items()}
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)  # undated, so the same code gives the same bytes
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", packed.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
