"""A balancer's settings under `alibaba`."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from exporter.model.setting_types import Section, matching

ZoneId = Annotated[str, matching(r"[a-z]{2}-[-a-z0-9]+", "name a zone by its ID, such as eu-central-1a")]
VSwitchId = Annotated[str, matching(r"vsw-[a-z0-9]+", "write the ID of that zone's vSwitch, which starts with vsw-")]


def _enough(zones: dict[str, str]) -> dict[str, str]:
    if not 2 <= len(zones) <= 10:
        raise ValueError("an NLB needs 2 to 10 zones, each with its vSwitch")
    return zones


class AlibabaOptions(Section):
    vpc_id: Annotated[str, matching(r"vpc-[a-z0-9]+", "write the VPC's ID, which starts with vpc-")]
    zones: Annotated[dict[ZoneId, VSwitchId], AfterValidator(_enough)]
    address_type: Literal["Internet", "Intranet"] = "Internet"
    resource_group_id: Annotated[str, matching(r"rg-[a-z0-9]+", "write an ID that starts with rg-")] | None = None
