"""The plan: everything that a run declares or reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from exporter.model.findings import Finding
from exporter.model.node_list import NodeChoice
from exporter.model.objects import ConfigMap, KeyPair, WithStatus
from exporter.model.published import Entry, Instance
from exporter.model.routes import Route
from exporter.model.settings import Settings
from exporter.model.targets import Review

Action = Literal["create", "update", "delete"]


@dataclass(frozen=True)
class Change:
    action: Action
    key: str
    owner: str  # empty if the object is gone and the key does not name it
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Verdict:
    """What a guard decided.

    `stop` declares nothing. `stop-up` does the same, but lets a preview through. `hold` applies all but the deletes.
    """

    guard: str
    action: Literal["stop", "stop-up", "hold"]
    reason: str
    keys: tuple[str, ...] = ()
    digest: str | None = None  # None: it cannot be approved
    command: str = ""  # the one that approves it
    approved: bool = False

    def describe(self, most_keys: int | None = None) -> str:
        if self.approved:
            return f"Approved ({self.digest}): {self.reason}"
        opening = {"stop": "Stopped", "stop-up": "`pulumi up` stops", "hold": "Held"}[self.action]
        meanwhile = " That waits until it is approved." if self.action == "hold" else ""
        lines = [f"{opening}: {self.reason}{meanwhile}", *(f"  {key}" for key in self.keys[:most_keys])]
        if most_keys is not None and len(self.keys) > most_keys:
            lines.append(f"  and {len(self.keys) - most_keys} more, which `service-exporter plan` lists")
        if self.digest:
            lines.append(f"If that is intended, approve it with: {self.command}")
        return "\n".join(lines)


@dataclass(frozen=True)
class ServedRoute:
    balancer: str
    key: str
    owner: str
    route: Route
    held: bool = False


@dataclass(frozen=True)
class Status:
    """The addresses for an object's `status.loadBalancer`."""

    target: WithStatus
    addresses: tuple[str, ...]
    after_key: str | None  # the route to publish first
    balancer: str = ""  # whose target allocates the address, if `addresses` is CLOUD_ADDRESS


@dataclass(frozen=True)
class WriteBack:
    """The keys to patch into a ConfigMap."""

    target: ConfigMap
    data: Mapping[str, str]
    after_key: str | None
    balancer: str = ""  # whose target allocates the address, if a value is CLOUD_ADDRESS


@dataclass(frozen=True)
class Takeover:
    """What becomes of the keys that kube-service-exporter wrote."""

    identical: tuple[str, ...] = ()
    different: Mapping[str, str] = field(default_factory=dict)  # why, by key


@dataclass(frozen=True)
class Plan:
    settings: Settings
    entries: Mapping[str, Entry]  # every key to declare, sorted
    changes: tuple[Change, ...]
    findings: tuple[Finding, ...]
    verdicts: tuple[Verdict, ...]
    instances: Mapping[str, Instance]
    instance_changes: tuple[Change, ...]
    routes: tuple[ServedRoute, ...]
    statuses: tuple[Status, ...]
    write_backs: tuple[WriteBack, ...]
    nodes: tuple[NodeChoice, ...]
    takeover: Takeover
    leftovers: tuple[str, ...]  # not written by us, and claimed by nothing
    orphans: tuple[str, ...]  # written by us, claimed by nothing, and lost from the state
    withheld: tuple[Change, ...]  # what a hold keeps from happening
    expires: datetime | None  # when the same cluster would give another plan
    reviews: Mapping[str, Review] = field(default_factory=dict)  # by balancer
    losses: frozenset[int] = frozenset()  # the flags of the objects that its deletions are a loss to
    # By fingerprint, for the targets that take certificates themselves. No report may print them.
    key_pairs: Mapping[str, KeyPair] = field(default_factory=dict, repr=False)

    @cached_property
    def values(self) -> dict[str, str]:
        return {key: entry.value for key, entry in self.entries.items()}

    @cached_property
    def finding_texts(self) -> frozenset[tuple[str, str]]:
        return frozenset((finding.object, finding.message) for finding in self.findings)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    def blocked_by(self, *actions: str) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.action in actions and not verdict.approved]
