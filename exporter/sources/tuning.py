"""The annotations that tune a backend. As in ingress-nginx, a bad timeout or cookie leaves the default in place."""

import re
from collections.abc import Mapping
from typing import Any

from exporter.model.annotations import describe, spelling
from exporter.model.fields import COOKIE_PATTERN, MAX_COOKIE_SECONDS, MAX_SECONDS
from exporter.model.findings import Broken
from exporter.model.routes import Cookie
from exporter.sources.backends import BackendMaker

DEFAULT_COOKIE = "INGRESSCOOKIE"
DEFAULT_READ_SECONDS = 60
# Whether each is TLS, and whether it is HTTP/2.
_PROTOCOLS = {
    "HTTP": (False, False),
    "AUTO_HTTP": (False, False),
    "HTTPS": (True, False),
    "GRPC": (False, True),
    "GRPCS": (True, True),
}


def backend_protocol(notes: Mapping[str, str]) -> tuple[bool, bool] | None:
    name = spelling(notes, "backend-protocol")
    if name not in notes:
        return None
    if (text := notes[name].strip().upper()) not in _PROTOCOLS:
        raise Broken(f"{describe(notes, name)}; use HTTP, HTTPS, GRPC or GRPCS")
    return _PROTOCOLS[text]


def timeouts(notes: Mapping[str, str], maker: BackendMaker) -> dict[str, Any]:
    """A backend's fields. It has one limit for silence in both directions, so the longer one counts."""
    connect, read, send = (
        _seconds(notes, f"proxy-{part}-timeout", MAX_SECONDS, maker) for part in ("connect", "read", "send")
    )
    longer = send if send and send > (read or DEFAULT_READ_SECONDS) else read
    return {"connect_timeout": connect, "read_timeout": longer}


def cookie(notes: Mapping[str, str], maker: BackendMaker) -> Cookie | None:
    affinity, named = spelling(notes, "affinity"), spelling(notes, "session-cookie-name")
    ages = ("session-cookie-max-age", "session-cookie-expires")
    if notes.get(affinity, "").strip().lower() != "cookie":
        for name in filter(notes.__contains__, [affinity, named, *(spelling(notes, each) for each in ages)]):
            maker.findings.warn(maker.owner, f'{describe(notes, name)}, which has no effect without affinity: "cookie"')
        return None
    name = notes.get(named, DEFAULT_COOKIE).strip()
    if not re.fullmatch(COOKIE_PATTERN, name):
        name = DEFAULT_COOKIE
        maker.findings.warn(
            maker.owner, f"{describe(notes, named)}, so {name} is used; write up to 64 letters, digits, _, - or dots"
        )
    max_age, expires = (_seconds(notes, each, MAX_COOKIE_SECONDS, maker) for each in ages)
    return Cookie(name=name, max_age=max_age or expires)


def _seconds(notes: Mapping[str, str], ending: str, most: int, maker: BackendMaker) -> int | None:
    name = spelling(notes, ending)
    if name not in notes:
        return None
    found = re.fullmatch("0*([1-9][0-9]{0,17})s?", notes[name].strip())
    if not found:
        maker.findings.warn(maker.owner, f'{describe(notes, name)}, which has no effect; write seconds, such as "600"')
        return None
    if int(found[1]) > most:
        maker.findings.warn(maker.owner, f"{describe(notes, name)}, which counts as the most, {most}; lower it")
    return min(int(found[1]), most)
