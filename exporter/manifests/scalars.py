"""The types that kubectl gives to YAML scalars: those of go-yaml v2, after a trip through JSON."""

import base64
import math
import re
import struct
from decimal import Decimal

Scalar = str | int | float | bool | None

_WORDS: dict[str, Scalar] = {
    **dict.fromkeys(("y", "Y", "yes", "Yes", "YES", "true", "True", "TRUE", "on", "On", "ON"), True),
    **dict.fromkeys(("n", "N", "no", "No", "NO", "false", "False", "FALSE", "off", "Off", "OFF"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
    **dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan),
    **dict.fromkeys((".inf", ".Inf", ".INF", "+.inf", "+.Inf", "+.INF"), math.inf),
    **dict.fromkeys(("-.inf", "-.Inf", "-.INF"), -math.inf),
}
_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]+|0[bB][01]+|0[oO][0-7]+|(?P<octal>0[0-7]*)|[1-9][0-9]{0,19})")
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_STANDARD_TAG = "tag:yaml.org,2002:"
_TAG_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "null": (type(None),)}


def resolve_plain(text: str) -> Scalar:
    """The value of an unquoted scalar. Integral floats are still floats, since they differ as keys."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    # After a leading dot, an underscore is allowed only between digits.
    digits = re.sub("(?<=[0-9])_(?=[0-9])", "", text) if text[0] == "." else text.replace("_", "")
    if integer := _INTEGER.fullmatch(digits):
        number = int(digits, 8 if integer["octal"] else 0)
        if -(2**63) <= number < 2**64:
            return number
    if _FLOAT.fullmatch(digits) and math.isfinite(real := float(digits)):
        return real
    return text


def resolve_tagged(text: str, tag: str) -> Scalar:
    """The value of a scalar with an explicit tag. Unknown tags leave it as text."""
    name = tag.removeprefix(_STANDARD_TAG)
    if name == "binary":
        try:
            return base64.b64decode(text.replace("\n", ""), validate=True).decode(errors="replace")
        except ValueError:
            raise ValueError("a !!binary value is not base64; fix it or remove the tag") from None
    if name not in _TAG_TYPES:
        return text
    value = resolve_plain(text)
    if type(value) not in _TAG_TYPES[name]:
        raise ValueError(f"{text[:60]!r} is not a !!{name}; fix it or remove the tag")
    return value


def whole_if_integral(number: float) -> int | float:
    """JSON does not tell 30080.0 from 30080."""
    return int(number) if number.is_integer() and abs(number) < 2**63 else number


def key_text(key: str | int | float | bool) -> str:
    """The JSON key that a YAML key becomes."""
    if isinstance(key, bool):
        return "true" if key else "false"
    return _float_key(key) if isinstance(key, float) else str(key)


def _float_key(number: float) -> str:
    """Go's shortest %g of the number as a 32-bit float."""
    if math.isnan(number):
        return ".nan"
    if abs(number) > 3.4e38:
        return ".inf" if number > 0 else "-.inf"
    single = struct.pack("f", number)
    (rounded,) = struct.unpack("f", single)
    candidates = (f"{rounded:.{places}e}" for places in range(9))
    shortest = next(text for text in candidates if struct.pack("f", float(text)) == single)
    return f"{Decimal(shortest):f}" if -4 <= int(shortest.partition("e")[2]) < 6 else shortest
