"""Everything that a stack holds, as one pure list. Declaring, `sync` and the reports all read it."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import cache
from importlib.metadata import version
from typing import Any

from exporter.frozen import frozen
from exporter.model.conditions import GatewayStatus, as_text
from exporter.model.keys import OWNER_META, marker_key, node_in_catalog, node_list_key, resource_name
from exporter.model.kinds import BUILT_IN_KINDS, KINDS
from exporter.model.objects import Namespaced, Shown, StatusChange
from exporter.model.published import Entry, Instance, KubeChoice
from exporter.model.resources import PROVIDERS, OutputOf, RecordedOutputs, Resource, ResourceId, references, substituted
from exporter.model.settings import Settings
from exporter.model.targets import CLOUD_ADDRESS, Built, target_named
from exporter.planner.records import NODE_ADDRESS, TAG
from exporter.planner.result import Plan, Status, WriteBack, balancer_plans, stack_outputs
from exporter.stack_config import Config

KEYS_TYPE = "consul:index/keys:Keys"
NODE_TYPE = "consul:index/node:Node"
SERVICE_TYPE = "consul:index/service:Service"
DAEMON_SET_TYPE = "kubernetes:apps/v1:DaemonSet"
PROVIDER_TYPE = f"{PROVIDERS}kubernetes"
CLUSTER_PROVIDER = ResourceId(PROVIDER_TYPE, "cluster")
STATUSES = ResourceId("pulumi-python:dynamic/exporter:Statuses", "statuses")
RETIREMENT = ResourceId("pulumi-python:dynamic/exporter:Retirement", "retirement")

# Released states hold one of these for each object. They may go only in an update that declares STATUSES.
_PER_OBJECT_NAMES = {
    "pulumi-python:dynamic/exporter:LoadBalancerStatus": re.compile(r"status/.+"),
    "pulumi-python:dynamic/exporter:ConfigMapKeys": re.compile(r"write-back/.+"),
    "kubernetes:core/v1:ConfigMapPatch": re.compile(r"write-back/.+"),
}
_OUR_NAMES = {
    # A key under any kvPrefix and clusterId, since a stack's state may be of earlier settings.
    KEYS_TYPE: re.compile(r".+/((nodes|clusters)/[^/]+|balancers/[^/]+/[^/]+/(config|(groups|routes)/.+))"),
    NODE_TYPE: re.compile(r"catalog/[^/]+"),
    SERVICE_TYPE: re.compile(r"catalog/[^/]+/.+"),
    DAEMON_SET_TYPE: re.compile(r"agent/[^/]+/service-exporter-agent-.+"),
    STATUSES.type: re.compile(STATUSES.name),
    RETIREMENT.type: re.compile(RETIREMENT.name),
    **_PER_OBJECT_NAMES,
}


@frozen
class WantedStatus:
    """What one object should show of its route. A ConfigMap has no status, so it shows that in its own keys."""

    subject: Namespaced
    shown: Shown
    wanted: Any  # like `shown`, with an OutputOf for an address that a cloud allocates
    listeners: tuple[ResourceId, ...] = ()  # that cloud's resources, which must serve the address first
    takes_over: bool = False  # as in a StatusChange


@frozen
class StackContents:
    resources: tuple[Resource, ...]  # each after those that it needs
    outputs: Mapping[str, Any]  # an address that a cloud allocates is an OutputOf
    statuses: tuple[WantedStatus, ...] = ()
    clouds: frozenset[str] = frozenset()  # the balancers that a cloud or a device carries
    recorded: RecordedOutputs = field(default_factory=dict)  # what their targets were shown of the state


def stack_contents(
    plan: Plan,
    config: Config,
    provider_kube: KubeChoice | None = None,
    recorded: RecordedOutputs | None = None,
    *,
    watched: bool = False,
) -> StackContents:
    """`provider_kube` is how the Kubernetes provider reaches the cluster, if not by the config's own words.

    `watched` is whether `watch` has ever led the stack.
    """
    built = build_targets(plan, config, recorded)
    in_consul = list(_consul_resources(plan, config))
    # One failure may end an update. A cloud that is slow, or refuses something, must find the keys already written.
    keys = tuple(resource.id for resource in in_consul if resource.type == KEYS_TYPE)
    rest = [replace(resource, after=keys) for resource in target_resources(built)]
    if any(resource.provider == CLUSTER_PROVIDER for resource in rest):
        rest.insert(0, _provider_resource(provider_kube or config.kube))
    if statuses := tuple(wanted_statuses(plan, built)):
        listeners = (listener for status in statuses for listener in status.listeners)
        resource = statuses_resource(statuses, config.kube, clears=not plan.blocked_by("hold"))
        rest.append(replace(resource, after=(*keys, *listeners)))
    # Any other stack has no traffic to end and nobody to refuse for, and is spared the start of a provider.
    if plan.settings.balancers or watched:
        rest.append(_retirement_resource(plan, config))
    addresses = {
        (balancer, owner): allocated.address
        for balancer, result in built.items()
        for owner, allocated in result.allocated.items()
    }
    outputs = stack_outputs(plan, config.datacenter, addresses)
    return StackContents((*in_consul, *rest), outputs, statuses, cloud_balancers(plan.settings), recorded or {})


def has_our_name(resource: ResourceId) -> bool:
    """Whether it is one of the above, as opposed to a resource of the same type that a user added."""
    return resource.type in _OUR_NAMES and bool(_OUR_NAMES[resource.type].fullmatch(resource.name))


def is_per_object_status(resource: ResourceId) -> bool:
    return resource.type in _PER_OBJECT_NAMES and has_our_name(resource)


@cache
def provider_version(package: str) -> str:
    return version(f"pulumi_{package}")


# Consul's keys and catalog


@frozen
class ConsulScope:
    """Where in Consul the resources are. The provider reads a catalog entry's scope back, so each must name it."""

    datacenter: str | None = None
    namespace: str | None = None
    partition: str | None = None
    keys_namespace: str | None = None


def consul_scope(config: Config) -> ConsulScope:
    to = config.consul
    return ConsulScope(*(name or None for name in (to.datacenter, to.namespace, to.partition, to.keys_namespace)))


def key_id(key: str) -> ResourceId:
    return ResourceId(KEYS_TYPE, resource_name(key))


def catalog_node_id(cluster_id: str) -> ResourceId:
    return ResourceId(NODE_TYPE, f"catalog/{node_in_catalog(cluster_id)}")


def instance_id(cluster_id: str, instance: str) -> ResourceId:
    return ResourceId(SERVICE_TYPE, resource_name(f"{catalog_node_id(cluster_id).name}/{instance}"))


def key_resource(key: str, entry: Entry, scope: ConsulScope) -> Resource:
    """A key that moves to another resource is written by the new one and then deleted by the old one. So the name is
    the key's path alone, and there is no parent, dependency or provider that could change.
    """
    inputs = {"keys": key_input(key, entry), "datacenter": scope.datacenter, "namespace": scope.keys_namespace}
    return Resource(*key_id(key), inputs, delete_before_replace=True, secret_outputs=("token",))


def key_input(key: str, entry: Entry) -> list[dict[str, Any]]:
    return [{"path": key, "value": entry.value, "flags": entry.flags, "delete": True}]


def _consul_resources(plan: Plan, config: Config) -> Iterator[Resource]:
    scope = consul_scope(config)
    yield from (key_resource(key, entry, scope) for key, entry in plan.entries.items())
    if plan.settings.catalog or plan.instances:
        yield _catalog_node(plan.settings, scope)
        yield from (_catalog_instance(instance, plan.settings, scope) for instance in plan.instances.values())


def _retirement_resource(plan: Plan, config: Config) -> Resource:
    """The engine deletes in rounds, the longest chains of dependencies first. So depending on one key puts this before
    all of them. The marker is a target of every update, and would take this along, so the node list is preferred.
    """
    prefix, cluster_id = plan.settings.kv_prefix, plan.settings.cluster_id
    nodes = node_list_key(prefix, cluster_id)
    key = nodes if nodes in plan.entries else marker_key(prefix, cluster_id)
    inputs = {"clusterId": cluster_id, "kvPrefix": prefix, "consul": json.dumps(config.consul_config, sort_keys=True)}
    return Resource(*RETIREMENT, inputs, depends_on=(key_id(key),))


def _catalog_node(settings: Settings, scope: ConsulScope) -> Resource:
    """No agent runs on this node, so none erases its services."""
    inputs = {
        "name": node_in_catalog(settings.cluster_id),
        "address": NODE_ADDRESS,
        "datacenter": scope.datacenter,
        "partition": scope.partition,
        # consul-esm runs the checks of external nodes. It must not ping this made-up address.
        "meta": {"external-node": "true", "external-probe": "false"},
    }
    node = catalog_node_id(settings.cluster_id)
    return Resource(*node, inputs, delete_before_replace=True, secret_outputs=("token",))


def _catalog_instance(instance: Instance, settings: Settings, scope: ConsulScope) -> Resource:
    inputs = {
        "serviceId": instance.id,
        "name": instance.name,
        "node": node_in_catalog(settings.cluster_id),
        "address": instance.address,
        "port": instance.port,
        "tags": [settings.cluster_id, TAG],
        "meta": {OWNER_META: instance.owner},
        "checks": [_check(instance)] if settings.catalog_checks else None,
        "datacenter": scope.datacenter,
        "namespace": scope.namespace,
        "partition": scope.partition,
    }
    id, node = instance_id(settings.cluster_id, instance.id), catalog_node_id(settings.cluster_id)
    return Resource(*id, inputs, depends_on=(node,), delete_before_replace=True)


def _check(instance: Instance) -> dict[str, str]:
    host = f"[{instance.address}]" if ":" in instance.address else instance.address
    return {
        "checkId": f"service:{instance.id}",
        "name": "Node port",
        "tcp": f"{host}:{instance.port}",
        "interval": "10s",
        "timeout": "5s",
        # A check starts critical, which would take the instance out of DNS until consul-esm reached it.
        "status": "passing",
        # The provider's default would deregister the instance after 30 s.
        "deregisterCriticalServiceAfter": "0s",
    }


# What the targets build


def cloud_balancers(settings: Settings) -> frozenset[str]:
    return frozenset(name for name, balancer in settings.balancers.items() if balancer.support.one_cluster)


def build_targets(plan: Plan, config: Config, recorded: RecordedOutputs | None = None) -> dict[str, Built]:
    """By balancer."""
    plans = (replace(part, recorded=recorded or {}) for part in balancer_plans(plan, lambda: config.consul))
    return {part.name: target_named(part.balancer.target).build(part) for part in plans}


def target_resources(built: Mapping[str, Built]) -> Iterator[Resource]:
    """What the balancers' targets have built, each with the name of its balancer."""
    for balancer, result in built.items():
        for resource in result.resources:
            is_here = resource.type.startswith("kubernetes:") and resource.provider is None
            yield replace(_in_this_cluster(resource) if is_here else resource, balancer=balancer)


def _in_this_cluster(resource: Resource) -> Resource:
    """A target's Kubernetes object, with the provider for the stack's own cluster."""
    # Neither a rollout that waits on a node that is down, nor a conflict with someone's edit, may fail the update.
    ours = {"pulumi.com/skipAwait": "true", "pulumi.com/patchForce": "true"}
    metadata = resource.inputs.get("metadata", {})
    inputs = {**resource.inputs, "metadata": metadata | {"annotations": metadata.get("annotations", {}) | ours}}
    # If the new one came first it would be the same object, and deleting the old one would remove it.
    return replace(resource, inputs=inputs, provider=CLUSTER_PROVIDER, delete_before_replace=True)


def _provider_resource(kube: KubeChoice) -> Resource:
    inputs = {
        "kubeconfig": kube.kubeconfig or None,
        "context": kube.context or None,
        "enableConfigMapMutable": "true",  # or a change of data would replace a ConfigMap
        "enableServerSideApply": "true",
        # An object is then created by an apply, which RBAC can allow by name, and which adopts one that the state lost.
        "upsertExistingObjects": "true",
    }
    return Resource(*CLUSTER_PROVIDER, inputs)


# Statuses


def status_changes(statuses: Sequence[WantedStatus], address_of: Callable[[OutputOf], Any]) -> list[StatusChange]:
    """For those that their objects do not show yet. One whose cloud has given no address is left as it is."""
    changes = []
    for status in statuses:
        if all(isinstance(address_of(reference), str) for reference in references(status.wanted)):
            wanted = substituted(status.wanted, address_of, str)
            if isinstance(status.wanted, tuple):  # the pieces of one text
                wanted = "".join(wanted)
            if wanted != status.shown or status.takes_over:
                subject = status.subject
                changes.append(StatusChange(subject.owner, subject.uid, status.shown, wanted, status.takes_over))
    return changes


def statuses_resource(statuses: Sequence[WantedStatus], kube: KubeChoice, *, clears: bool) -> Resource:
    """Without `clears`, an object that has left the list keeps its status. Only `pulumi up` fills in `writes`."""
    registered = (KINDS[name] for name in sorted({status.subject.kind for status in statuses}))
    inputs = {
        "objects": {status.subject.owner: status.subject.uid for status in statuses},
        # The provider's process runs no program of the user's, so it must be told where a registered kind is served.
        "kinds": {kind.name: [kind.api_version, kind.plural] for kind in registered if kind.name not in BUILT_IN_KINDS},
        "kubeconfig": kube.kubeconfig,
        "context": kube.context,
        "clears": clears,
        "writes": [],
    }
    return Resource(*STATUSES, inputs)


def wanted_statuses(plan: Plan, built: Mapping[str, Built]) -> Iterator[WantedStatus]:
    """There is none while a cloud that should allocate the address does not serve the route."""
    feedback: list[Status | WriteBack] = [*plan.statuses, *plan.write_backs]
    for planned in feedback:
        if isinstance(planned, Status):
            shown = planned.subject.status
            takes_over = bool(shown.addresses) and not shown.ours
            status = WantedStatus(planned.subject, list(shown.addresses), list(planned.addresses), (), takes_over)
        else:
            status = WantedStatus(planned.subject, dict(planned.subject.written), dict(planned.data))
        allocated = built[planned.balancer].allocated.get(planned.subject.owner) if planned.balancer in built else None
        if allocated:
            listeners = tuple(listener.id for listener in allocated.after)
            yield replace(status, wanted=_with_address(status.wanted, allocated.address), listeners=listeners)
        elif CLOUD_ADDRESS not in (status.wanted.values() if isinstance(status.wanted, dict) else status.wanted):
            yield status
    for conditions in plan.gateway_statuses:
        if conditions.is_live:
            yield from _wanted_conditions(conditions, built)


def _wanted_conditions(planned: GatewayStatus, built: Mapping[str, Built]) -> Iterator[WantedStatus]:
    subject, text = planned.subject, planned.text
    if service := planned.service:
        yield WantedStatus(service, service.text if service.is_current else "", service.text)
    addresses = planned.status.get("addresses")
    allocated = built[planned.balancer].allocated.get(subject.owner) if planned.balancer in built else None
    if allocated and addresses:
        kind = "Hostname" if allocated.is_hostname else "IPAddress"
        unknown = as_text({**planned.status, "addresses": [{"type": kind, "value": CLOUD_ADDRESS}]})
        before, _, after = unknown.partition(CLOUD_ADDRESS)  # The addresses sort first.
        listeners = tuple(listener.id for listener in allocated.after)
        yield WantedStatus(subject, subject.shown, (before, allocated.address, after), listeners)
    elif not addresses or addresses[0]["value"] != CLOUD_ADDRESS:
        yield WantedStatus(subject, subject.shown, text)


def _with_address(wanted: Any, address: OutputOf) -> Any:
    if isinstance(wanted, dict):
        return {name: address if value == CLOUD_ADDRESS else value for name, value in wanted.items()}
    return [address if value == CLOUD_ADDRESS else value for value in wanted]
