"""The types and names of the resources that every stack has. They make up URNs, which are a stored format."""

import re
from functools import cache
from importlib.metadata import version

from exporter.model.keys import resource_name
from exporter.model.published import Instance
from exporter.model.resources import PROVIDERS, ResourceId
from exporter.plan.records import catalog
from exporter.plan.result import WriteBack

KEYS_TYPE = "consul:index/keys:Keys"
NODE_TYPE = "consul:index/node:Node"
SERVICE_TYPE = "consul:index/service:Service"
STATUS_TYPE = "pulumi-python:dynamic/exporter:LoadBalancerStatus"
WRITE_BACK_TYPE = "pulumi-python:dynamic/exporter:ConfigMapKeys"
PATCH_TYPE = "kubernetes:core/v1:ConfigMapPatch"
DAEMON_SET_TYPE = "kubernetes:apps/v1:DaemonSet"
PROVIDER_TYPE = f"{PROVIDERS}kubernetes"
PROVIDER_NAME = "cluster"
CLUSTER_PROVIDER = ResourceId(PROVIDER_TYPE, PROVIDER_NAME)

_OUR_NAMES = {
    # A key under any kvPrefix and clusterId, since a stack's state may be of earlier settings.
    KEYS_TYPE: re.compile(r".+/((nodes|clusters)/[^/]+|balancers/[^/]+/[^/]+/(config|(groups|routes)/.+))"),
    NODE_TYPE: re.compile(r"catalog/[^/]+"),
    SERVICE_TYPE: re.compile(r"catalog/[^/]+/.+"),
    STATUS_TYPE: re.compile(r"status/.+"),
    WRITE_BACK_TYPE: re.compile(r"write-back/.+"),
    PATCH_TYPE: re.compile(r"write-back/.+"),
    DAEMON_SET_TYPE: re.compile(r"agent/[^/]+/service-exporter-agent-.+"),
}


def has_our_name(resource: ResourceId) -> bool:
    """Whether it is one of the above, as opposed to a resource of the same type that a user added."""
    return resource.type in _OUR_NAMES and bool(_OUR_NAMES[resource.type].fullmatch(resource.name))


@cache
def provider_version(package: str) -> str:
    return version(f"pulumi_{package}")


def key_id(key: str) -> ResourceId:
    return ResourceId(KEYS_TYPE, resource_name(key))


def catalog_node_name(cluster_id: str) -> str:
    return f"catalog/{catalog.node_name(cluster_id)}"


def instance_name(cluster_id: str, instance: Instance) -> str:
    return resource_name(f"{catalog_node_name(cluster_id)}/{instance.id}")


def status_name(owner: str) -> str:
    return f"status/{owner}"


def patch_name(write_back: WriteBack) -> str:
    return f"write-back/{write_back.target.ref}"
