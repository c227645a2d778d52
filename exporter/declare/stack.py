"""Declares resources of any type from their descriptions. No provider's SDK is imported for that."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pulumi

from exporter.declare import sdk
from exporter.declare.retirement import Retirement
from exporter.declare.state import fingerprint, plugin_version
from exporter.declare.status import StackStatuses
from exporter.model.findings import Finding
from exporter.model.resources import PROVIDERS, OutputOf, Resource, ResourceId, references, substituted
from exporter.stack_contents import RETIREMENT, STATUSES, StackContents

Wanted = Callable[[str, str], bool]

INCOMPLETE = "some resources were refused, so this update deletes nothing"


def picked(resources: Sequence[Resource], wanted: Wanted) -> list[Resource]:
    """The wanted resources and those that they need, in the list's order."""
    chosen = {resource.id for resource in resources if wanted(resource.type, resource.name)}
    for resource in reversed(resources):
        if resource.id in chosen:
            chosen.update(resource.needs())
    return [resource for resource in resources if resource.id in chosen]


class Declaration:
    """The resources that one run of a program has declared."""

    def __init__(self, contents: StackContents) -> None:
        sdk.register_quietly()
        self.declared: dict[ResourceId, pulumi.CustomResource] = {}  # in an update, a cloud's are added later
        self.failed = sdk.note_failures()
        self.building = Building(self._register, self.failed)
        self._clouds = frozenset() if pulumi.runtime.is_dry_run() else contents.clouds
        self._recorded = contents.recorded
        self._waits: dict[tuple[ResourceId, ...], asyncio.Future[Any]] = {}
        self._used_outputs: dict[ResourceId, dict[str, None]] = {}
        built = [resource.inputs for resource in contents.resources if resource.balancer]
        for reference in references([contents.outputs, built, [status.wanted for status in contents.statuses]]):
            self._used_outputs.setdefault(reference.resource, {})[reference.output] = None

    @property
    def ids(self) -> frozenset[ResourceId]:
        return frozenset((*self.declared, *self.building.endings))

    def add(self, resources: Iterable[Resource]) -> None:
        for resource in resources:
            if resource.balancer in self._clouds:
                self.building.start(resource)
            else:
                self._register(resource)

    def _register(self, resource: Resource) -> pulumi.CustomResource:
        # The SDK makes an attribute for each property that it is given, and sends none whose value is None.
        outputs = {name: None for name in self._used_outputs.get(resource.id, ()) if name != "id"}
        inputs = {name: value for name, value in resource.inputs.items() if value is not None}
        with sdk.without_stack_traces():
            self.declared[resource.id] = register(resource, outputs | self.resolved(inputs), self._options(resource))
        return self.declared[resource.id]

    def ending(self, id: ResourceId) -> Awaitable[Any]:
        """Ends when the engine is done with the resource, or will not be given it."""
        return self.building.endings.get(id) or self.declared[id].urn.future()

    def when_done(self, finish: Callable[[], None]) -> None:
        """The program lasts until then. If `finish` raises, the engine deletes nothing."""
        endings: Any = asyncio.gather(*map(self.ending, self.ids))
        pulumi.Output.from_input(endings).apply(lambda _: finish())

    @property
    def is_incomplete(self) -> bool:
        return bool(self.failed or self.building.unbuilt)

    def exists(self, id: ResourceId) -> bool:
        """Once its ending has come."""
        return id in self._recorded or id not in self.building.unbuilt

    def export(self, outputs: Mapping[str, Any]) -> None:
        for name, value in outputs.items():
            pulumi.export(name, self.resolved(value))

    def resolved(self, value: Any) -> Any:
        return substituted(value, self.output, pulumi.Output.secret)

    def output(self, reference: OutputOf) -> Any:
        """Of a resource that is not built, it is what the state has, or None."""
        if (ending := self.building.endings.get(reference.resource)) and not ending.done():
            return pulumi.Output.from_input(self._output_in_the_end(reference, ending))
        if reference.resource in self.building.unbuilt:
            return pulumi.Output.from_input(self._recorded.get(reference.resource, {}).get(reference.output))
        resource = self.declared.get(reference.resource)
        return getattr(resource, reference.output) if resource else None

    async def _output_in_the_end(self, reference: OutputOf, ending: Awaitable[None]) -> Any:
        await ending
        return self.output(reference)

    def unlinked(self, reference: OutputOf) -> Any:
        """If its user depended on the resource in the state, `sync` could no longer update that alone."""
        return sdk.without_dependencies(self.output(reference))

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
            replace_on_changes=list(resource.replace_on_changes) or None,
            aliases=[pulumi.Alias(name=name) for name in resource.aliases] or None,
            additional_secret_outputs=[*resource.secret_outputs, *marks] or None,
        )

    def _dependencies(self, resource: Resource) -> Any:
        dependencies = [self.declared[id] for id in resource.depends_on]
        if not resource.after:
            return dependencies or None
        # All that the targets build waits for the same thousands of keys, so the wait is shared.
        if (wait := self._waits.get(resource.after)) is None:
            earlier = map(self.ending, self.ids.intersection(resource.after))
            wait = self._waits[resource.after] = asyncio.gather(*earlier)

        async def after_the_wait() -> list[pulumi.CustomResource]:
            await wait
            return dependencies

        return pulumi.Output.from_input(after_the_wait())


def register(resource: Resource, inputs: dict[str, Any], options: pulumi.ResourceOptions) -> pulumi.CustomResource:
    if resource.id == STATUSES:
        return StackStatuses(resource.name, inputs, options)
    if resource.id == RETIREMENT:
        return Retirement(resource.name, inputs, options)
    if resource.type.startswith(PROVIDERS):
        return pulumi.ProviderResource(resource.package, resource.name, _as_settings(inputs), options)
    return pulumi.CustomResource(resource.type, resource.name, inputs, options)


def _as_settings(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Providers take every setting as text, as their own SDKs send it."""
    return {
        name: pulumi.Output.json_dumps(value) if isinstance(value, bool | int | float | list | dict) else value
        for name, value in inputs.items()
    }


# Hands a cloud's resources to the engine so that one which is refused holds up only those that need it. With
# `--continue-on-error` the engine goes on after a failure. But it would skip what tenants share, and still make every
# delete, even of what the skipped resources use. So here a resource is registered only once all that it needs is built,
# a shared one does without what was refused, and the program fails in the end, which stops the deletes.


class Building:
    def __init__(self, register: Callable[[Resource], pulumi.CustomResource], failed: Collection[ResourceId]) -> None:
        """`failed` grows as the engine answers."""
        self._register, self._failed = register, failed
        self._resources: list[Resource] = []
        self.endings: dict[ResourceId, asyncio.Future[None]] = {}  # each ends when it is built, or will not be
        self.unbuilt: dict[ResourceId, ResourceId] = {}  # each with the refused resource that is the cause
        self._unmet: dict[ResourceId, str] = {}  # the problems of preconditions

    def start(self, resource: Resource) -> None:
        self._resources.append(resource)
        self.endings[resource.id] = asyncio.ensure_future(self._build(resource))

    def findings(self, reason_for: Callable[[ResourceId], str] = lambda _: "") -> Iterator[Finding]:
        """One for each object that waits. `reason_for` gives the cloud's own words, where they are known."""
        causes = {
            owner: self.unbuilt[resource.id]
            for resource in reversed(self._resources)
            if resource.id in self.unbuilt
            for owner in resource.serves
        }
        for owner, cause in sorted(causes.items()):
            refusal = f"the cloud refused {cause.name}{f' ({reason})' if (reason := reason_for(cause)) else ''}"
            problem = self._unmet.get(cause) or f"{refusal}; correct the object, or the cloud's quotas or settings"
            yield Finding("error", owner, f"its changes wait, since {problem}")

    async def _build(self, resource: Resource) -> None:
        cause = await self._cause_among_needs(resource)
        if cause and resource.fallback:
            without = resource.fallback(frozenset(self.unbuilt))
            resource = replace(without, balancer=resource.balancer, after=resource.after)
            cause = await self._cause_among_needs(resource)
        if not cause and (problem := await _unmet_precondition(resource)):
            cause, self._unmet[resource.id] = resource.id, problem
        if not cause:
            await self._register(resource).urn.future()
            cause = resource.id if resource.id in self._failed else None
        if cause:
            self.unbuilt[resource.id] = cause

    async def _cause_among_needs(self, resource: Resource) -> ResourceId | None:
        needs = [need for need in resource.needs() if need in self.endings]
        for need in needs:
            await self.endings[need]
        return next((self.unbuilt[need] for need in needs if need in self.unbuilt), None)


async def _unmet_precondition(resource: Resource) -> str | None:
    if not (asked := resource.precondition):
        return None
    options = pulumi.InvokeOptions(version=plugin_version(resource) or "")
    try:
        answer = await pulumi.runtime.invoke_async(asked.function, dict(asked.arguments), options)
    except Exception as error:  # The SDK raises nothing narrower.
        return f"{asked.problem} ({' '.join(str(error).split())[-200:]})"
    return None if answer.get(asked.output) in asked.accepted else asked.problem
