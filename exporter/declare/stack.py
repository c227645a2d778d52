"""Declares resources of any type from their descriptions. No provider's SDK is imported for that."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pulumi

from exporter.config.load import Config
from exporter.declare import sdk
from exporter.declare.contents import contents_to_declare
from exporter.declare.fingerprint import fingerprint, plugin_version
from exporter.model.resources import PROVIDERS, OutputOf, Resource, ResourceId, references, substituted
from exporter.plan.result import Plan
from exporter.targets.resource_list import StackContents
from exporter.targets.resource_names import STATUS_TYPE, WRITE_BACK_TYPE

Wanted = Callable[[str, str], bool]


def everything(_type: str, _name: str) -> bool:
    return True


def declare(plan: Plan, config: Config, wanted: Wanted = everything) -> list[pulumi.Resource]:
    """`wanted` picks resources by type and name. Leaving one out deletes it, unless the update is targeted."""
    contents = contents_to_declare(plan, config)
    declaration = Declaration(contents)
    declaration.add(picked(contents.resources, wanted))
    declaration.export(contents.outputs)
    return list(declaration.declared.values())


def picked(resources: Sequence[Resource], wanted: Wanted) -> list[Resource]:
    """The wanted resources and those that they need, in the list's order."""
    if wanted is everything:
        return list(resources)
    chosen = {each.id for each in resources if wanted(each.type, each.name)}
    for each in reversed(resources):
        if each.id in chosen:
            chosen.update(each.needs())
    return [each for each in resources if each.id in chosen]


class Declaration:
    """The resources that one run of a program has declared. `recorded` gives the outputs of those that it has not."""

    def __init__(self, contents: StackContents, recorded: Callable[[OutputOf], Any] = lambda _: None) -> None:
        sdk.register_quietly()
        self.declared: dict[ResourceId, pulumi.CustomResource] = {}
        self._recorded = recorded
        self._waits: dict[tuple[ResourceId, ...], asyncio.Future[Any]] = {}
        self._used_outputs: dict[ResourceId, dict[str, None]] = {}
        for each in references([contents.outputs, *(each.inputs for each in contents.resources if each.balancer)]):
            self._used_outputs.setdefault(each.resource, {})[each.output] = None

    def add(self, resources: Iterable[Resource]) -> None:
        for each in resources:
            # The SDK makes an attribute for each property that it is given, and sends none whose value is None.
            outputs = {name: None for name in self._used_outputs.get(each.id, ()) if name != "id"}
            inputs = {name: value for name, value in each.inputs.items() if value is not None}
            with sdk.without_stack_traces():
                self.declared[each.id] = register(each, outputs | self.resolved(inputs), self._options(each))

    def export(self, outputs: Mapping[str, Any]) -> None:
        for name, value in outputs.items():
            pulumi.export(name, self.resolved(value))

    def resolved(self, value: Any) -> Any:
        return substituted(value, self.output, pulumi.Output.secret)

    def output(self, reference: OutputOf) -> Any:
        found = self.declared.get(reference.resource)
        return getattr(found, reference.output) if found else self._recorded(reference)

    def _options(self, resource: Resource) -> pulumi.ResourceOptions:
        provider = self.declared[resource.provider] if resource.provider else None
        assert provider is None or isinstance(provider, pulumi.ProviderResource)
        marks = [fingerprint(resource)] if resource.balancer else []
        return pulumi.ResourceOptions(
            depends_on=self._dependencies(resource),
            provider=provider,
            version=plugin_version(resource),
            delete_before_replace=resource.delete_before_replace or None,
            deleted_with=self.declared[resource.deleted_with] if resource.deleted_with else None,
            ignore_changes=list(resource.ignore_changes) or None,
            additional_secret_outputs=[*resource.secret_outputs, *marks] or None,
        )

    def _dependencies(self, resource: Resource) -> Any:
        dependencies = [self.declared[each] for each in resource.depends_on]
        if not resource.after:
            return dependencies or None
        # All that the targets build waits for the same thousands of keys, so the wait is shared.
        if (wait := self._waits.get(resource.after)) is None:
            earlier = (self.declared[each].urn.future() for each in resource.after if each in self.declared)
            wait = self._waits[resource.after] = asyncio.gather(*earlier)

        async def after_the_wait() -> list[pulumi.CustomResource]:
            await wait
            return dependencies

        return pulumi.Output.from_input(after_the_wait())


def register(resource: Resource, inputs: dict[str, Any], options: pulumi.ResourceOptions) -> pulumi.CustomResource:
    if resource.type in (STATUS_TYPE, WRITE_BACK_TYPE):
        from exporter.declare.status import dynamic_resource  # It loads the Kubernetes client.

        return dynamic_resource(resource, inputs, options)
    if resource.type.startswith(PROVIDERS):
        return pulumi.ProviderResource(resource.package, resource.name, _as_settings(inputs), options)
    return pulumi.CustomResource(resource.type, resource.name, inputs, options)


def _as_settings(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Providers take every setting as text, as their own SDKs send it."""
    return {
        name: pulumi.Output.json_dumps(value) if isinstance(value, bool | int | float | list | dict) else value
        for name, value in inputs.items()
    }
