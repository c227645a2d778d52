"""How a stack's state shows that a target built a resource, and from which inputs.

The inputs in the state cannot tell: providers add defaults and reword values, and secrets are encrypted. So each such
resource names one more secret output, which it does not have. Pulumi keeps that name, and no provider acts on it.
"""

import hashlib
import json
from collections.abc import Iterable
from importlib.metadata import PackageNotFoundError, requires

from exporter.errors import ExporterError
from exporter.model.resources import Resource, substituted
from exporter.targets.resource_names import provider_version

_PREFIX = "serviceExporter"
_EXTRAS = {"openstack": "octavia", "gcp": "gce", "f5bigip": "f5", "alicloud": "alibaba"}


def fingerprint(resource: Resource) -> str:
    counted = {name: value for name, value in resource.inputs.items() if name not in resource.ignore_changes}
    inputs = substituted(counted, lambda found: [found.resource, found.output], lambda value: {"secret": value})
    options = (resource.depends_on, resource.provider, resource.deleted_with, plugin_version(resource))
    return _PREFIX + hashlib.sha256(json.dumps([inputs, options], sort_keys=True).encode()).hexdigest()[:20]


def fingerprint_among(secret_outputs: Iterable[str]) -> str | None:
    return next((each for each in secret_outputs if each.startswith(_PREFIX)), None)


def plugin_version(resource: Resource) -> str | None:
    """That of the package's SDK, which is how Pulumi knows the plugin to install. None if it has none."""
    try:
        return None if resource.package == "pulumi-python" else provider_version(resource.package)
    except PackageNotFoundError:
        if extra := _EXTRAS.get(resource.package):
            # Not by the extra's name: service-exporter is on no registry, so pip might fetch a stranger's package.
            sdk = next(each for each in requires("service-exporter") or () if each.endswith(f'"{extra}"'))
            raise ExporterError(
                f"the balancer {resource.balancer} needs the extra {extra}; "
                f"install it with: pip install '{sdk.partition(';')[0]}'"
            ) from None
        return None
