"""What a project needs for its balancers' targets."""

from collections.abc import Iterable

from exporter.model.settings import Settings

# By target, which is also the name of its extra: the variables that its provider takes its credentials from.
_VARIABLES = {
    "octavia": ("OS_AUTH_URL", "OS_REGION_NAME", "OS_APPLICATION_CREDENTIAL_ID", "OS_APPLICATION_CREDENTIAL_SECRET"),
    "gce": ("GOOGLE_CREDENTIALS",),
    "f5": ("BIGIP_USER", "BIGIP_PASSWORD"),
    "alibaba": ("ALIBABA_CLOUD_ACCESS_KEY_ID", "ALIBABA_CLOUD_ACCESS_KEY_SECRET"),
}


def extras_for(stacks: Iterable[Settings]) -> list[str]:
    used = {balancer.target for settings in stacks for balancer in settings.balancers.values()}
    return sorted(used & _VARIABLES.keys())


def credential_variables(extras: Iterable[str]) -> list[str]:
    return [name for extra in extras for name in _VARIABLES[extra]]
