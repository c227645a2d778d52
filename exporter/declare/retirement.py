"""The resource whose deletion is the first step of `pulumi destroy`, which runs no program.

States refer to its provider by this module's name and its own, so neither can change. A state holds no credentials.
"""

import json
import os
from typing import Any

import pulumi
from pulumi import dynamic

Properties = dict[str, Any]

_FIELDS = ("clusterId", "kvPrefix", "consul")


class RetirementProvider(dynamic.ResourceProvider):
    """It is never replaced, since that would delete it."""

    serialize_as_secret_always = False

    def diff(self, _id: str, olds: Properties, news: Properties) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=_record(olds) != _record(news))

    def create(self, props: Properties) -> dynamic.CreateResult:
        return dynamic.CreateResult("retirement", _record(props))

    def update(self, _id: str, _olds: Properties, news: Properties) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_record(news))

    def delete(self, _id: str, props: Properties) -> None:
        # These are slow to import, and every update loads this module.
        from exporter.consul.client import ConsulClient, resolve_consul  # noqa: PLC0415
        from exporter.consul.retirement import begin_destroy  # noqa: PLC0415

        client = ConsulClient(resolve_consul(json.loads(props["consul"]), os.environ))
        begin_destroy(client, props["kvPrefix"], props["clusterId"])


class Retirement(dynamic.Resource, module="exporter", name="Retirement"):
    def __init__(self, name: str, inputs: Properties, options: pulumi.ResourceOptions) -> None:
        super().__init__(RetirementProvider(), name, inputs, options)


def _record(props: Properties) -> Properties:
    return {name: props.get(name) for name in _FIELDS}
