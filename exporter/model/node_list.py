"""The NodeList: where a cluster's node ports are reached, byte for byte as kube-service-exporter writes it."""

from dataclasses import dataclass
from functools import cached_property

from exporter.model import go_json
from exporter.model.objects import Node

EMPTY_LIST = "null"


@dataclass(frozen=True)
class NodeChoice:
    """Why a node is in the list, or is not."""

    name: str
    listed: bool
    reason: str


@dataclass(frozen=True)
class NodeList:
    nodes: list[Node]  # those that are listed, by name
    choices: tuple[NodeChoice, ...]  # one for every node of the cluster

    @cached_property
    def value(self) -> str:
        """As stored at `nodes/<clusterId>`: one entry for each address."""
        entries = [
            go_json.dumps_fields({"Name": node.name, "Address": address})
            for node in self.nodes
            for address in node.addresses
        ]
        return f"[{','.join(entries)}]" if entries else EMPTY_LIST
