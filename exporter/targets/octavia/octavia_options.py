"""A balancer's settings under `octavia`."""

from typing import Annotated, Literal

from pydantic import Field

from exporter.model.setting_types import Number, Section, Text, matching, one_or_many

Uuid = Annotated[
    str, matching(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "write its ID, as `openstack` lists it, not its name")
]
SecretUrl = Annotated[str, matching(r"https?://\S+", "write the URL that `openstack secret store` printed")]


class OctaviaOptions(Section):
    subnet_id: Uuid
    ip_version: Literal[4, 6] = 4  # of that subnet
    floating_network: Text | None = None
    member_subnet_id: Uuid | None = None
    provider: Text | None = None
    flavor_id: Uuid | None = None
    availability_zone: Text | None = None
    certificates: Annotated[tuple[SecretUrl, ...], one_or_many] = ()  # the first is the default
    idle_seconds: Annotated[Number, Field(ge=1, le=86400)] = 3600
    shared_address: bool = True
