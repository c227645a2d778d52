"""What pulumi-kubernetes declares: the agent's DaemonSet, and the keys written back to ConfigMaps."""

from typing import Any

import pulumi

from exporter.config.load import KubeTarget
from exporter.declare.names import PROVIDER_NAME, manifest_name, patch_name, provider_inputs, provider_version
from exporter.declare.ordering import once_published
from exporter.model.objects import FIELD_MANAGER
from exporter.plan.result import WriteBack


def cluster_provider(kube: KubeTarget) -> pulumi.ProviderResource:
    """Not pulumi_kubernetes.Provider, which would copy this machine's KUBECONFIG into the state."""
    options = pulumi.ResourceOptions(version=provider_version("kubernetes"))
    return pulumi.ProviderResource("kubernetes", PROVIDER_NAME, provider_inputs(kube), options)


def config_map_patch(
    write_back: WriteBack, route: pulumi.Resource | None, provider: pulumi.ProviderResource
) -> pulumi.Resource:
    from pulumi_kubernetes.core.v1 import ConfigMapPatch

    target = write_back.target
    metadata: Any = {
        "namespace": target.namespace,
        "name": target.name,
        # With its UID, applying to a ConfigMap that has just been deleted fails instead of creating it again.
        "uid": target.uid or None,
        "annotations": {"pulumi.com/patchFieldManager": FIELD_MANAGER, "pulumi.com/patchForce": "true"},
    }
    return ConfigMapPatch(
        patch_name(write_back),
        metadata=metadata,
        data=once_published(route, dict(write_back.data)),
        opts=pulumi.ResourceOptions(provider=provider),
    )


def daemon_set(manifest: dict[str, Any], provider: pulumi.ProviderResource) -> pulumi.Resource:
    from pulumi_kubernetes.apps.v1 import DaemonSet

    # Neither a rollout that waits on a node that is down, nor a conflict with someone's edit, may hold up the keys.
    ours = {"pulumi.com/skipAwait": "true", "pulumi.com/patchForce": "true"}
    annotations = manifest["metadata"].get("annotations", {}) | ours
    return DaemonSet(
        manifest_name(manifest),
        metadata=manifest["metadata"] | {"annotations": annotations},
        spec=manifest["spec"],
        opts=pulumi.ResourceOptions(provider=provider),
    )
