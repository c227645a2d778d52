"""Field types of the stored model. What passes them holds no line break or control character."""

import ipaddress
from typing import Annotated

from pydantic import AfterValidator, Field, PlainSerializer, StringConstraints

# Stands for a node port that the API server has yet to choose. It appears in previews, never in Consul.
UNASSIGNED = -1
UNASSIGNED_TEXT = "(not yet assigned)"

_LABEL = r"[a-z0-9_]([-a-z0-9_]{0,61}[a-z0-9_])?"
HOST_PATTERN = rf"^(\*\.)?{_LABEL}(\.{_LABEL})*$"
# The characters that a URL can carry unencoded. Some of them, such as $ % and ', still need escaping in HAProxy.
PATH_PATTERN = r"^/[-A-Za-z0-9._~!$&'()*+,;=:@%/\[\]]*$"
CHECK_PATH_PATTERN = r"^/[-A-Za-z0-9._~!$&'()*+,;=:@%/\[\]?]*$"
MAX_PATH_LENGTH = 1024
INTERFACE = r"[A-Za-z0-9][-A-Za-z0-9_.]{0,14}"


def canonical_address(text: str) -> str:
    if "%" in text:
        raise ValueError(f"{text!r} has a zone, which a balancer cannot use")
    return str(ipaddress.ip_address(text))


def is_address(text: str) -> bool:
    try:
        canonical_address(text)
    except ValueError:
        return False
    return True


def canonical_network(text: str) -> str:
    if "%" in text:
        raise ValueError(f"{text!r} has a zone, which a balancer cannot use")
    return str(ipaddress.ip_network(text, strict=False))


Address = Annotated[str, AfterValidator(canonical_address)]
Network = Annotated[str, AfterValidator(canonical_network)]
Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][-A-Za-z0-9_.]*$", max_length=512)]
Host = Annotated[str, StringConstraints(pattern=HOST_PATTERN, max_length=512)]
HostHeader = Annotated[str, StringConstraints(pattern=r"^[-A-Za-z0-9_.:\[\]]+$", max_length=260)]
UrlPath = Annotated[str, StringConstraints(pattern=PATH_PATTERN, max_length=MAX_PATH_LENGTH)]
CheckPath = Annotated[str, StringConstraints(pattern=CHECK_PATH_PATTERN, max_length=MAX_PATH_LENGTH)]
Port = Annotated[int, Field(ge=1, le=65535)]
NodePort = Annotated[
    int,
    Field(ge=UNASSIGNED, le=65535),
    PlainSerializer(lambda port: UNASSIGNED_TEXT if port == UNASSIGNED else port, when_used="json"),
]
Seconds = Annotated[int, Field(ge=1, le=86400)]
