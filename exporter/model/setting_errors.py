"""Words pydantic's errors as advice about the stack's config."""

from collections.abc import Mapping
from types import UnionType
from typing import Any, get_args

from pydantic_core import ErrorDetails

from exporter.model.setting_types import Section, suggestion
from exporter.model.targets import target_named

OPTIONS = "<target>"  # stands for the target's name, under which a balancer has that target's own settings


def _is_section(kind: Any) -> bool:
    return hasattr(kind, "model_fields")


def _known_beside(root: type[Section], path: list[int | str], target: str | None) -> list[str]:
    """The settings of the section that holds the last part of `path`."""
    kind: Any = root
    for part in path[:-1]:
        if part == OPTIONS and target:
            kind = target_named(target).options
        elif _is_section(kind):
            kind = next(each.annotation for name, each in kind.model_fields.items() if part in (name, each.alias))
            kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        else:  # a mapping or a list of sections
            kind = next(filter(_is_section, get_args(kind)))
    return [each.alias or name for name, each in kind.model_fields.items() if each.alias != OPTIONS]


def describe(error: ErrorDetails, root: type[Section], values: Mapping[str, Any]) -> str:
    path = [part for part in error["loc"] if part != "[key]"]
    target = values["balancers"][path[1]].get("target") if OPTIONS in path else None
    place = "exporter:" + "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    place = place.replace(OPTIONS, str(target))
    if error["type"] == "extra_forbidden":
        return f"{place}: unknown setting{suggestion(str(path[-1]), _known_beside(root, path, target))}"
    if error["type"] == "missing":
        return f"{place} is required; add it to the stack's config"
    if "AGE-SECRET-KEY-" in str(error["input"]).upper():
        return f"{place} holds a private key, which must stay on the balancer; make a new one, and give its public key"
    if error["input"] == "":
        return f"{place} is empty; give it a value, or remove it"
    advice = {
        "string_type": "write text, in quotes if it looks like a number or a boolean",
        "tuple_type": "write a list",
        "dict_type": "write a mapping",
        "model_type": "write a mapping",
    }.get(error["type"], error["msg"].removeprefix("Value error, ").replace("Input should", "it should"))
    return f"{place}: cannot use {error['input']!r:.200}: {advice}"
