"""A Terraform resource's values, under the names and in the shapes that Pulumi's bridge gives them."""

import json
import re
from dataclasses import dataclass

import msgpack
from plugin import UNKNOWN, Refusal
from terraform import tf, with_leaves

_UNKNOWN = msgpack.ExtType(0, b"\0")
_SECRET = "4dabf18193072939515e22adb298388d"
# Lists of one value, which the SDK has as that value. The protocol states such a limit only for blocks.
_AT_MOST_ONE = {"health_checks"}


@dataclass(frozen=True)
class Field:
    name: str
    type: str | list | None = None  # None for a nested block
    computed: bool = False
    block: "Block | None" = None
    single: bool = False  # a list in Terraform, and its only item in Pulumi
    bare: bool = False  # a block that is no list in Terraform either


class Block:
    def __init__(self, schema):
        self.fields = {}
        for each in schema.attributes:
            kind = json.loads(each.type)
            single = each.name in _AT_MOST_ONE
            name = _pulumi_name(each.name, plural=kind[0] in ("list", "set"))
            self.fields[name] = Field(each.name, kind, each.computed, single=single)
        for each in schema.block_types:
            bare = each.nesting == tf.Schema.NestedBlock.SINGLE
            name = _pulumi_name(each.type_name, plural=not bare and each.max_items != 1)
            self.fields[name] = Field(each.type_name, block=Block(each.block), single=each.max_items == 1, bare=bare)

    def settings(self, values):
        """Provider settings arrive as text, whatever their type, and secrets arrive wrapped."""
        plain = {
            key: each["value"] if isinstance(each, dict) and _SECRET in each else each for key, each in values.items()
        }
        texts = {key for key, each in plain.items() if isinstance(each, str) and key in self.fields}
        return self.to_terraform(
            plain | {key: json.loads(plain[key]) for key in texts if self.fields[key].type != "string"}
        )

    def to_terraform(self, values):
        if unknown := sorted(key for key in values.keys() - self.fields.keys() if not key.startswith("__")):
            raise Refusal(f"the provider has no input named {', '.join(unknown)}")
        return {field.name: _to_terraform(field, values.get(key)) for key, field in self.fields.items()}

    def to_pulumi(self, values):
        converted = {key: _to_pulumi(field, values.get(field.name)) for key, field in self.fields.items()}
        return {key: value for key, value in converted.items() if value is not None}

    def proposed(self, prior, config):
        """As Terraform proposes: what the provider computes stays as it is, unless it is given."""
        if not isinstance(prior, dict) or not isinstance(config, dict):
            return config
        merged = dict(config)
        for field in self.fields.values():
            old, new = prior.get(field.name), config[field.name]
            if field.computed and new is None:
                merged[field.name] = old
            elif field.block and field.single and old and isinstance(new, list) and new:
                merged[field.name] = [field.block.proposed(old[0], new[0])]
        return merged


def _pulumi_name(name, plural):
    first, *rest = name.split("_")
    name = first + "".join(word[:1].upper() + word[1:] for word in rest)
    if not plural or name.endswith("s"):
        return name
    return re.sub("(?<![aeiou])y$", "ie", name) + "s"


def _to_terraform(field, value):
    if value == UNKNOWN:
        return _UNKNOWN
    if field.bare:
        return None if value is None else field.block.to_terraform(value)
    if field.single and value is not None:
        value = [value]
    if field.block:
        return [field.block.to_terraform(item) for item in value or ()]
    return with_leaves(value, lambda leaf: _UNKNOWN if leaf == UNKNOWN else leaf)


def _to_pulumi(field, value):
    if isinstance(value, msgpack.ExtType):
        return UNKNOWN
    if value is None:
        return None
    if field.bare:
        return field.block.to_pulumi(value)
    if field.block:
        value = [field.block.to_pulumi(item) if isinstance(item, dict) else UNKNOWN for item in value]
    value = with_leaves(value, lambda leaf: UNKNOWN if isinstance(leaf, msgpack.ExtType) else leaf)
    return next(iter(value), None) if field.single else value
