"""The resources' types, names and plain inputs. Apart from the rest, so that `sync` can compare without loading Pulumi.

Types and names make up URNs, which are a stored format.
"""

from importlib.metadata import version
from typing import Any

from exporter.config.load import KubeTarget
from exporter.model.keys import resource_name
from exporter.model.published import Instance
from exporter.plan.records import catalog
from exporter.plan.result import Status, WriteBack

KEYS_TYPE = "consul:index/keys:Keys"
NODE_TYPE = "consul:index/node:Node"
SERVICE_TYPE = "consul:index/service:Service"
STATUS_TYPE = "pulumi-python:dynamic/exporter:LoadBalancerStatus"
PATCH_TYPE = "kubernetes:core/v1:ConfigMapPatch"
DAEMON_SET_TYPE = "kubernetes:apps/v1:DaemonSet"
PROVIDER_TYPE = "pulumi:providers:kubernetes"
PROVIDER_NAME = "cluster"


def provider_version(package: str) -> str:
    return version(f"pulumi_{package}")


def catalog_node_name(cluster_id: str) -> str:
    return f"catalog/{catalog.node_name(cluster_id)}"


def instance_name(cluster_id: str, instance: Instance) -> str:
    return resource_name(f"{catalog_node_name(cluster_id)}/{instance.id}")


def status_name(owner: str) -> str:
    return f"status/{owner}"


def status_inputs(status: Status, kube: KubeTarget) -> dict[str, Any]:
    target = status.target
    return {
        "object": target.owner,
        "uid": target.uid,
        "addresses": list(status.addresses),
        "kubeconfig": kube.kubeconfig,
        "context": kube.context,
    }


def provider_inputs(kube: KubeTarget) -> dict[str, str]:
    # Without the first, a change of data would replace the patch.
    inputs = {"enableConfigMapMutable": "true", "enableServerSideApply": "true"}
    return inputs | {
        name: value for name, value in (("kubeconfig", kube.kubeconfig), ("context", kube.context)) if value
    }


def patch_name(write_back: WriteBack) -> str:
    return f"write-back/{write_back.target.ref}"


def manifest_type(manifest: dict[str, Any]) -> str:
    group_version = manifest["apiVersion"] if "/" in manifest["apiVersion"] else f"core/{manifest['apiVersion']}"
    return f"kubernetes:{group_version}:{manifest['kind']}"


def manifest_name(manifest: dict[str, Any]) -> str:
    return f"agent/{manifest['metadata']['namespace']}/{manifest['metadata']['name']}"
