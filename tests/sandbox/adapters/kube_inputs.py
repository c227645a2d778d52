"""What the official Kubernetes plugin makes of a resource's inputs."""

import copy
import functools
import json

from kube_client import kubectl
from plugin import UNKNOWN, Refusal, differences

_SERVERS_OWN = (
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "generation",
    "managedFields",
    "resourceVersion",
    "uid",
)
WORKLOADS = ("DaemonSet", "Deployment", "StatefulSet")


def has_unknowns(value):
    return UNKNOWN in json.dumps(value)


def annotation(body, name):
    return body.get("metadata", {}).get("annotations", {}).get(f"pulumi.com/{name}")


def normalised(inputs):
    """The inputs after a trip through Kubernetes' Go types, and without the metadata that the server owns."""
    if not has_unknowns(inputs):
        inputs = pruned(_typed(json.dumps(inputs)), inputs) if inputs["kind"] in WORKLOADS else _omit_empty(inputs)
    inputs = copy.deepcopy(inputs)
    if isinstance(inputs.get("metadata"), dict):
        inputs["metadata"] = {key: value for key, value in inputs["metadata"].items() if key not in _SERVERS_OWN}
    return inputs


def _omit_empty(inputs):
    def filled(fields):
        return {key: value for key, value in fields.items() if value not in ({}, [], "")}

    return filled(inputs) | {"metadata": filled(inputs.get("metadata", {}))}


@functools.cache
def _typed(text):
    """Go drops most empty fields and rewrites quantities. `kubectl set --local` decodes and encodes in the same way."""
    given = json.loads(text)
    typed = kubectl("set", "serviceaccount", "--local", "--filename=-", "--output=json", "placeholder", input=text)
    pod = typed["spec"]["template"]["spec"]
    del pod["serviceAccountName"]
    if account := given["spec"]["template"]["spec"].get("serviceAccountName"):
        pod["serviceAccountName"] = account
    # The plugin drops an unknown field in silence. Here it is refused, so that a test notices.
    for path, kind in differences(given, typed):
        if kind == "DELETE" and functools.reduce(lambda value, step: value[step], path, given):
            raise Refusal(f"unknown field {'.'.join(map(str, path))}")
    return typed


def pruned(live, given):
    """The live object, cut down to the fields that were given."""
    if isinstance(live, dict) and isinstance(given, dict):
        return {key: pruned(item, given[key]) for key, item in live.items() if key in given}
    if isinstance(live, list) and isinstance(given, list):
        return [pruned(*pair) for pair in zip(live, given, strict=False)]
    return live
