"""A balancer's settings under `gce`."""

from typing import Annotated

from pydantic import Field

from exporter.model.setting_types import Section, matching, one_or_many

MOST_CERTIFICATES = 15

GceName = Annotated[
    str, matching(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", "write its name alone: lower-case letters, digits and '-'")
]
ProjectId = Annotated[
    str, matching(r"([-a-z0-9.]+:)?[a-z][-a-z0-9]{4,28}[a-z0-9]", "write the project's ID, such as shop-prod-4821")
]


class GceOptions(Section):
    project: ProjectId
    network: GceName
    subnetwork: GceName
    network_project: ProjectId | None = None  # the host project of a shared VPC
    node_tags: Annotated[tuple[GceName, ...], Field(min_length=1), one_or_many]
    certificates: Annotated[tuple[GceName, ...], Field(max_length=MOST_CERTIFICATES), one_or_many] = ()

    @property
    def network_path(self) -> str:
        return f"projects/{self.network_project or self.project}/global/networks/{self.network}"

    def subnetwork_path(self, zone: str) -> str:
        region = zone.rpartition("-")[0]
        return f"projects/{self.network_project or self.project}/regions/{region}/subnetworks/{self.subnetwork}"
