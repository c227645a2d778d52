"""Pydantic types for the fields of a manifest, whose errors say how to mend the YAML."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import datetime
from functools import cache, lru_cache
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, GetPydanticSchema, WrapValidator
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from exporter.frozen import frozen

T = TypeVar("T")
Step = str | int
"""A key or an index on the way to a value."""
FieldPath = tuple[Step, ...]


@frozen
class Problem:
    path: FieldPath
    message: str

    def __str__(self) -> str:
        return f"{''.join(map(_step_text, self.path)).removeprefix('.')} {self.message}"


def wrong(path: FieldPath, value: Any, remedy: str) -> Problem:
    return Problem(path, f"is {show(value)}; {remedy}")


def show(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def _step_text(step: Step) -> str:
    return f".{step[:80]}" if isinstance(step, str) and step.isidentifier() else f"[{show(step)}]"


@lru_cache(maxsize=1024)
def nearest(word: str, choices: tuple[str, ...]) -> str | None:
    """The choice of which `word` is probably a misspelling."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:80].strip().lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def _checked_by(schema: core_schema.CoreSchema, error_type: str, remedy: str) -> GetPydanticSchema:
    """One message for every way in which a value can fail `schema`."""
    return GetPydanticSchema(
        lambda _type, _handler: core_schema.custom_error_schema(schema, error_type, custom_error_message=remedy)
    )


def between(low: int, high: int) -> GetPydanticSchema:
    number = core_schema.int_schema(ge=low, le=high, strict=True)
    return _checked_by(number, "number", f"write a whole number from {low} to {high}")


def matching(pattern: str, longest: int, remedy: str) -> GetPydanticSchema:
    text = core_schema.str_schema(pattern=re.compile(rf"\A(?:{pattern})\Z"), max_length=longest, strict=True)
    return _checked_by(text, "name", remedy)


def one_of(*choices: str) -> GetPydanticSchema:
    """An empty string passes, as the API server takes it to mean the default."""
    remedy = f"use {', '.join(choices[:-1])} or {choices[-1]}"
    return _checked_by(core_schema.literal_schema(["", *choices]), "choice", remedy)


def quoted(value: Any) -> Any:
    """For values that decide nothing here, where a missing pair of quotes should not stop a run."""
    return json.dumps(value) if isinstance(value, int | float) else value


def any_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def each_value(convert: Callable[[str, Any], Any]) -> BeforeValidator:
    """Converts a map's values, given their keys, and leaves out the nulls."""
    return BeforeValidator(
        lambda given: (
            {key: convert(key, value) for key, value in given.items() if value is not None}
            if isinstance(given, dict)
            else given
        )
    )


def _time(value: Any) -> Any:
    try:
        if isinstance(value, str) and _TIME.fullmatch(value) and datetime.fromisoformat(value):
            return value
    except ValueError:
        pass
    raise PydanticCustomError("time", "write a time such as 2024-03-01T10:00:00Z, or remove it")


def _port_name(name: str) -> str:
    if name and (len(name) > 15 or not _CONTAINER_PORT_NAME.fullmatch(name)):
        raise PydanticCustomError(
            "name", "write a number without quotes, or a port name of at most 15 lower-case letters, digits and hyphens"
        )
    return name


_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[-+]\d\d:\d\d)")
_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LABEL_RULE = "use at most 63 lower-case letters, digits and hyphens, with no hyphen at either end"
_NAME_RULE = "use at most 253 lower-case letters, digits, hyphens and dots, with a letter or digit at each end"
_CONTAINER_PORT_NAME = re.compile(rf"(?=.*[a-z])(?!.*--){_LABEL}")
_UNSET_IF_EMPTY = AfterValidator(lambda entries: entries or None)

# A null item is dropped only after validation, so that an error has the index that the author sees.
Items = list[T | None]
DnsLabel = Annotated[str, matching(_LABEL, 63, _LABEL_RULE)]
DnsName = Annotated[str, matching(rf"{_LABEL}(?:\.{_LABEL})*", 253, _NAME_RULE)]
PortName = Annotated[str, matching(f"(?:{_LABEL})?", 63, _LABEL_RULE)]
ContainerPortName = Annotated[str, AfterValidator(_port_name)]
Count = Annotated[int, between(0, 2**31 - 1)]
Port = Annotated[int, between(1, 65535)]
PortOrZero = Annotated[int, between(0, 65535)]
PortOrName = Annotated[
    PortOrZero, WrapValidator(lambda value, number: _port_name(value) if isinstance(value, str) else number(value))
]
Protocol = Annotated[str, one_of("TCP", "UDP", "SCTP")]
Time = Annotated[Any, AfterValidator(_time)]
LooseText = Annotated[str, BeforeValidator(quoted)]
TextMap = Annotated[dict[str, str], _UNSET_IF_EMPTY, each_value(lambda _key, value: value)]
LooseMap = Annotated[dict[str, str], _UNSET_IF_EMPTY, each_value(lambda _key, value: quoted(value))]
AnyTextMap = Annotated[dict[str, str], _UNSET_IF_EMPTY, each_value(lambda _key, value: any_text(value))]
# Never refused, since it is none of our business or since the message would quote a secret.
AnyData = Annotated[AnyTextMap | None, BeforeValidator(lambda value: value if isinstance(value, dict) else None)]


@frozen
class _Stray:
    """Takes the place of a field that looks like a mistake, so that Pydantic reports it with its path."""

    message: str
    meant: str | None = None


def section(
    *,
    others: Collection[str] | None = None,
    misplaced: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Callable[[type[T]], type[T]]:
    """Has Pydantic read a TypedDict as the API server reads a map: null, "", 0 and [] are unset, and get `defaults`.

    Unknown fields pass, since Kubernetes keeps adding them. With `others`, the rest of today's fields, a misspelt
    field is refused, and so is one that `misplaced` says belongs elsewhere.
    """

    def decorate(typed_dict: Any) -> Any:
        fields, required = typed_dict.__annotations__, typed_dict.__required_keys__
        known = (*fields, *(others or ()))

        def read(given: Any) -> Any:
            if not isinstance(given, dict):
                return validate(typed_dict, given)
            checked, clean = {}, dict(defaults or ())
            for name, value in given.items():
                if name in fields:
                    if value is not None:
                        checked[name] = value
                elif others is not None and name not in others and (stray := _stray(name, known, misplaced or {})):
                    checked[name] = stray
                elif value is not None:
                    clean[name] = _without_nulls(value)
            for name, value in validate(typed_dict, checked).items():
                if type(value) is list:
                    value = [item for item in value if item is not None]
                if value or value is False or value == {} or name in required:
                    clean[name] = value
            return clean

        pydantic.with_config(pydantic.ConfigDict(strict=True, extra="forbid"))(typed_dict)
        return Annotated[Any, AfterValidator(read)]

    return decorate


def _stray(name: str, known: tuple[str, ...], misplaced: Mapping[str, str]) -> _Stray | None:
    if home := "metadata.annotations or metadata.labels" if "/" in name else misplaced.get(name):
        return _Stray(f"is in the wrong place; indent it to sit under {home}")
    if meant := nearest(name, known):
        return _Stray(f"is not a field; did you mean {meant}?", meant)
    return _Stray("starts or ends with an unusual space; indent with plain spaces") if name != name.strip() else None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    return value


def validate(schema: Any, value: Any) -> Any:
    return _adapter(schema).validate_python(value)


@cache
def _adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    """Built on first use, so that a run pays only for the sections that its manifests have."""
    return pydantic.TypeAdapter(schema)


def problems_in(failure: pydantic.ValidationError) -> Iterator[Problem]:
    errors = failure.errors(include_url=False, include_context=False)
    misspelt = {(*error["loc"][:-1], error["input"].meant) for error in errors if isinstance(error["input"], _Stray)}
    for error in errors:
        if error["type"] != "missing" or error["loc"] not in misspelt:
            yield Problem(error["loc"], _message(error))


_REMEDIES = {
    "string_type": "it must be text, so put quotes around it or check the indentation",
    "bool_type": "write true or false, without quotes",
    "list_type": "it must be a list, so start each item with `- `",
    "dict_type": "it must be a map, so write `key: value` lines indented under it",
}


def _message(error: ErrorDetails) -> str:
    error_type, value = error["type"], error["input"]
    if isinstance(value, _Stray):
        return value.message
    if error_type == "missing":
        return "is missing; add it, or check whether the file was cut short"
    if error_type == "name" and not isinstance(value, str):
        error_type = "string_type"
    if error_type == "string_type" and isinstance(value, int | float):
        reading = "boolean" if isinstance(value, bool) else "number"
        return f"reads as the {reading} {show(value)}, but must be text; put quotes around it"
    remedy = _REMEDIES.get(error_type, error["msg"])
    if error_type == "name" and ("{{" in value or "${" in value):
        remedy = "render the template first"
    elif error_type == "number" and isinstance(value, str):
        remedy += ", without quotes"
    return f"is {show(value)}; {remedy}"
