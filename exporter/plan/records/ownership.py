"""Whose a published record is, and whether it still points at that owner."""

import itertools
import re
from collections.abc import Collection, Mapping

from exporter.model.annotations import INGRESS_PARTS, ingress_reference
from exporter.model.keys import is_service_key, owner_flags
from exporter.model.objects import Service, Snapshot
from exporter.model.published import Entry, Published, json_object
from exporter.model.settings import Settings
from exporter.plan.scope import Scope

UNKNOWN_OWNER = "flags/"  # starts the stand-in for the owner of a record whose Service is gone
_MOST_WORDS = 24  # of a key, that are searched for its Service's name


def records_by_owner(
    settings: Settings, snapshot: Snapshot, published: Published, scope: Scope | None = None
) -> dict[str, dict[str, Entry]]:
    """This cluster's published records, for each Service that still exists."""
    scope = scope or Scope(snapshot)
    by_flags = {owner_flags(service.owner): service for service in scope.part.services.values()}
    found: dict[str, dict[str, Entry]] = {}
    for key, entry in published.entries.items():
        if not is_service_key(settings.kv_prefix, settings.cluster_id, key):
            continue
        if entry.flags:
            service = by_flags.get(entry.flags)
        else:
            service, named = _by_value(entry, snapshot), _by_id(key, scope.index(_index_ids))
            # A stale key's node port may have gone to a Service that the key does not name.
            if not service or (named and not _by_id(key, _ids_of(service))):
                service = named
        if service:
            found.setdefault(service.owner, {})[key] = entry
    return found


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


def port_taken(entry: Entry, owner: Service, settings: Settings, snapshot: Snapshot) -> str | None:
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
    others = [each for each in snapshot.services.values() if each.namespace != holder.namespace]
    if any(reference and reference[0] == holder.ref for reference in map(ingress_reference, others)):
        return True
    agreeing = (namespace == holder.namespace) + (name == holder.name) + bool(port and holder.port_named(port))
    return agreeing >= 2 and not any(each.namespace == namespace for each in others)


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


def _index_ids(snapshot: Snapshot) -> dict[str, Service]:
    return {name: each for each in reversed(snapshot.services.values()) for name in _ids_of(each)}


def _ids_of(service: Service) -> dict[str, Service]:
    return {f"{service.namespace}-{service.name}-{port.label}": service for port in service.ports}


def _by_id(key: str, by_id: Mapping[str, Service]) -> Service | None:
    """An id may begin with a prefix and the cluster, so the longest ending of a segment that is an id decides."""
    for segment in key.split("/"):
        words = segment.split("-")
        for start in range(len(words)):
            if service := by_id.get("-".join(words[start:])):
                return service
    return None
