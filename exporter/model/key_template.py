"""`servicesKeyTemplate`: the part of Go's text/template that makes sense in a key.

That is text, fields, `id`, literals, comments, trim markers, `if`/`else if`/`else`, pipes, parentheses and the
functions below. Anything else is refused, never guessed at.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

Value = str | int | bool
Fields = Mapping[str, Value]
Expression = Callable[[Fields], Value]

MAX_LENGTH = 16_384
MAX_LEVELS = 200

# Each field with a value of its type, to try a template on before any Service is read.
_SAMPLE: Fields = {
    **dict.fromkeys(
        "Id ClusterId Namespace Name PortName DNSName HealthCheckPath BackendProtocol LoadBalancerClass IngressSNI "  # noqa: SIM905
        "IdPrefix".split(),
        "text",
    ),
    **dict.fromkeys(("Port", "HealthCheckPort", "LoadBalancerListenPort", "Version"), 1),
    **dict.fromkeys(("ServicePerCluster", "ProxyProtocol"), True),
}
_STRING = r'"(?:[^"\\]|\\.)*"|`[^`]*`'
_ACTION = re.compile(rf"(?:\s*\{{\{{-\s|\{{\{{)(/\*.*?\*/|(?:{_STRING}|[^\"`])*?)(?:\s-\}}\}}\s*|\}}\}})", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|[()|]|[^\s()|]+")
_ATTRIBUTE = "CustomAttrs."


def _text(value: Value) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _printf(pattern: Value, *values: Value) -> str:
    verbs = [verb for verb in re.findall(r"%.?", str(pattern)) if verb != "%%"]
    fits = {"%s": (str,), "%d": (int,), "%t": (bool,), "%v": (str, int, bool)}
    if len(verbs) != len(values) or any(
        type(v) not in fits.get(verb, ()) for verb, v in zip(verbs, values, strict=True)
    ):
        raise ValueError("printf takes one of %s, %d, %t and %v for each value, of the value's type")
    remaining = iter(values)
    return re.sub(r"%.", lambda verb: "%" if verb[0] == "%%" else _text(next(remaining)), str(pattern))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "or": lambda first, *rest: next(filter(None, (first, *rest)), (first, *rest)[-1]),
    "and": lambda first, *rest: next((value for value in (first, *rest) if not value), (first, *rest)[-1]),
    "not": lambda value: not value,
    "eq": lambda value, other, *others: value in (other, *others),
    "ne": lambda value, other: value != other,
    "printf": _printf,
}


def attribute_fields(attributes: Mapping[str, object] | None) -> dict[str, Value]:
    """The custom attributes that a template can name, as `.CustomAttrs.tier`."""
    return {_ATTRIBUTE + name: value for name, value in (attributes or {}).items() if isinstance(value, str | bool)}


@lru_cache(maxsize=64)
def parse_template(template: str) -> Callable[[Fields], str]:
    """Raises ValueError, as does the result for a record that it cannot be applied to."""
    if len(template) > MAX_LENGTH:
        raise ValueError(f"it is longer than the limit of {MAX_LENGTH:,} characters")
    texts_and_actions = _ACTION.split(template or "{{ id }}")
    # Each of these can add a level to the recursion below.
    tokens = (token for action in texts_and_actions[1::2] for token in _TOKEN.findall(action))
    if sum(token in ("(", "|", "if") for token in tokens) > MAX_LEVELS:
        raise ValueError(f"it has more than the limit of {MAX_LEVELS} parentheses, pipes and ifs in all")
    parts = iter(texts_and_actions)
    render, end = _block(parts)
    if end is not None:
        raise ValueError(f"{{{{ {end[0]} }}}} has no matching {{{{ if }}}}")
    return lambda fields: _text(render(fields))


def _block(parts: Iterator[str]) -> tuple[Expression, list[str] | None]:
    """Up to the next `else` or `end`, which is returned too. Parts alternate between text and actions."""
    pieces: list[Expression] = []
    end = None
    for text in parts:
        if "{{" in text:
            raise ValueError("a {{ is never closed; end it with }}")
        pieces.append(_constant(text))
        action = next(parts, None)
        if action is None or action.startswith("/*"):
            continue
        tokens = _TOKEN.findall(action)
        if tokens[:1] in (["else"], ["end"]):
            end = tokens
            break
        pieces.append(_conditional(tokens[1:], parts) if tokens[:1] == ["if"] else _whole_pipeline(tokens))
    return (lambda fields: "".join(_text(piece(fields)) for piece in pieces)), end


def _conditional(tokens: list[str], parts: Iterator[str]) -> Expression:
    condition = _whole_pipeline(tokens)
    then, end = _block(parts)
    otherwise = _constant("")
    if end and end[:2] == ["else", "if"]:
        otherwise, end = _conditional(end[2:], parts), ["end"]
    elif end == ["else"]:
        otherwise, end = _block(parts)
    if end != ["end"]:
        raise ValueError("an {{ if }} has no {{ end }}")
    return lambda fields: then(fields) if condition(fields) else otherwise(fields)


def _whole_pipeline(tokens: list[str]) -> Expression:
    expression = _pipeline(tokens)
    if tokens:
        raise ValueError("a ) has no matching (")
    try:
        expression(_SAMPLE)
    except TypeError:
        raise ValueError("a function has the wrong number of arguments") from None
    return expression


def _pipeline(tokens: list[str]) -> Expression:
    result = _command(tokens, [])
    while tokens[:1] == ["|"]:
        tokens.pop(0)
        result = _command(tokens, [result])
    return result


def _command(tokens: list[str], piped: list[Expression]) -> Expression:
    function = _FUNCTIONS.get(tokens[0]) if tokens else None
    if function:
        tokens.pop(0)
    arguments = []
    while tokens and tokens[0] not in "|)":
        arguments.append(_operand(tokens))
    arguments += piped
    if function:
        return lambda fields: function(*(argument(fields) for argument in arguments))
    if len(arguments) != 1:
        raise ValueError("write one field or one function call between {{ and }}")
    return arguments[0]


def _operand(tokens: list[str]) -> Expression:
    token = tokens.pop(0)
    if token == "(":
        inner = _pipeline(tokens)
        if not tokens:
            raise ValueError("a ( is never closed")
        tokens.pop(0)
        return inner
    if token.startswith("`"):
        return _constant(token[1:-1])
    if token.startswith('"') or re.fullmatch(r"0|-?[1-9][0-9]*|true|false", token):
        try:
            return _constant(json.loads(token))
        except ValueError:
            raise ValueError(f"{token} has an escape that JSON lacks; write the character itself") from None
    name = "Id" if token == "id" else token.removeprefix("$")[1:] if token.startswith((".", "$.")) else ""
    if name in _SAMPLE:
        return lambda fields: fields[name]
    if name.startswith(_ATTRIBUTE):
        return lambda fields: fields.get(name, "")
    raise ValueError(
        f"{token} is unknown; use id, if, {', '.join(_FUNCTIONS)}, or a field: "
        + ", ".join(f".{field}" for field in [*_SAMPLE, f"{_ATTRIBUTE}<name>"])
    )


def _constant(value: Value) -> Expression:
    return lambda _: value
