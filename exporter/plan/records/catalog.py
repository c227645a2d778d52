"""Plans the instances in Consul's catalog, all on one synthetic node."""

from collections.abc import Sequence

from exporter.model.findings import Findings, quoted
from exporter.model.keys import key_problem
from exporter.model.objects import Node, Snapshot
from exporter.model.published import Instance, Published, json_object
from exporter.model.settings import Settings
from exporter.model.subset import Ring
from exporter.plan.records.exports import Exports
from exporter.plan.scope import Scope

# Changing a node's address replaces it, and deleting a node deregisters its services.
NODE_ADDRESS = "127.0.0.1"
OWNER_META = "service-exporter-owner"
TAG = "kube-service-exporter"
_MAX_DNS_LABEL = 63


def node_name(cluster_id: str) -> str:
    return f"service-exporter-{cluster_id}"


def plan_catalog(
    settings: Settings,
    exports: Exports,
    nodes: Sequence[Node],
    published: Published,
    findings: Findings,
    scope: Scope | None = None,
) -> dict[str, Instance]:
    if not settings.catalog:
        return {}
    scope = scope or Scope(Snapshot())
    addresses = scope.of_nodes("addresses", lambda: {node.name: node.addresses[0] for node in nodes if node.addresses})
    ring = scope.of_nodes("ring", lambda: Ring(list(addresses)))
    instances = {}
    for folded, (name, owner, port) in _services(exports, published, findings, scope).items():
        for node in ring.pick(folded, settings.catalog_max_instances):
            instance = Instance(f"{folded}@{node}", name, addresses[node], port, owner)
            instances[instance.id] = instance
    return dict(sorted(instances.items()))


def _services(
    exports: Exports, published: Published, findings: Findings, scope: Scope
) -> dict[str, tuple[str, str, int]]:
    """Each name with its owner and port, by the name in lower case: Consul does not tell cases apart."""
    before = {i.name.lower(): (i.name, i.owner, i.port) for _, i in sorted(published.instances.items())}
    owners = {folded: owner for folded, (_, owner, _) in before.items()}
    # A held Service keeps an instance for as long as it keeps the key with that port.
    held = {(each.owner, str(json_object(each.value).get("port"))) for each in exports.entries.values() if each.held}
    services = {folded: service for folded, service in before.items() if (service[1], str(service[2])) in held}
    for record in sorted(exports.records, key=lambda each: owners.get(each.id.lower()) != each.service.owner):
        name, owner = record.id, record.service.owner
        holder = services.get(name.lower(), (name, owner))[1]
        if holder != owner:
            scope.unsettle(owner)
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
