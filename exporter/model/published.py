"""What is already there: in Consul, and in the stack's state. Also where that Consul and the cluster are."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import field
from itertools import compress
from operator import is_not
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from exporter.frozen import frozen
from exporter.model.codec import ROUTE_VERSION
from exporter.model.findings import Finding, listed
from exporter.model.keys import config_key, owner_flags, parse_key

# What each running agent says of itself, under `<kvPrefix>/agents/<balancer>/`. This is a stored format.
# It is for people, and for commands that wait. No route ever depends on it.

_MOST_HOSTS = 3


@frozen
class Agent:
    balancer: str
    host: str
    version: str  # of service-exporter
    formats: tuple[int, ...]  # the versions of a route that it reads
    # Every write to the balancer's keys up to this index of Consul has taken effect, except as `routes` says.
    # It moves with each change, and that is no news to a plan.
    index: int = field(default=0, compare=False)
    problem: str | None = None  # why it serves nothing, or is stuck at `index`
    routes: dict[str, str] = field(default_factory=dict)  # by key: what is wrong with each that is not served as it is
    omitted: int = 0  # how many more of those there are
    # The `Standing` of each cluster that it serves. That is no news to a plan either.
    clusters: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def is_too_old(self) -> bool:
        return ROUTE_VERSION not in self.formats


_JSON = TypeAdapter(Agent)


def encode_agent(agent: Agent) -> bytes:
    return _JSON.dump_json(agent)


def decode_agent(value: bytes) -> Agent | None:
    """None for junk. Fields that a later release adds are skipped."""
    try:
        return _JSON.validate_json(value)
    except ValidationError:
        return None


def agent_findings(agents: Mapping[str, Agent], balancers: set[str], owners: Mapping[str, str]) -> list[Finding]:
    """`owners` has the object of each of the stack's routes, by key.

    All are warnings, since the objects with errors are an output of the stack, which an agent must not change.
    """
    hosts: dict[tuple[str, str], set[str]] = {}
    for agent in agents.values():
        for complaint in _complaints(agent, owners) if agent.balancer in balancers else ():
            hosts.setdefault(complaint, set()).add(agent.host)
    return [Finding("warning", owner, f"on {_named(sorted(where))}, {text}") for (owner, text), where in hosts.items()]


def _complaints(agent: Agent, owners: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    balancer = f"Balancer/{agent.balancer}"
    if agent.is_too_old:
        yield balancer, f"the agent ({agent.version}) cannot read this stack's routes in full; upgrade it"
    if agent.problem:
        yield balancer, f"the agent cannot apply changes: {agent.problem}"
    if agent.omitted:
        yield balancer, "the agent has trouble with more routes than it can report; see its status page"
    yield from ((owners[key], text) for key, text in agent.routes.items() if key in owners)


def _named(hosts: list[str]) -> str:
    return f"the balancer's host{'s' * (len(hosts) > 1)} {listed(hosts, _MOST_HOSTS)}"


# What a run finds before it plans.


@frozen
class Entry:
    """One Consul key. Consul knows only its value and flags."""

    value: str
    flags: int = 0
    owner: str = field(default="", compare=False)
    held: bool = field(default=False, compare=False)  # its last good value, not what its owner now asks for


def owned(value: str, owner: str, held: bool = False) -> Entry:
    return Entry(value, owner_flags(owner), owner, held)


UNKNOWN_OWNER = "flags/"  # starts the stand-in for the owner of a record whose Service is gone


@frozen
class Instance:
    """One entry of Consul's catalog."""

    id: str
    name: str
    address: str
    port: int
    owner: str


Action = Literal["create", "update", "delete"]


@frozen
class Change:
    action: Action
    key: str
    owner: str  # empty if the object is gone and the key does not name it
    before: str | None
    after: str | None


def written_keys(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    """Those that were added or changed, in order. No Python runs for a value that is the same object as before."""
    replaced = compress(after, map(is_not, after.values(), map(before.get, after)))
    return [key for key in replaced if before.get(key) != after[key]]


def differing_keys(before: Mapping[str, object], after: Mapping[str, object]) -> frozenset[str]:
    """Those that were added, changed or removed."""
    written = written_keys(before, after)
    has_lost_some = len(before) + sum(key not in before for key in written) != len(after)
    return frozenset([*written, *(before.keys() - after.keys() if has_lost_some else ())])


def changes(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Iterator[Change]:
    """The one diff, in the order of the keys."""
    for key in sorted(differing_keys(before, after)):
        old, new = before.get(key), after.get(key)
        if new:
            yield Change("update" if old else "create", key, new.owner, old.value if old else None, new.value)
        elif old:
            yield Change("delete", key, "" if old.owner.startswith(UNKNOWN_OWNER) else old.owner, old.value, None)


def instance_changes(before: Mapping[str, Instance], after: Mapping[str, Instance]) -> Iterator[Change]:
    differing = differing_keys(before, after)
    old, new = (
        {
            name: owned(f"{instance.address} port {instance.port}", instance.owner)
            for name in differing
            if (instance := side.get(name))
        }
        for side in (before, after)
    )
    return changes(old, new)


@frozen
class Published:
    entries: Mapping[str, Entry] = field(default_factory=dict)  # any cluster's
    instances: Mapping[str, Instance] = field(default_factory=dict)  # this cluster's, by id
    leader_locked: bool = False  # kube-service-exporter is still running
    refused_keys: frozenset[str] = frozenset()  # this Consul would not store them
    unwatched: bool = False  # Consul was read, and it has no sign that `watch` has ever led this stack
    agents: Mapping[str, Agent] = field(default_factory=dict)  # the running ones, by key. No key depends on them.


STACK_IDENTITY = ("clusterId", "kvPrefix", "datacenter")  # the outputs that say where a stack publishes


@frozen
class StackState:
    """What a run knows of its own stack. `plan` knows the name at most."""

    name: str | None = None  # project/stack
    outputs: Mapping[str, Any] = field(default_factory=dict)  # of its last run
    keys: frozenset[str] | None = None  # those in its state; None if not read
    rerun: str | None = None  # the command that a guard's approval goes with; None: `pulumi up`
    instances: frozenset[str] | None = None  # the ids of the catalog instances in its state; None if not read
    approve_with: str | None = None  # a command that takes the digests as its last word, in place of `rerun`
    users_keys: frozenset[str] = frozenset()  # those of resources that the user added to the stack


def shows_watch(lock: bytes, is_held: bool) -> bool:
    """Whether the value of a stack's leadership key shows that `watch` has led it. `sync` takes the same lock."""
    fields = json_object(lock.decode(errors="replace"))
    if "watched" in fields:
        return fields["watched"] is True
    # Before 0.3.0 it does not say. There, `sync` leaves the key behind only when it is cut short, with keys unrecorded.
    is_left_by_sync = fields.get("unrecordedSince") is not None and not (is_held or fields.get("deleted"))
    return "holder" in fields and not is_left_by_sync


def json_object(value: str) -> dict[str, Any]:
    """A published value's fields, or none if it is junk."""
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


@frozen
class KubeChoice:
    kubeconfig: str = ""  # a path; empty: KUBECONFIG, the home folder, or the pod's ServiceAccount
    context: str = ""


@frozen
class ConsulConnection:
    url: str
    datacenter: str = ""
    namespace: str = ""
    partition: str = ""
    token: str = field(default="", repr=False)
    basic_auth: str = field(default="", repr=False)
    ca_file: str = ""
    ca_path: str = ""
    ca_pem: str = ""
    cert_file: str = ""
    key_file: str = ""
    server_name: str = ""
    verify: bool = True
    proxy: str = field(default="", repr=False)  # it may hold a password
    # What a key's resource must name. The provider ignores consul:namespace, but does obey the variable, and a
    # namespace that is newly named replaces the resource, which deletes the key if it stays where it was.
    keys_namespace: str = ""


# Whether a cluster takes a balancer's traffic. A drain is a key beside the cluster's config. No stack declares it, so
# no run can undo it. A retirement is a mark in the config, just before that is deleted, which tells the agents that the
# cluster has not vanished by accident.

# A vanished cluster is gone from Consul, and is served for the agent's grace period.
Standing = Literal["serving", "drained", "vanished"]


def drains_among(kv_prefix: str, keys: Iterable[str]) -> set[tuple[str, str]]:
    """The balancer and the cluster of each."""
    root = f"{kv_prefix}/balancers/"
    paths = (key.removeprefix(root).split("/") for key in keys if key.endswith("/drain") and key.startswith(root))
    return {(path[0], path[1]) for path in paths if len(path) == 3}


def with_drains(kv_prefix: str, values: Mapping[str, str]) -> Mapping[str, str]:
    """The values as they are served: a drained cluster's config has the weight 0."""
    configs = (config_key(kv_prefix, *drain) for drain in drains_among(kv_prefix, values))
    drained = {key: _with_fields(values[key], weight=0) for key in configs if key in values}
    return {**values, **drained} if drained else values


def as_retired(config: str) -> str:
    return _with_fields(config, retired=True)


def is_retired(config: str) -> bool:
    return json_object(config).get("retired") is True


def standings(kv_prefix: str, served: Mapping[str, str], published: Collection[str]) -> dict[str, Standing]:
    """By cluster, from the values that an agent serves. A retired cluster has none."""
    by_cluster: dict[str, Standing] = {}
    for key in (key for key in served if key.endswith("/config")):
        if (place := parse_key(kv_prefix, key)) and place.part == "config" and not is_retired(served[key]):
            by_cluster[place.cluster] = standing_in(served[key]) if key in published else "vanished"
    return by_cluster


def standing_in(config: str) -> Standing:
    return "serving" if json_object(config).get("weight") else "drained"


def _with_fields(value: str, **fields: object) -> str:
    return json.dumps(json_object(value) | fields)
