"""A route as its object asks for it, before addresses and clashes are settled."""

import json
import re
from dataclasses import dataclass
from typing import Any

from exporter.model import go_json
from exporter.model.fields import CHECK_PATH_PATTERN, HOST_PATTERN, MAX_PATH_LENGTH, PATH_PATTERN
from exporter.model.findings import Broken, quoted
from exporter.model.routes import Route

_MAX_HOST_LENGTH = 253


@dataclass(frozen=True)
class AddressWish:
    """What an object that listens on its own address asks of the pools."""

    requested: str = ""
    versions: tuple[int, ...] = ()  # the IP versions that it would like, the first one most
    needs_all: bool = False
    also_requested: str = ""  # of the other IP version
    sharing_key: str = ""  # a namespace's objects with the same key get one address, if their ports allow it


@dataclass(frozen=True)
class Draft:
    owner: str
    balancer: str
    route: Route  # with `wish`, its listeners have no address yet
    wish: AddressWish | None = None
    by_rule: bool = False  # it is served with whichever rules it wins, instead of whole or not at all


def checked_host(text: str, where: str) -> str:
    host = text.lower().removesuffix(".")
    if len(host) > _MAX_HOST_LENGTH or not re.fullmatch(HOST_PATTERN, host):
        raise Broken(f"{where} is {quoted(text)}, which is not a host name; write one such as shop.example.net")
    return host


def wildcard_of(host: str) -> str:
    return "*." + host.partition(".")[2]


def is_secret_name(text: str) -> bool:
    """The API server does not check a `secretName`, and it becomes part of a URL."""
    return bool(re.fullmatch("[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", text))


def checked_path(text: str, where: str, query: bool = False) -> str:
    if len(text) > MAX_PATH_LENGTH or not re.fullmatch(CHECK_PATH_PATTERN if query else PATH_PATTERN, text):
        raise Broken(
            f"{where} is {quoted(text)}, which is not a URL path of at most {MAX_PATH_LENGTH} characters; "
            "start it with / and percent-encode spaces, quotes and the like"
        )
    return text


def checked_port(port: int, where: str) -> int:
    if not 1 <= port <= 65535:
        raise Broken(f"{where} is {port}, so no route can be made; use 1 to 65535")
    return port


def route_attributes(attributes: dict[str, Any] | None) -> dict[str, Any]:
    """Sorted, and with 3 for 3.0, as a template would want to print them."""
    found: dict[str, Any] = json.loads(go_json.dumps(attributes)) if attributes else {}
    return found
