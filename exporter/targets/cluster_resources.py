"""What a stack writes to its own cluster, as resources: statuses, keys in ConfigMaps, and a target's own objects."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from exporter.config.load import KubeTarget
from exporter.model.objects import FIELD_MANAGER
from exporter.model.resources import OutputOf, Resource
from exporter.model.targets import CLOUD_ADDRESS, Built
from exporter.plan.result import Plan, Status, WriteBack
from exporter.targets import resource_names as names


def feedback_resources(plan: Plan, kube: KubeTarget, built: Mapping[str, Built]) -> Iterator[Resource]:
    for status in plan.statuses:
        yield from _with_allocated_address(status_resource(status, kube), status, built)
    for write_back in plan.write_backs:
        # The plugin's patch brings a deleted ConfigMap back. One that the first release made stays until it changes.
        is_settled = write_back.target.patched and write_back.data.items() <= write_back.target.data.items()
        resource = patch_resource(write_back) if is_settled else _write_back_resource(write_back, kube)
        yield from _with_allocated_address(resource, write_back, built)


def status_inputs(status: Status, kube: KubeTarget) -> dict[str, Any]:
    return _object_inputs(status, kube) | {"addresses": list(status.addresses)}


def status_resource(status: Status, kube: KubeTarget) -> Resource:
    name = names.status_name(status.target.owner)
    return _after_its_route(Resource(names.STATUS_TYPE, name, status_inputs(status, kube)), status)


def patch_resource(write_back: WriteBack) -> Resource:
    target = write_back.target
    annotations = {"pulumi.com/patchFieldManager": FIELD_MANAGER, "pulumi.com/patchForce": "true"}
    metadata = {"namespace": target.namespace, "name": target.name, "annotations": annotations}
    inputs = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": dict(write_back.data)}
    patch = Resource(names.PATCH_TYPE, names.patch_name(write_back), inputs, provider=names.CLUSTER_PROVIDER)
    return _after_its_route(patch, write_back)


def provider_inputs(kube: KubeTarget) -> dict[str, str]:
    # Without the first, a change of data would replace a patch. With the last, an object is created by an apply,
    # which RBAC can allow by name, and which adopts one that the state has lost.
    inputs = {"enableConfigMapMutable": "true", "enableServerSideApply": "true", "upsertExistingObjects": "true"}
    return inputs | {
        name: value for name, value in (("kubeconfig", kube.kubeconfig), ("context", kube.context)) if value
    }


def provider_resource(kube: KubeTarget) -> Resource:
    inputs = {"kubeconfig": None, "context": None} | provider_inputs(kube)
    return Resource(*names.CLUSTER_PROVIDER, inputs)


def in_this_cluster(resource: Resource) -> Resource:
    """A target's Kubernetes object, with the provider for the stack's own cluster."""
    # Neither a rollout that waits on a node that is down, nor a conflict with someone's edit, may fail the update.
    ours = {"pulumi.com/skipAwait": "true", "pulumi.com/patchForce": "true"}
    metadata = resource.inputs.get("metadata", {})
    inputs = {**resource.inputs, "metadata": metadata | {"annotations": metadata.get("annotations", {}) | ours}}
    # If the new one came first it would be the same object, and deleting the old one would remove it.
    return replace(resource, inputs=inputs, provider=names.CLUSTER_PROVIDER, delete_before_replace=True)


def _write_back_resource(write_back: WriteBack, kube: KubeTarget) -> Resource:
    inputs = _object_inputs(write_back, kube) | {"data": dict(write_back.data)}
    return _after_its_route(Resource(names.WRITE_BACK_TYPE, names.patch_name(write_back), inputs), write_back)


def _object_inputs(feedback: Status | WriteBack, kube: KubeTarget) -> dict[str, Any]:
    target = feedback.target
    return {"object": target.owner, "uid": target.uid, "kubeconfig": kube.kubeconfig, "context": kube.context}


def _after_its_route(resource: Resource, feedback: Status | WriteBack) -> Resource:
    return replace(resource, after=(names.key_id(feedback.after_key),)) if feedback.after_key else resource


def _with_allocated_address(
    resource: Resource, feedback: Status | WriteBack, built: Mapping[str, Built]
) -> Iterator[Resource]:
    """Gives nothing while a cloud that should allocate the address does not serve the route."""
    field, values = ("addresses", feedback.addresses) if isinstance(feedback, Status) else ("data", feedback.data)
    found = built[feedback.balancer].allocated.get(feedback.target.owner) if feedback.balancer in built else None
    if found:
        filled = _replaced(values, found.address)
        listeners = tuple(each.id for each in found.after)
        yield replace(
            resource, inputs={**resource.inputs, field: filled}, depends_on=listeners, balancer=feedback.balancer
        )
    elif CLOUD_ADDRESS not in (values.values() if isinstance(values, Mapping) else values):
        yield resource


def _replaced(values: Mapping[str, str] | tuple[str, ...], address: OutputOf) -> Any:
    if isinstance(values, Mapping):
        return {name: address if value == CLOUD_ADDRESS else value for name, value in values.items()}
    return [address if value == CLOUD_ADDRESS else value for value in values]
