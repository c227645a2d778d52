"""`status.loadBalancer` as a dynamic resource, since pulumi-kubernetes cannot write it.

The state refers to StatusProvider by this module's name and its own, so neither can change. It holds no credentials:
the provider finds them anew in each run.
"""

from functools import lru_cache
from typing import Any

import pulumi
from pulumi import dynamic

from exporter.config.load import KubeTarget
from exporter.declare.names import status_inputs, status_name
from exporter.declare.ordering import once_published
from exporter.errors import ExporterError
from exporter.kube.api import KubeApi
from exporter.kube.status_writer import StatusTarget, read_status, write_status
from exporter.plan.result import Status

Properties = dict[str, Any]


class StatusProvider(dynamic.ResourceProvider):
    serialize_as_secret_always = False

    def create(self, props: Properties) -> dynamic.CreateResult:
        write_status(_api(props), _target(props), props["addresses"])
        return dynamic.CreateResult(props["object"], props)

    def read(self, id_: str, props: Properties) -> dynamic.ReadResult:
        try:
            current = read_status(_api(props), _target(props))
        except ExporterError:
            # The stored context may be out of date. The program reads the cluster next, and reports a real fault.
            return dynamic.ReadResult(id_, props)
        return dynamic.ReadResult(id_, props | {"addresses": list(current.addresses) if current else []})

    def diff(self, _id: str, olds: Properties, news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=any(olds.get(name) != value for name, value in news.items()))

    def update(self, _id: str, _olds: Properties, news: Properties) -> dynamic.UpdateResult:
        write_status(_api(news), _target(news), news["addresses"])
        return dynamic.UpdateResult(news)

    def delete(self, _id: str, props: Properties) -> None:
        write_status(_api(props), _target(props), [])


class LoadBalancerStatus(dynamic.Resource, module="exporter", name="LoadBalancerStatus"):
    def __init__(self, status: Status, kube: KubeTarget, route: pulumi.Resource | None) -> None:
        inputs = status_inputs(status, kube)
        inputs["addresses"] = once_published(route, inputs["addresses"])
        super().__init__(StatusProvider(), status_name(status.target.owner), inputs)


def _target(props: Properties) -> StatusTarget:
    kind, namespace, name = props["object"].split("/")
    return StatusTarget(kind, namespace, name, props["uid"])


def _api(props: Properties) -> KubeApi:
    return _connect(KubeTarget(props["kubeconfig"], props["context"]))


@lru_cache(maxsize=4)
def _connect(target: KubeTarget) -> KubeApi:
    return KubeApi(target)
