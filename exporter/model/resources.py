"""Pulumi resources as plain data, so that declaring, comparing and reporting all read the same list."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from typing import Any, NamedTuple

from exporter.frozen import frozen

PROVIDERS = "pulumi:providers:"  # how the type of every provider begins


class ResourceId(NamedTuple):
    """The type and name make up the URN, which is a stored format."""

    type: str  # Pulumi's token, such as consul:index/keys:Keys
    name: str


RecordedOutputs = Mapping[ResourceId, Mapping[str, Any]]  # of the resources that a stack's state holds


@frozen
class OutputOf:
    """Stands in an input for an output of an earlier resource in the list, and makes this one depend on it."""

    resource: ResourceId
    output: str = "id"


@frozen
class SecretInput:
    """Stands in an input for a value that Pulumi must encrypt in the state."""

    value: Any

    def __repr__(self) -> str:
        return "SecretInput(...)"


@frozen
class Precondition:
    """What a function of the provider must answer before an update touches the resource."""

    function: str  # Pulumi's token
    arguments: Mapping[str, Any]
    output: str
    accepted: tuple[Any, ...]
    problem: str  # the finding, if it answers otherwise or fails


@frozen
class Resource:
    type: str
    name: str
    inputs: Mapping[str, Any]  # JSON with Pulumi's camelCase names, plus OutputOf and SecretInput at any depth
    depends_on: tuple[ResourceId, ...] = ()
    delete_before_replace: bool = False
    provider: ResourceId | None = None  # None: the package's default provider
    deleted_with: ResourceId | None = None  # when that one is deleted too, this one needs no delete of its own
    ignore_changes: tuple[str, ...] = ()  # top-level inputs that count only when the resource is created
    secret_outputs: tuple[str, ...] = ()
    replace_on_changes: tuple[str, ...] = ()  # top-level inputs that the provider fails to change in place
    aliases: tuple[str, ...] = ()  # names under which the state may have it
    precondition: Precondition | None = None
    supersedes: tuple[str, ...] = ()  # until it is built, nothing is deleted that has such a name or lies under one
    serves: tuple[str, ...] = field(default=(), compare=False)  # the objects that get a finding if it is not built
    # For one that tenants share: given the resources that were not built, itself as it can be without them.
    fallback: "Callable[[frozenset[ResourceId]], Resource] | None" = field(default=None, compare=False, repr=False)
    # Waits for these as `depends_on` does, but leaves no trace in the state, so they can be deleted without it.
    after: tuple[ResourceId, ...] = ()
    balancer: str = ""  # set by the resource list: the balancer whose target built it, or allocates its address

    @property
    def id(self) -> ResourceId:
        return ResourceId(self.type, self.name)

    def output(self, name: str = "id") -> OutputOf:
        return OutputOf(self.id, name)

    @property
    def package(self) -> str:
        """Of its provider, such as `consul`."""
        return self.type.removeprefix(PROVIDERS).partition(":")[0]

    def needs(self) -> Iterator[ResourceId]:
        """The resources that must be declared for this one to be."""
        yield from (reference.resource for reference in references(self.inputs))
        yield from self.depends_on
        yield from filter(None, (self.provider, self.deleted_with))


def references(value: Any) -> Iterator[OutputOf]:
    if isinstance(value, OutputOf):
        yield value
    elif isinstance(value, SecretInput):
        yield from references(value.value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from references(item)


def substituted(value: Any, output: Callable[[OutputOf], Any], secret: Callable[[Any], Any]) -> Any:
    """A copy of an input, with what the functions give in place of each OutputOf and SecretInput."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {name: substituted(item, output, secret) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [substituted(item, output, secret) for item in value]
    if isinstance(value, SecretInput):
        return secret(substituted(value.value, output, secret))
    return output(value) if isinstance(value, OutputOf) else value


def statuses_record(outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs of the statuses' resource after an update: all that it takes to clear them without a program."""
    kept = {} if inputs["clears"] else outputs
    lists = {name: {**kept.get(name, {}), **inputs[name]} for name in ("objects", "kinds")}
    return lists | {name: inputs[name] for name in ("kubeconfig", "context")}


def has_statuses_record(outputs: Mapping[str, Any], inputs: Mapping[str, Any]) -> bool:
    return all(outputs.get(name) == value for name, value in statuses_record(outputs, inputs).items())
