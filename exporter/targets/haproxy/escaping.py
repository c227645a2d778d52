"""Makes any text one word of an HAProxy file, or refuses it."""

import hashlib
import re
from typing import Any

from jinja2 import Undefined

_SPECIAL = re.compile(r"[^-A-Za-z0-9_./:@+=,*?&%]")
# HAProxy reads these as syntax however they are quoted.
_SYNTAX = re.compile(r"[-!].*|[{}]|if|unless|or|\|\|", re.IGNORECASE)


class UnsafeValue(ValueError):
    """No escaping would make HAProxy take this value as text."""


class Literal(str):
    """Text for a place where HAProxy does not expand `%`."""


def word(text: str) -> str:
    """Hexadecimal escapes mean the same bare and between double quotes, and are inert between single quotes."""
    return _SPECIAL.sub(lambda found: "".join(f"\\x{byte:02x}" for byte in found[0].encode()), text)


def printed(value: Any) -> str:
    """What `{{ value }}` writes in an operator's template: one word, or one for each item of a list."""
    if isinstance(value, list | tuple) and value:
        return " ".join(map(printed, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        value = str(value)
    if value is None or isinstance(value, Undefined):
        raise UnsafeValue("the template prints a value that is not set")
    if not isinstance(value, str) or not value:
        raise UnsafeValue(f"the template prints {value!r:.60}, which is empty or not text")
    if not value.isprintable():
        raise UnsafeValue(f"the template prints {value!r:.60}, which holds a line break or control character")
    if _SYNTAX.fullmatch(value):
        raise UnsafeValue(f"the template prints {value!r:.60}, which HAProxy would take for a flag or keyword")
    return word(value if isinstance(value, Literal) else value.replace("%", "%%"))


def literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [literal(each) for each in value]
    return Literal(value) if isinstance(value, str) else value


def digest(*texts: str, length: int = 24) -> str:
    """Stands for any text in a name. At the default length, no tenant can make one that equals another's."""
    return hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()[:length]
