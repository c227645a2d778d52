"""Plans the instances in Consul's catalog, all on one synthetic node."""

from collections.abc import Sequence

from exporter.plan.exports import Exports
from exporter.plan.findings import Findings, quoted
from exporter.plan.keys import key_problem
from exporter.plan.objects import Node
from exporter.plan.published import Instance, Published, json_object
from exporter.routes.subset import Ring
from exporter.settings import Settings

# Changing a node's address replaces it, and deleting a node deregisters its services.
NODE_ADDRESS = "127.0.0.1"
OWNER_META = "service-exporter-owner"
TAG = "kube-service-exporter"
_MAX_DNS_LABEL = 63


def node_name(cluster_id: str) -> str:
    return f"service-exporter-{cluster_id}"


def plan_catalog(
    settings: Settings, exports: Exports, nodes: Sequence[Node], published: Published, findings: Findings
) -> dict[str, Instance]:
    if not settings.catalog:
        return {}
    addresses = {node.name: node.addresses[0] for node in nodes if node.addresses}
    ring = Ring(list(addresses))
    instances = {}
    for name, (owner, port) in _services(exports, published, findings).items():
        for node in ring.pick(name, settings.catalog_max_instances):
            instance = Instance(f"{name}@{node}", name, addresses[node], port, owner)
            instances[instance.id] = instance
    return dict(sorted(instances.items()))


def _services(exports: Exports, published: Published, findings: Findings) -> dict[str, tuple[str, int]]:
    """The owner and port for each catalog name."""
    before = {each.name: (each.owner, each.port) for _, each in sorted(published.instances.items())}
    # A held Service keeps an instance for as long as it keeps the key with that port.
    held = [(each.owner, json_object(each.value).get("port")) for each in exports.entries.values() if each.held]
    services = {name: service for name, service in before.items() if service in held}
    incumbents_first = sorted(exports.records, key=lambda each: before.get(each.id, ("",))[0] != each.service.owner)
    for record in incumbents_first:
        name, owner = record.id, record.service.owner
        holder = services.get(name, (owner,))[0]
        if holder != owner:
            findings.error(owner, f"{holder} keeps the catalog name {quoted(name)}; rename one, or add an id-prefix")
        elif problem := key_problem(name):
            findings.error(owner, f"the catalog name {quoted(name)} cannot be stored: {problem}; change the id-prefix")
        else:
            services[name] = (owner, record.node_port)
            if len(name) > _MAX_DNS_LABEL or not (name.isascii() and name.replace("-", "").isalnum()):
                findings.warn(
                    owner,
                    f"Consul's DNS cannot answer for {quoted(name)}; "
                    f"keep the id to {_MAX_DNS_LABEL} letters, digits and dashes",
                )
    return services
