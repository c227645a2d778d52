"""A Terraform provider's process, and its values under the names that Pulumi's bridge gives them."""

import json
import os
import subprocess
from dataclasses import dataclass

import grpc
import msgpack
from plugin import LARGE_MESSAGES, UNKNOWN, Provider, Refusal, empty_pb2, method, pb, spawn
from tfplugin_proto import tfplugin5_4_pb2 as tf
from tfplugin_proto.tfplugin5_4_pb2_grpc import ProviderStub

_HANDSHAKE = {
    "TF_PLUGIN_MAGIC_COOKIE": "d602bf8f470bc67ca7faa0386276bbdd4330efaf76d1a219cb4d6991ca9872b2",
    "PLUGIN_PROTOCOL_VERSIONS": "5",
}
_DEFAULTS = "__defaults"
_UNKNOWN = msgpack.ExtType(0, b"\0")


def launch(binary):
    """Starts the provider and returns its stub. Call it from the main thread, whose death kills the provider."""
    # The path of its socket may have only 107 bytes, whatever TMPDIR is.
    process = spawn(
        [binary], env=os.environ | _HANDSHAKE | {"TF_LOG_SDK": "off", "TMPDIR": "/tmp"}, stderr=subprocess.DEVNULL
    )
    socket_path = process.stdout.readline().split("|")[3]
    channel = grpc.insecure_channel(f"unix:{socket_path}", [*LARGE_MESSAGES, ("grpc.default_authority", "localhost")])
    stub = ProviderStub(channel)
    schema = checked(stub.GetSchema(tf.GetProviderSchema.Request()))
    os.unlink(socket_path)  # A killed provider would leave it behind.
    return stub, schema


def errors(response):
    found = (item for item in response.diagnostics if item.severity == tf.Diagnostic.ERROR)
    return [": ".join(filter(None, (item.summary, item.detail))) for item in found]


def checked(response):
    if problems := errors(response):
        raise Refusal("; ".join(problems))
    return response


def pack(value):
    return tf.DynamicValue(msgpack=msgpack.packb(value))


def unpack(message):
    return msgpack.unpackb(message.msgpack) if message.msgpack else None


class TerraformProvider(Provider):
    """What the adapters of all such providers share. Each has a `stub`, and `_resource`, `_state` and `_change`."""

    @method
    def Create(self, request):
        id, outputs = self._change(request, None, request.properties)
        return pb.CreateResponse(id="" if request.preview else id, properties=outputs)

    @method
    def Update(self, request):
        _, outputs = self._change(request, self._state(request, request.olds), request.news)
        return pb.UpdateResponse(properties=outputs)

    @method
    def Delete(self, request):
        name, _ = self._resource(request)
        self._apply(name, self._state(request, request.properties), None, pack(None))
        return empty_pb2.Empty()

    def _apply(self, name, prior, config, planned, private=b""):
        request = tf.ApplyResourceChange.Request(
            type_name=name, prior_state=pack(prior), planned_state=planned, config=pack(config), planned_private=private
        )
        return checked(self.stub.ApplyResourceChange(request)).new_state


def emptied(value):
    """The providers' SDK does not tell a null from an empty value."""
    if isinstance(value, dict):
        return {key: kept for key, item in value.items() if (kept := emptied(item)) is not None} or None
    if isinstance(value, list):
        return [emptied(item) for item in value] or None
    return value or None


@dataclass(frozen=True)
class Field:
    name: str
    pulumi_name: str
    type: str | list | None = None  # None for a nested block
    computed: bool = False
    block: tuple["Field", ...] = ()
    single: bool = False  # A list of at most one block is an object in Pulumi.
    is_set: bool = False


def fields(block):
    found = []
    for attribute in block.attributes:
        kind = json.loads(attribute.type)
        name = _pulumi_name(attribute.name, plural=kind[0] in ("list", "set"))
        found.append(Field(attribute.name, name, kind, attribute.computed))
    for nested in block.block_types:
        single = nested.max_items == 1
        name = _pulumi_name(nested.type_name, plural=not single)
        is_set = nested.nesting == tf.Schema.NestedBlock.SET
        found.append(Field(nested.type_name, name, block=fields(nested.block), single=single, is_set=is_set))
    return tuple(found)


def _pulumi_name(name, plural):
    first, *rest = name.split("_")
    return first + "".join(word.title() for word in rest) + ("s" if plural and not name.endswith("s") else "")


def to_terraform(block, values):
    return {field.name: _to_terraform(field, values.get(field.pulumi_name)) for field in block}


def _to_terraform(field, value):
    # Provider settings arrive as text, whatever their type.
    if isinstance(value, str) and value != UNKNOWN and field.type != "string":
        try:
            value = json.loads(value)
        except ValueError:
            raise Refusal(f"{field.pulumi_name}: cannot read {value!r} as {field.type or 'a block'}") from None
    if field.type or value == UNKNOWN:
        return with_leaves(value, lambda leaf: _UNKNOWN if leaf == UNKNOWN else leaf)
    items = [] if value is None else [value] if field.single else value
    return [_UNKNOWN if item == UNKNOWN else to_terraform(field.block, item) for item in items]


def to_pulumi(block, values):
    converted = {field.pulumi_name: _to_pulumi(field, values.get(field.name)) for field in block}
    return {name: value for name, value in converted.items() if value is not None}


def _to_pulumi(field, value):
    if field.type or not isinstance(value, list):
        return with_leaves(value, lambda leaf: UNKNOWN if isinstance(leaf, msgpack.ExtType) else leaf)
    items = [to_pulumi(field.block, item) if isinstance(item, dict) else UNKNOWN for item in value]
    return next(iter(items), None) if field.single else items


def with_leaves(value, convert):
    if isinstance(value, dict):
        return {key: with_leaves(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [with_leaves(item, convert) for item in value]
    return convert(value)


def _elements(field, value):
    """The objects in a nested block's value."""
    items = [value] if field.single else value if isinstance(value, list) else []
    return [item for item in items if field.block and isinstance(item, dict)]


def unknown_inputs(block, values):
    """The names, at any depth, that the schema lacks."""
    known = {field.pulumi_name: field for field in block}
    for name, value in values.items():
        if name in known:
            for element in _elements(known[name], value):
                yield from (f"{name}.{inner}" for inner in unknown_inputs(known[name].block, element))
        elif not name.startswith("__"):
            yield name


def with_defaults(block, values, defaults):
    """As the bridge checks inputs: each object gains the schema's non-empty defaults, and a list of their names."""
    added = {name: value for name, value in defaults.items() if name not in values and not isinstance(value, dict)}
    filled = values | added | {_DEFAULTS: sorted(added)}
    for field in block:
        name = field.pulumi_name
        if elements := _elements(field, values.get(name)):
            elements = [with_defaults(field.block, each, defaults.get(name, {})) for each in elements]
            filled[name] = elements[0] if field.single else elements
    return filled


def refreshed_inputs(inputs, state):
    """As the bridge refreshes inputs: each takes its value from the state, and an empty `__defaults` is dropped."""
    if isinstance(inputs, list) and isinstance(state, list):
        return [refreshed_inputs(*pair) for pair in zip(inputs, state, strict=False)]
    if not (isinstance(inputs, dict) and isinstance(state, dict)):
        return state
    refreshed = {name: refreshed_inputs(value, state[name]) for name, value in inputs.items() if name in state}
    defaults = [name for name in inputs.get(_DEFAULTS, []) if refreshed.get(name) == inputs.get(name)]
    return refreshed | ({_DEFAULTS: defaults} if defaults else {})
