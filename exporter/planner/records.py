"""Plans the keys under `services/` and the catalog, and tells whose each published record is."""

import itertools
import re
from collections.abc import Collection, Mapping
from dataclasses import field

from exporter.frozen import frozen
from exporter.model import annotations
from exporter.model.annotations import INGRESS_PARTS, ingress_reference
from exporter.model.claims import Claim
from exporter.model.findings import Broken, Findings, quoted
from exporter.model.go_formats import parse_template, without_decomposed
from exporter.model.keys import (
    belongs_to_cluster,
    cluster_owner,
    is_service_key,
    key_problem,
    owner_flags,
    service_key,
    size_problem,
)
from exporter.model.objects import Service, Snapshot
from exporter.model.published import UNKNOWN_OWNER, Entry, Instance, Published, json_object, owned
from exporter.model.record import ExportedService, find_target
from exporter.model.settings import Settings
from exporter.planner.contest import Contender, Incumbents, settle
from exporter.planner.context import Scope
from exporter.planner.nodes import Nodes
from exporter.planner.result import Takeover

_MOST_WORDS = 24  # of a key, that are searched for its Service's name


def records_by_owner(
    settings: Settings, snapshot: Snapshot, published: Published, part: Snapshot | None = None
) -> dict[str, dict[str, Entry]]:
    """This cluster's published records, for each Service that still exists. `part` has those to look for."""
    by_flags = {owner_flags(service.owner): service for service in (part or snapshot).services.values()}
    by_owner: dict[str, dict[str, Entry]] = {}
    for key, entry in published.entries.items():
        if not is_service_key(settings.kv_prefix, settings.cluster_id, key):
            continue
        if entry.flags:
            service = by_flags.get(entry.flags)
        else:
            service, named = _by_value(entry, snapshot), _by_id(key, snapshot.services_by_port_id)
            # A stale key's node port may have gone to a Service that the key does not name.
            if not service or (named and not _by_id(key, Snapshot((service,)).services_by_port_id)):
                service = named
        if service:
            by_owner.setdefault(service.owner, {})[key] = entry
    return by_owner


def published_by_this_cluster(settings: Settings, published: Published, owners: Mapping[str, str]) -> dict[str, Entry]:
    """Each key with its owner, sorted. The flags tell apart the owners that are gone."""
    prefix, cluster_id = settings.kv_prefix, settings.cluster_id
    records, cluster = f"{prefix}/services/", cluster_owner(cluster_id)
    entries = {}
    for key in sorted(published.entries):
        if key in owners or belongs_to_cluster(prefix, cluster_id, key):
            entry = published.entries[key]
            owner = owners.get(key) or (f"{UNKNOWN_OWNER}{entry.flags or key}" if key.startswith(records) else cluster)
            entries[key] = Entry(entry.value, entry.flags, owner)
    return entries


def owner_named_in(key: str, flags: int, settings: Settings) -> str:
    """The Service with these flags whose namespace and name follow each other in the key, or else nothing."""
    middle = key.removeprefix(f"{settings.kv_prefix}/services/").removesuffix(f"/clusters/{settings.cluster_id}")
    words = re.split("[-/._]", middle)[-_MOST_WORDS:]
    for start, split, end in itertools.combinations(range(len(words) + 1), 3):
        owner = f"Service/{'-'.join(words[start:split])}/{'-'.join(words[split:end])}"
        if owner_flags.__wrapped__(owner) == flags:
            return owner
    return ""


def reassigned_port(
    entry: Entry, owner: str, settings: Settings, snapshot: Snapshot, ingresses: Collection[str]
) -> str | None:
    """Why a record that a guard keeps may now lead to another namespace. `owner` is empty if it is not known."""
    record, namespace = json_object(entry.value), owner.partition("/")[2].partition("/")[0]
    holder = _port_holder(record, snapshot)
    if holder is None:
        is_direct = record.get("port") and not record.get("ingress_sni")
        unseen = is_direct and owner and settings.covers(namespace) and may_hide_services(settings, snapshot)
        return "a Service of another namespace may now have its node port" if unseen else None
    if holder.namespace == namespace:
        return None
    # Behind an ingress Service the port never was its owner's. If no Service names one any more, none can be told.
    if record.get("ingress_sni") and (not ingresses or holder.ref in ingresses):
        return None
    return f"{holder.owner} now has its node port"


def may_hide_services(settings: Settings, snapshot: Snapshot) -> bool:
    return snapshot.live and bool(settings.namespaces)


def _port_taken(entry: Entry, owner: Service, settings: Settings, snapshot: Snapshot) -> str | None:
    """Why the node port in `owner`'s record may now lead to an unrelated Service."""
    record = json_object(entry.value)
    holder = _port_holder(record, snapshot)
    if holder is None:
        is_direct = record.get("port") and not record.get("ingress_sni")
        unseen = is_direct and may_hide_services(settings, snapshot)
        return "a Service of another namespace may now have its node port" if unseen else None
    if holder.ref == owner.ref or (record.get("ingress_sni") and _is_ingress_of(holder, owner, snapshot)):
        return None
    return f"{holder.owner} now has its node port"


def _is_ingress_of(holder: Service, owner: Service, snapshot: Snapshot) -> bool:
    """The owner is broken, perhaps by a typo in one of the three annotations, so two of them are enough.

    So is being another tenant's ingress. A namespace that holds Services is no typo.
    """
    namespace, name, port = (owner.annotations.get(part, "") for part in INGRESS_PARTS)
    others = [candidate for candidate in snapshot.services.values() if candidate.namespace != holder.namespace]
    if any(reference and reference[0] == holder.ref for reference in map(ingress_reference, others)):
        return True
    agreeing = (namespace == holder.namespace) + (name == holder.name) + bool(port and holder.port_named(port))
    return agreeing >= 2 and not any(other.namespace == namespace for other in others)


def ingress_services(snapshot: Snapshot) -> set[str]:
    """The namespace/name of each Service that another sends its traffic through."""
    return {reference[0] for reference in map(ingress_reference, snapshot.services.values()) if reference}


def _port_holder(record: Mapping[str, object], snapshot: Snapshot) -> Service | None:
    port = record.get("port")
    return snapshot.node_port_holders.get(port) if isinstance(port, int) else None


def _by_value(entry: Entry, snapshot: Snapshot) -> Service | None:
    record = json_object(entry.value)
    if not record.get("ingress_sni"):
        return _port_holder(record, snapshot)
    # This node port is the ingress Service's. The SNI names the Service behind it.
    match str(record["ingress_sni"]).split("."):
        case [_, name, namespace, "local"]:
            return snapshot.services.get(f"{namespace}/{name}")
    return None


def _by_id(key: str, by_id: Mapping[str, Service]) -> Service | None:
    """An id may begin with a prefix and the cluster, so the longest ending of a segment that is an id decides."""
    for segment in key.split("/"):
        words = segment.split("-")
        for start in range(len(words)):
            if service := by_id.get("-".join(words[start:])):
                return service
    return None


@frozen
class Exports:
    entries: dict[str, Entry]
    records: list[ExportedService]  # those written as their Services ask, the oldest Service first
    held: set[str]  # Services that keep what they last published
    owners: dict[str, str]  # of published keys
    asked: Mapping[str, Collection[str]] = field(default_factory=dict)  # by owner: the keys that it asks for


@frozen
class _Asked:
    records: dict[str, ExportedService]
    values: dict[str, str]  # lacks the ports that are pending

    @property
    def pending(self) -> bool:
        return len(self.values) < len(self.records)


def plan_exports(
    settings: Settings, snapshot: Snapshot, published: Published, findings: Findings, scope: Scope
) -> Exports:
    services = {
        service.owner: service for service in scope.part.services.values() if settings.covers(service.namespace)
    }
    asking: dict[str, _Asked] = {}
    broken = set()
    for owner, service in services.items():
        findings.warn(owner, *annotations.misspellings(service.annotations))
        try:
            with scope.working_on(owner):
                if asked := _ask(service, settings, snapshot, published, findings):
                    asking[owner] = asked
        except Broken as problem:
            findings.error(owner, *problem.reasons)
            broken.add(owner)

    had = records_by_owner(settings, snapshot, published, scope.part)
    pending = {owner for owner, asked in asking.items() if asked.pending}

    def held_claims(owner: str) -> list[Claim]:
        return [
            Claim(key, owner) for key in _last_good(services[owner], had.get(owner, {}), settings, snapshot, Findings())
        ]

    outcome = settle(
        [Contender(owner, [Claim(key, owner) for key in asked.records]) for owner, asked in asking.items()],
        Incumbents({owner: [Claim(key, owner) for key in keys] for owner, keys in had.items()}, held_claims),
        broken | pending,
    )
    for owner, clash in outcome.losers.items():
        findings.error(
            owner,
            f"{owner} and {clash.holder} both give the key {clash.resource}, and {clash.holder} keeps it; "
            "rename one, or give one an id-prefix",
            rival=clash.local_holder,
        )

    held = broken | pending | set(outcome.losers)
    entries: dict[str, Entry] = {}
    for owner in held:
        with scope.working_on(owner):
            entries |= _last_good(services[owner], had.get(owner, {}), settings, snapshot, findings)
    records = []
    for owner, asked in asking.items():
        for key, value in asked.values.items() if owner not in outcome.losers else ():
            entries[key] = owned(value, owner)
            records.append(asked.records[key])
    asked_keys = {owner: asked.records.keys() for owner, asked in asking.items()}
    return Exports(entries, records, held, {key: owner for owner, keys in had.items() for key in keys}, asked_keys)


def _ask(
    service: Service, settings: Settings, snapshot: Snapshot, published: Published, findings: Findings
) -> _Asked | None:
    if not annotations.is_exported(service):
        if annotations.boolean(service.annotations, annotations.EXPORTED, False):
            findings.warn(
                service.owner, f"it is annotated as exported, but its type is {service.type}; make it a NodePort"
            )
        return None
    options = annotations.parse_options(service.annotations)
    findings.warn(service.owner, *annotations.oddities(service.annotations, options))
    asked = _Asked({}, {})
    for port in service.ports:
        destination = find_target(service, port, snapshot, findings)
        record = ExportedService(settings.cluster_id, service, port, destination, options)
        key = _key(record, settings, published)
        if other := asked.records.get(key):
            raise Broken(
                f"its ports {other.port.label} and {port.label} both give the key {key}; "
                "put {{ id }} or {{ .PortName }} in servicesKeyTemplate"
            )
        asked.records[key] = record
        if record.node_port:
            asked.values[key] = _value(record, findings)
        elif record.target.service.allocates_node_ports:
            findings.warn(
                service.owner,
                f"port {port.label} is pending: {record.target.service.ref} has no nodePort for it yet; "
                "set one, or read the live cluster",
            )
        else:
            raise Broken(
                f"port {port.label} has no node port to publish; make {record.target.service.ref} a NodePort, "
                "or remove its allocateLoadBalancerNodePorts: false"
            )
    return asked


def _key(record: ExportedService, settings: Settings, published: Published) -> str:
    try:
        rendered = parse_template(settings.services_key_template)(record.template_fields())
    except ValueError as error:
        raise Broken(f"servicesKeyTemplate cannot be applied to it: {error}") from None
    key = service_key(settings.kv_prefix, settings.cluster_id, rendered)
    problem = "this Consul refuses one of its characters" if key in published.refused_keys else key_problem(key)
    if problem:
        raise Broken(
            f"the key {quoted(key)} cannot be stored: {problem}; "
            "correct the id-prefix, or the annotations that servicesKeyTemplate uses"
        )
    return key


def _value(record: ExportedService, findings: Findings) -> str:
    exact = record.value()
    value = without_decomposed(exact)
    if value != exact:
        findings.warn(
            record.service.owner,
            "an annotation holds decomposed Unicode, so the record is written with \\u escapes: the same JSON as "
            "kube-service-exporter's, in other bytes; save the text as NFC",
        )
    if problem := size_problem(value):
        raise Broken(f"its record {problem}; shorten {annotations.CUSTOM_ATTRS}")
    return value


def _last_good(
    service: Service, had: Mapping[str, Entry], settings: Settings, snapshot: Snapshot, findings: Findings
) -> dict[str, Entry]:
    kept = {}
    for key, entry in had.items():
        value = without_decomposed(entry.value)
        if taken := _port_taken(entry, service, settings, snapshot):
            findings.warn(service.owner, f"its last good key {key} is given up: {taken}")
        elif not key_problem(key) and not size_problem(value):
            kept[key] = owned(value, service.owner, held=True)
    return kept


# Changing a node's address replaces it, and deleting a node deregisters its services.
NODE_ADDRESS = "127.0.0.1"
TAG = "kube-service-exporter"
_MAX_DNS_LABEL = 63


def plan_catalog(
    settings: Settings, exports: Exports, nodes: Nodes, published: Published, findings: Findings
) -> dict[str, Instance]:
    if not settings.catalog:
        return {}
    instances = {}
    for folded, (name, owner, port) in _services(exports, published, findings).items():
        for node, address in nodes.for_catalog(folded):
            instance = Instance(f"{folded}@{node}", name, address, port, owner)
            instances[instance.id] = instance
    return dict(sorted(instances.items()))


def _services(exports: Exports, published: Published, findings: Findings) -> dict[str, tuple[str, str, int]]:
    """Each name with its owner and port, by the name in lower case: Consul does not tell cases apart."""
    before = {i.name.lower(): (i.name, i.owner, i.port) for _, i in sorted(published.instances.items())}
    owners = {folded: owner for folded, (_, owner, _) in before.items()}
    # A held Service keeps an instance for as long as it keeps the key with that port.
    held = {
        (entry.owner, str(json_object(entry.value).get("port"))) for entry in exports.entries.values() if entry.held
    }
    services = {folded: service for folded, service in before.items() if (service[1], str(service[2])) in held}
    for record in sorted(exports.records, key=lambda export: owners.get(export.id.lower()) != export.service.owner):
        name, owner = record.id, record.service.owner
        holder = services.get(name.lower(), (name, owner))[1]
        if holder != owner:
            message = f"{holder} keeps the catalog name {quoted(name)}; rename one, or add an id-prefix"
            findings.error(owner, message, rival=holder)
        elif problem := key_problem(name) if name.isascii() else "it is not ASCII":
            findings.error(owner, f"the catalog name {quoted(name)} cannot be stored: {problem}; change the id-prefix")
        else:
            services[name.lower()] = (name, owner, record.node_port)
            if len(name) > _MAX_DNS_LABEL or not name.replace("-", "").isalnum():
                findings.warn(
                    owner,
                    f"Consul's DNS cannot answer for {quoted(name)}; "
                    f"keep the id to {_MAX_DNS_LABEL} letters, digits and dashes",
                )
    return services


# The 2021 record lacks two fields. While both are empty, they change the hash by this much.
_HASH_DIFFERENCE_2021 = 0xA65C8ECF885B611F


def takeover_of(before: Mapping[str, Entry], after: Mapping[str, Entry]) -> Takeover:
    adopted = sorted(key for key, entry in before.items() if not entry.flags and key in after)
    different = {key: _why(before[key].value, after[key].value) for key in adopted}
    identical = tuple(key for key in adopted if before[key].value == after[key].value)
    for key in identical:
        del different[key]
    return Takeover(identical, different)


def _why(before: str, after: str) -> str:
    old, new = json_object(before), json_object(after)
    if not new:
        return "other nodes, or another order"
    if not old:
        return "not a record"
    fields = sorted(name for name in old.keys() | new.keys() if name != "hash" and old.get(name) != new.get(name))
    if fields:
        return f"out of date: {', '.join(fields)}"
    if old.get("hash") == new.get("hash"):
        return "the same record in other bytes"
    try:
        is_2021 = int(old["hash"], 16) ^ int(new["hash"], 16) == _HASH_DIFFERENCE_2021
    except (KeyError, TypeError, ValueError):
        is_2021 = False
    return "only the hash, which is the 2021 version's" if is_2021 else "only the hash"
