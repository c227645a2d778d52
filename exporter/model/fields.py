"""Field types of the stored model. What passes them holds no line break or control character."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import unquote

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
ACME_PATH = "/.well-known/acme-challenge/"
COOKIE_PATTERN = r"^[A-Za-z0-9_][-A-Za-z0-9_.]{0,63}$"
PROVIDER_ID_PATTERN = r"^[A-Za-z0-9][-A-Za-z0-9_.:/]{0,511}$"
ZONE_PATTERN = r"^[A-Za-z0-9][-A-Za-z0-9_.]{0,62}$"
PUBLIC_KEY_PATTERN = r"^age1[a-z0-9]{58}$"
MAX_SECONDS = 86400
MAX_COOKIE_SECONDS = 2**31 - 1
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


def normal_path(path: str) -> str:
    """RFC 3986: an escaped unreserved character is that character, and other escapes are in upper case."""

    def normal(escape: re.Match[str]) -> str:
        character = unquote(escape[0])
        return character if re.fullmatch("[-A-Za-z0-9._~]", character) else escape[0].upper()

    return re.sub("%[0-9A-Fa-f]{2}", normal, path) if "%" in path else path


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
Seconds = Annotated[int, Field(ge=1, le=MAX_SECONDS)]
Percent = Annotated[int, Field(ge=0, le=100)]
CookieName = Annotated[str, StringConstraints(pattern=COOKIE_PATTERN)]
ProviderId = Annotated[str, StringConstraints(pattern=f"^$|{PROVIDER_ID_PATTERN}")]
Zone = Annotated[str, StringConstraints(pattern=f"^$|{ZONE_PATTERN}")]
Fingerprint = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
PublicKey = Annotated[str, StringConstraints(pattern=PUBLIC_KEY_PATTERN)]
Base64 = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9+/]*={0,2}$")]
