"""A balancer's settings under `f5`."""

from typing import Annotated

from pydantic import Field

from exporter.model.fields import HOST_PATTERN
from exporter.model.setting_types import Port, Section, Text, matching

DevicePath = Annotated[str, matching(r"(/[-\w.]+){2,3}", "write its full path on the device, such as /Common/shop.crt")]


class DeviceCertificate(Section):
    """One that is already on the device."""

    certificate: DevicePath
    key: DevicePath
    chain: DevicePath | None = None


class F5Options(Section):
    host: Annotated[str, matching(r"[-A-Za-z0-9.]+", "write the device's host name alone, as its certificate has it")]
    port: Port = 443
    ca_file: Text
    default_certificate: DeviceCertificate = DeviceCertificate(
        certificate="/Common/default.crt", key="/Common/default.key"
    )
    certificates: dict[
        Annotated[str, matching(HOST_PATTERN, "write a host in lower case, such as *.example.net")], DeviceCertificate
    ] = Field(default={})
