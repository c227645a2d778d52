"""Compares the resource list with a stack's state. It does no I/O."""

from collections.abc import Mapping
from typing import Any

from exporter.config.load import PROVIDER_KEYS, Config
from exporter.declare.fingerprint import fingerprint, plugin_version
from exporter.declare.holdings import our_outputs
from exporter.declare.recorded import Recorded, State
from exporter.model.resources import PROVIDERS, OutputOf, Resource, ResourceId
from exporter.targets.resource_names import CLUSTER_PROVIDER, provider_version


def is_recorded(resource: Resource, found: Recorded, state: State) -> bool:
    """Whether the state has the resource as it is planned."""
    if found.is_unsettled:
        return False
    if resource.balancer:
        return found.fingerprint == fingerprint(resource) and _refers_rightly(resource.inputs, found.inputs, state)
    if resource.id == CLUSTER_PROVIDER:
        return _has_settings(found, {**resource.inputs, "version": plugin_version(resource)})
    return not found.fingerprint and covers(resource.inputs, found.inputs)


def covers(declared: Any, recorded: Any) -> bool:
    """A provider may add fields of its own and drop empty ones, so only those that are declared count."""
    if declared == recorded:
        return True
    if not (declared and recorded):
        return not declared and not recorded
    if isinstance(declared, dict) and isinstance(recorded, dict):
        return all(covers(value, recorded.get(name)) for name, value in declared.items())
    if isinstance(declared, list) and isinstance(recorded, list):
        return len(declared) == len(recorded) and all(map(covers, declared, recorded))
    return False


def stale_consul_providers(config: Config, state: State) -> list[ResourceId]:
    """The default providers that our resources use, if the stack's config or the SDK's version has changed since."""
    # After an upgrade, a hold leaves the old version's provider in the state, unused.
    in_use = {urn for each in state.resources.values() if each.is_ours and not each.fingerprint for urn in each.needs}
    wanted = dict.fromkeys(PROVIDER_KEYS["consul"]) | dict(config.consul_config)
    wanted["version"] = provider_version("consul")
    return [
        id
        for id, each in state.resources.items()
        if id.type == f"{PROVIDERS}consul" and each.urn in in_use and not _has_settings(each, wanted)
    ]


def exports_outputs(state: State) -> bool:
    """Not if the stack's program calls `publish()`, and has outputs of its own alone."""
    return not (state.root and state.root.outputs) or bool(our_outputs(state.root.outputs))


def known_outputs(value: Any, state: State, coming: frozenset[ResourceId] = frozenset()) -> Any:
    """The stack's outputs, with each address from the state. One that is neither there nor `coming` is left out."""
    if isinstance(value, Mapping):
        return {name: known_outputs(item, state, coming) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [found for item in value if (found := known_outputs(item, state, coming)) is not None]
    return state.output(value) if isinstance(value, OutputOf) and value.resource not in coming else value


def _has_settings(provider: Recorded, wanted: Mapping[str, Any]) -> bool:
    def as_text(value: Any) -> Any:
        return str(value).lower() if isinstance(value, bool) else value or ""

    return all(as_text(provider.inputs.get(name)) == as_text(value) for name, value in wanted.items())


def _refers_rightly(declared: Any, recorded: Any, state: State) -> bool:
    """False if an update made a resource anew, and failed before it got to this one, which refers to it."""
    if isinstance(declared, OutputOf):
        return not isinstance(recorded, str) or recorded == state.output(declared)
    if isinstance(declared, dict) and isinstance(recorded, dict):
        return all(_refers_rightly(value, recorded.get(name), state) for name, value in declared.items())
    if isinstance(declared, list | tuple) and isinstance(recorded, list):
        return all(_refers_rightly(*pair, state) for pair in zip(declared, recorded, strict=False))
    return True
