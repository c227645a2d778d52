"""Pins service-exporter, which is on no registry, so that a project installs on another machine."""

import json
import re
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from wheel.wheelfile import WheelFile  # type: ignore[import-untyped]

from exporter.errors import ExporterError
from exporter.frozen import frozen

NAME = "service-exporter"
_PACKAGE = Path(__file__).parents[1]
_WHEEL = "Wheel-Version: 1.0\nGenerator: service-exporter\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
_VARIABLES = re.compile(r"\$\{\w+\}(:\$\{\w+\})?")


@frozen
class Pin:
    requirement: str  # a line of requirements.txt
    files: dict[str, bytes] = field(default_factory=dict)  # what the project must carry for it


def installed_pin() -> Pin:
    return pin_from(json.loads(metadata.distribution(NAME).read_text("direct_url.json") or "{}"))


def pin_from(origin: dict[str, Any]) -> Pin:
    """`origin` is pip's direct_url.json. Whatever only this machine can reach is packed into the project."""
    if (vcs := origin.get("vcs_info")) and not origin["url"].startswith("file:"):
        folder = f"#subdirectory={origin['subdirectory']}" if origin.get("subdirectory") else ""
        return Pin(f"{NAME} @ {vcs['vcs']}+{_without_credentials(origin['url'])}@{vcs['commit_id']}{folder}")
    return _vendored(*_pack_wheel())


def named_pin(text: str) -> Pin:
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


def with_extras(requirement: str, extras: Sequence[str]) -> str:
    if not extras:
        return requirement
    name, separator, url = requirement.partition(" @ ")
    return f"{name}[{','.join(extras)}]{separator}{url}"


def dependency_pins(extras: Sequence[str] = ()) -> list[str]:
    """Everything that service-exporter needs, directly or not, at the installed version."""
    return [f"{name}=={version}" for name, version in _installed_versions(extras).items()]


def plugin_versions(extras: Sequence[str] = ()) -> dict[str, str]:
    """Each of Pulumi's SDKs goes with the plugin of its own name and version."""
    versions = _installed_versions(extras).items()
    return {name.removeprefix("pulumi-"): version for name, version in versions if name.startswith("pulumi-")}


def uninstalled(extras: Sequence[str]) -> list[str]:
    """The extras whose SDK is missing here, so that there is no version to pin."""
    return [
        extra
        for extra in extras
        if not all(_is_installed(requirement.name) for requirement in _requirements(NAME, extra))
    ]


def unpinned_notes(extras: Sequence[str]) -> list[str]:
    return [
        f"The SDK for {extra} is not installed here, so requirements.txt asks for it without pinning it. "
        "Once .venv is built, run `.venv/bin/service-exporter upgrade`."
        for extra in uninstalled(extras)
    ]


def _installed_versions(extras: Sequence[str]) -> dict[str, str]:
    versions: dict[str, str] = {}
    pending, seen = [(NAME, extra) for extra in {"", *extras} - {*uninstalled(extras)}], set()
    while pending:
        name, extra = wanted = pending.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        if not _is_installed(name):
            raise ExporterError(f"{name} is not installed, so it cannot be pinned; install {NAME} again")
        versions[name] = _distribution_facts(name)[0]
        for requirement in _requirements(name, extra):
            pending += [(canonicalize_name(requirement.name), option) for option in ("", *requirement.extras)]
    return {name: versions[name] for name in sorted(versions) if name != NAME}


def _requirements(name: str, extra: str) -> list[Requirement]:
    return [
        required
        for required in _distribution_facts(name)[1]
        if not required.marker or required.marker.evaluate({"extra": extra})
    ]


def _is_installed(name: str) -> bool:
    return bool(_distribution_facts(name)[0])


@cache
def _distribution_facts(name: str) -> tuple[str, list[Requirement]]:
    """Its version, which is empty if it is not installed, and what it requires."""
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return "", []
    return distribution.version, list(map(Requirement, distribution.requires or []))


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
    with tempfile.TemporaryDirectory() as folder:
        wheel = Path(folder, f"{stem}-py3-none-any.whl")
        with WheelFile(wheel, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return wheel.name, wheel.read_bytes()
