"""The statuses of Gateway API's objects: what a plan wants, and which part of a live status is ours."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from exporter.frozen import frozen
from exporter.model.gateway_specs import CONTROLLER, ROUTE_KINDS
from exporter.model.objects import GatewayObject, Namespaced

Json = Mapping[str, Any]

# For the kinds that several controllers write to: the list that has each one's entries.
SHARED_LISTS = {**dict.fromkeys(ROUTE_KINDS, "parents"), "BackendTLSPolicy": "ancestors"}
DIGEST_ANNOTATION = "gateway.service-exporter/digest"  # of what we last wrote to a Gateway's Service
SERVICE_SUFFIX = "/service"
_OUR_TYPES = ("Accepted", "Programmed", "ResolvedRefs", "Conflicted", "InsecureFrontendValidationMode")
_OUR_FIELDS = ("addresses", "attachedListenerSets", "supportedFeatures")
_LONGEST_MESSAGE = 2000


class Fault(NamedTuple):
    """Why a condition is not as it should be."""

    reason: str
    message: str


class Condition(NamedTuple):
    type: str
    holds: bool
    reason: str
    message: str = ""


def unless(fault: Fault | None, name: str) -> Condition:
    return Condition(name, False, *fault) if fault else Condition(name, True, name)


def stamped(conditions: Iterable[Condition], subject: GatewayObject) -> list[dict[str, Any]]:
    """As the API has them, apart from the time, which the writer adds."""
    return [
        {
            "type": condition.type,
            "status": str(condition.holds),
            "reason": condition.reason,
            "message": condition.message[:_LONGEST_MESSAGE],
            "observedGeneration": subject.generation,
        }
        for condition in sorted(conditions)
    ]


@frozen(kw_only=True)
class GatewayService(Namespaced):
    """What is made for a Gateway in the cluster. It has the Gateway's name and UID, and is written like a status."""

    kind: ClassVar[str] = "Gateway"
    text: str  # as JSON: a body for each of `service_places`
    is_current: bool

    @property
    def owner(self) -> str:
        return f"{self.kind}/{self.ref}{SERVICE_SUFFIX}"


def service_places(gateway: str) -> list[tuple[str, str]]:
    """The kinds and names. The Service comes last, so that its digest vouches for the rest."""
    name = f"{gateway}-gateway"
    return [("EndpointSlice", f"{name}-ipv4"), ("EndpointSlice", f"{name}-ipv6"), ("Service", name)]


@frozen
class GatewayStatus:
    subject: GatewayObject
    status: Json
    after_keys: tuple[str, ...] = ()  # the routes to publish first
    attached: tuple[tuple[str, str], ...] = ()  # each parent's owner, and its listener. A ListenerSet names none.
    policies: tuple[tuple[str, str], ...] = ()  # the namespace/name of a Service with a policy, and of its Gateway
    is_live: bool = False  # there is an object to write it to
    balancer: str = ""  # of a Gateway: whose target allocates the address, if that is CLOUD_ADDRESS
    service: GatewayService | None = None

    @cached_property
    def text(self) -> str:
        return as_text(self.status)

    @property
    def is_shown(self) -> bool:
        return self.text == self.subject.shown and (self.service is None or self.service.is_current)

    def lines(self) -> Iterator[str]:
        """Its conditions in words, one line for the object and for each of its listeners or parents."""
        if "conditions" in self.status:
            yield _in_words(self.status["conditions"])
        for listener in self.status.get("listeners", ()):
            yield f"listener {listener['name']}: {_in_words(listener['conditions'])}"
        for entry in (*self.status.get("parents", ()), *self.status.get("ancestors", ())):
            parent = entry.get("parentRef") or entry["ancestorRef"]
            name = f"{parent['kind']}/{parent.get('namespace', self.subject.namespace)}/{parent['name']}"
            section = "".join(f", {part} {parent[part]}" for part in ("sectionName", "port") if part in parent)
            yield f"on {name}{section}: {_in_words(entry['conditions'])}"


def _in_words(conditions: Iterable[Json]) -> str:
    return ", ".join(
        f"{'' if condition['status'] == 'True' else 'not '}{condition['type']}"
        + (f" ({condition['reason']})" if condition["reason"] != condition["type"] else "")
        for condition in conditions
        if condition["reason"] != "NoConflicts"
    )


def as_text(status: Json) -> str:
    """One spelling, which passes through Pulumi unchanged. It is empty for a status that says nothing."""
    said = {name: value for name, value in status.items() if value != []}
    return json.dumps(said, sort_keys=True, separators=(",", ":")) if said else ""


def shown_status(body: Json) -> str:
    """Our part of an object's status, to compare with a `GatewayStatus.text`."""
    status = body.get("status") or {}
    if name := SHARED_LISTS.get(body["kind"]):
        ours = (entry for entry in status.get(name) or () if entry.get("controllerName") == CONTROLLER)
        return as_text({name: [{**entry, "conditions": _timeless(entry.get("conditions"))} for entry in ours]})
    listeners = {listener.get("name"): listener for listener in status.get("listeners") or ()}
    names = (listener.get("name") for listener in (body.get("spec") or {}).get("listeners") or ())
    return as_text(
        {
            **{name: status[name] for name in _OUR_FIELDS if name in status},
            "conditions": _of_our_types(status),
            "listeners": [
                {"supportedKinds": [], **listeners[name], "conditions": _of_our_types(listeners[name])}
                for name in names
                if name in listeners
            ],
        }
    )


def _of_our_types(holder: Json) -> list[dict[str, Any]]:
    return [condition for condition in _timeless(holder.get("conditions")) if condition.get("type") in _OUR_TYPES]


def _timeless(conditions: Iterable[Json] | None) -> list[dict[str, Any]]:
    ordered = sorted(conditions or (), key=lambda condition: condition.get("type", ""))
    return [{name: value for name, value in one.items() if name != "lastTransitionTime"} for one in ordered]


def status_to_apply(text: str, live: Json, now: str) -> dict[str, Any]:
    """With the other controllers' entries, and with the time at which each condition last changed."""
    status, old = json.loads(text or "{}"), live.get("status") or {}

    def timed(new: Json, before: Json) -> dict[str, Any]:
        since = {
            (one.get("type"), one.get("status")): one["lastTransitionTime"] for one in before.get("conditions", ())
        }
        conditions = [
            {**one, "lastTransitionTime": since.get((one["type"], one["status"]), now)} for one in new["conditions"]
        ]
        return {**new, "conditions": conditions}

    def all_timed(entries: Iterable[Json], earlier: list[Json], key: str) -> list[dict[str, Any]]:
        return [timed(entry, next((one for one in earlier if one[key] == entry[key]), {})) for entry in entries]

    if name := SHARED_LISTS.get(live["kind"]):
        entries = old.get(name) or []
        others = [entry for entry in entries if entry.get("controllerName") != CONTROLLER]
        ours = [entry for entry in entries if entry.get("controllerName") == CONTROLLER]
        return {name: others + all_timed(status.get(name, ()), ours, f"{name.removesuffix('s')}Ref")}
    if "listeners" in status:
        status["listeners"] = all_timed(status["listeners"], old.get("listeners") or [], "name")
    return timed(status, old) if status else {}
