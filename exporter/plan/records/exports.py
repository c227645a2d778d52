"""Plans the keys under `services/`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from exporter.model import annotations
from exporter.model.claims import Claim
from exporter.model.exported_service import ExportedService, find_target
from exporter.model.findings import Broken, Findings, quoted
from exporter.model.go_json import without_decomposed
from exporter.model.key_template import parse_template
from exporter.model.keys import key_problem, service_key, size_problem
from exporter.model.objects import Service, Snapshot
from exporter.model.published import Entry, Published, owned
from exporter.model.settings import Settings
from exporter.plan.contest import Contender, Incumbents, settle
from exporter.plan.records.ownership import port_taken, records_by_owner
from exporter.plan.scope import Scope


@dataclass(frozen=True)
class Exports:
    entries: dict[str, Entry]
    records: list[ExportedService]  # those written as their Services ask, the oldest Service first
    held: set[str]  # Services that keep what they last published
    owners: dict[str, str]  # of published keys
    asked: Mapping[str, Collection[str]] = field(default_factory=dict)  # by owner: the keys that it asks for


@dataclass(frozen=True)
class _Asked:
    records: dict[str, ExportedService]
    values: dict[str, str]  # lacks the ports that are pending

    @property
    def pending(self) -> bool:
        return len(self.values) < len(self.records)


def plan_exports(
    settings: Settings, snapshot: Snapshot, published: Published, findings: Findings, scope: Scope | None = None
) -> Exports:
    scope = scope or Scope(snapshot)
    services = {each.owner: each for each in scope.part.services.values() if settings.covers(each.namespace)}
    asking: dict[str, _Asked] = {}
    broken = set()
    for owner, service in services.items():
        scope.turn_to(owner)
        findings.warn(owner, *annotations.misspellings(service.annotations))
        try:
            if asked := _ask(service, settings, snapshot, published, findings):
                asking[owner] = asked
        except Broken as problem:
            findings.error(owner, *problem.reasons)
            broken.add(owner)

    scope.turn_to(None)
    had = records_by_owner(settings, snapshot, published, scope)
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
    scope.unsettle(*outcome.losers)
    for owner in held:
        scope.turn_to(owner)
        entries |= _last_good(services[owner], had.get(owner, {}), settings, snapshot, findings)
    scope.turn_to(None)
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
        if taken := port_taken(entry, service, settings, snapshot):
            findings.warn(service.owner, f"its last good key {key} is given up: {taken}")
        elif not key_problem(key) and not size_problem(value):
            kept[key] = owned(value, service.owner, held=True)
    return kept
