"""Plans the node list: selector fallback, readiness and `pretend-ready-until`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from exporter.model import annotations
from exporter.model.findings import Findings
from exporter.model.keys import cluster_owner
from exporter.model.node_list import NodeChoice, NodeList
from exporter.model.objects import Node, Snapshot
from exporter.model.selectors import parse_selector
from exporter.model.settings import Settings

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d([.,]\d+)?(Z|[-+]\d\d:\d\d)", re.ASCII)


@dataclass(frozen=True)
class Readiness:
    """Judges a set of nodes. If over half are not Ready, the control plane is the likelier fault."""

    pretending: dict[str, datetime]
    not_ready: int
    total: int

    @property
    def ignored(self) -> bool:
        return self.not_ready * 2 > self.total

    def objection(self, node: Node) -> str | None:
        if node.name in self.pretending:
            return None
        if node.cordoned:
            return "cordoned"
        return None if node.ready or self.ignored else "not Ready"


def pretending_nodes(nodes: Sequence[Node], now: datetime, findings: Findings) -> dict[str, datetime]:
    """Until when each node counts as Ready."""
    found = {}
    for node in nodes:
        findings.warn(node.owner, *annotations.misspellings(node.annotations))
        if annotations.PRETEND_READY not in node.annotations:
            continue
        until = _parse_time(node.annotations[annotations.PRETEND_READY])
        if until is None:
            findings.warn(
                node.owner,
                f"{annotations.describe(node.annotations, annotations.PRETEND_READY)}, which is ignored; "
                "write an RFC 3339 time such as 2030-01-31T12:00:00Z",
            )
        elif until > now:
            found[node.name] = until
    return found


def judge(nodes: Sequence[Node], pretending: dict[str, datetime], cluster_id: str, findings: Findings) -> Readiness:
    not_ready = sum(not node.ready and node.name not in pretending for node in nodes)
    readiness = Readiness(pretending, not_ready, len(nodes))
    if readiness.ignored:
        findings.warn(
            cluster_owner(cluster_id),
            f"{not_ready} of {len(nodes)} selected nodes are not Ready, so readiness is ignored; "
            "check the control plane",
        )
    return readiness


def plan_node_list(
    settings: Settings, snapshot: Snapshot, pretending: dict[str, datetime], findings: Findings
) -> NodeList:
    selectors = settings.node_selectors or ("",)
    matching = {text: [n for n in snapshot.nodes if parse_selector(text).matches(n.labels)] for text in selectors}
    # Judged over all selectors together, so that one dead pool falls back to the next instead of being listed.
    selected = {node.name: node for nodes in matching.values() for node in nodes}
    readiness = judge(list(selected.values()), pretending, settings.cluster_id, findings)
    winner, listed = selectors[0], []
    for text in selectors:
        if usable := [node for node in matching[text] if not readiness.objection(node)]:
            winner, listed = text, usable
        if len(usable) > settings.node_min_count:
            break
    if snapshot.nodes and not selected:
        findings.warn(
            cluster_owner(settings.cluster_id), f"no node matches nodeSelectors {list(selectors)}; check them"
        )
    return NodeList(listed, tuple(_explain(node, winner, readiness) for node in snapshot.nodes))


def _explain(node: Node, selector: str, readiness: Readiness) -> NodeChoice:
    if not parse_selector(selector).matches(node.labels):
        return NodeChoice(node.name, False, f"does not match the selector in use, {selector}")
    if objection := readiness.objection(node):
        return NodeChoice(node.name, False, objection)
    if not node.addresses:
        return NodeChoice(node.name, False, "has no InternalIP")
    if node.ready and not node.cordoned:
        return NodeChoice(node.name, True, "Ready")
    if until := readiness.pretending.get(node.name):
        return NodeChoice(node.name, True, f"pretends to be Ready until {until.isoformat()}")
    return NodeChoice(node.name, True, "not Ready, like over half of the nodes, so readiness is ignored")


def _parse_time(text: str) -> datetime | None:
    try:
        return datetime.fromisoformat(text) if _RFC_3339.fullmatch(text) else None
    except ValueError:
        return None
