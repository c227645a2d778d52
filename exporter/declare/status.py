"""What is written back to the cluster's objects, as dynamic resources.

pulumi-kubernetes cannot write `status.loadBalancer`, and its patch of a ConfigMap brings a deleted one back. The state
refers to the providers by this module's name and their own, so none of those can change. It holds no credentials: a
provider finds them anew in each run.
"""

from functools import lru_cache
from typing import Any

import pulumi
from pulumi import dynamic

from exporter.config.load import KubeTarget
from exporter.errors import ExporterError
from exporter.kube.api import ApiError, KubeApi, Place
from exporter.kube.status_writer import StatusTarget, read_status, write_status
from exporter.model.resources import Resource
from exporter.targets.resource_names import STATUS_TYPE

Properties = dict[str, Any]

# Not the manager of the first release's patches, so that removing one of those leaves the keys in place.
WRITE_BACK_MANAGER = "service-exporter-write-back"


class _Feedback(dynamic.ResourceProvider):
    """Keeps one property, `field`, written to the object that has the resource's UID."""

    serialize_as_secret_always = False
    field: str

    def _read(self, props: Properties) -> Any:
        raise NotImplementedError

    def _write(self, props: Properties, value: Any) -> None:
        """None removes what was written."""
        raise NotImplementedError

    def create(self, props: Properties) -> dynamic.CreateResult:
        self._write(props, props[self.field])
        return dynamic.CreateResult(props["object"], props)

    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        try:
            return dynamic.ReadResult(id_, props | {self.field: self._read(props)})
        except ExporterError:
            # The stored context may be out of date. The program reads the cluster next, and reports a real fault.
            return dynamic.ReadResult(id_, props)

    def diff(self, _id: str, olds: Properties, news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=any(olds.get(name) != value for name, value in news.items()))

    def update(self, _id: str, _olds: Properties, news: Properties) -> dynamic.UpdateResult:
        self._write(news, news[self.field])
        return dynamic.UpdateResult(news)

    def delete(self, _id: str, props: Properties) -> None:
        self._write(props, None)


class StatusProvider(_Feedback):
    field = "addresses"

    def _read(self, props: Properties) -> list[str]:
        current = read_status(_api(props), _target(props))
        return list(current.addresses) if current else []

    def _write(self, props: Properties, value: Any) -> None:
        write_status(_api(props), _target(props), value or [])


class WriteBackProvider(_Feedback):
    field = "data"

    def _read(self, props: Properties) -> dict[str, str]:
        data = (self._config_map(props) or {}).get("data") or {}
        return {name: data[name] for name in props["data"] if name in data}

    def _write(self, props: Properties, value: Any) -> None:
        if self._config_map(props) is None:
            return
        target = _target(props)
        # With its UID, applying to a ConfigMap that has just been deleted fails instead of creating it again.
        metadata = {"namespace": target.namespace, "name": target.name, "uid": target.uid}
        body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": value or {}}
        try:
            _api(props).call("patch", _place(target), {"fieldManager": WRITE_BACK_MANAGER, "force": "true"}, body)
        except ApiError as error:
            # 422 is an immutable ConfigMap, which keeps what it has.
            if self._config_map(props) is not None and not (error.status == 422 and value is None):
                raise

    def _config_map(self, props: Properties) -> Properties | None:
        target = _target(props)
        found = _api(props).get(_place(target))
        return found if found and found["metadata"]["uid"] == target.uid else None


class _StatusResource(dynamic.Resource, module="exporter", name="LoadBalancerStatus"):
    pass


class _WriteBackResource(dynamic.Resource, module="exporter", name="ConfigMapKeys"):
    pass


def dynamic_resource(resource: Resource, inputs: Properties, options: pulumi.ResourceOptions) -> pulumi.CustomResource:
    if resource.type == STATUS_TYPE:
        return _StatusResource(StatusProvider(), resource.name, inputs, options)
    return _WriteBackResource(WriteBackProvider(), resource.name, inputs, options)


def _target(props: Properties) -> StatusTarget:
    kind, namespace, name = props["object"].split("/")
    return StatusTarget(kind, namespace, name, props["uid"])


def _place(target: StatusTarget) -> Place:
    return Place(target.kind, target.namespace, target.name)


def _api(props: Properties) -> KubeApi:
    return _connect(KubeTarget(props["kubeconfig"], props["context"]))


@lru_cache(maxsize=4)
def _connect(target: KubeTarget) -> KubeApi:
    return KubeApi(target)
