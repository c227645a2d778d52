"""Ends a cluster's traffic before its keys are deleted, and waits for the agents to confirm that, or a drain."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from exporter.consul.client import ConsulClient, KeyValue
from exporter.consul.reading import is_watched, read_agents
from exporter.consul.transactions import Outdated, Write, commit
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.model.keys import config_key, drain_key, parse_key, watch_lock_key
from exporter.model.published import Agent, Standing, as_retired, drains_among

# For `pulumi destroy` and `prune --retire`. Agents take keys that simply vanish for an accident, and keep serving them.

_SECONDS_FOR_SILENT_AGENTS = 2  # those that do not report must read the mark too
_SECONDS_TO_CONFIRM = 60


def configs_to_retire(
    client: ConsulClient, kv_prefix: str, cluster_id: str, listed: Iterable[KeyValue]
) -> list[KeyValue]:
    """The cluster's, with an empty one for each balancer whose agents still serve it although Consul has lost it."""
    agents = read_agents(client, kv_prefix).values()
    served = (config_key(kv_prefix, agent.balancer, cluster_id) for agent in agents if cluster_id in agent.clusters)
    configs = {key: KeyValue(key, b"", 0, 0, None) for key in served}
    for stored in listed:
        if (place := parse_key(kv_prefix, stored.key)) and (place.cluster, place.part) == (cluster_id, "config"):
            configs[stored.key] = stored
    return [configs[key] for key in sorted(configs)]


def drain_keys(kv_prefix: str, cluster_id: str, keys: Iterable[str]) -> set[str]:
    drains = drains_among(kv_prefix, keys)
    return {drain_key(kv_prefix, balancer, cluster) for balancer, cluster in drains if cluster == cluster_id}


def end_traffic(client: ConsulClient, kv_prefix: str, cluster_id: str, configs: Sequence[KeyValue]) -> list[KeyValue]:
    """Gives the configs as they now are. Once it has returned, the cluster's keys may go in any order."""
    if not configs:
        return []
    marks = [
        Write(stored.key, stored.modify_index, as_retired(stored.value.decode(errors="replace")).encode(), stored.flags)
        for stored in configs
    ]
    try:
        marked = commit(client, marks)
    except Outdated as error:
        raise ExporterError(
            f"{error.key} changed after it was listed, so a stack may still publish it; stop it first"
        ) from None
    time.sleep(_SECONDS_FOR_SILENT_AGENTS)
    balancers = {place.balancer: None for stored in marked if (place := parse_key(kv_prefix, stored.key))}
    if complaints := wait_for_agents(client, kv_prefix, cluster_id, balancers, _SECONDS_TO_CONFIRM).complaints:
        raise ExporterError(
            f"{cluster_id} is out of traffic, but its keys stay, since {'; and '.join(complaints)}. "
            "Mend or stop that agent, and run this again."
        )
    return marked


def begin_destroy(client: ConsulClient, kv_prefix: str, cluster_id: str) -> None:
    """The engine then deletes the keys that the state holds."""
    lock = client.get(watch_lock_key(kv_prefix, cluster_id))
    if lock and lock.session and is_watched(lock):
        raise ExporterError(
            f"service-exporter watch holds the lock of {cluster_id}, and would make everything again; "
            "stop all its replicas, and then destroy the stack. A killed one's lock expires within 20 s."
        )
    listed = client.list(f"{kv_prefix}/balancers/").entries
    marked = end_traffic(client, kv_prefix, cluster_id, configs_to_retire(client, kv_prefix, cluster_id, listed))
    drains = drain_keys(kv_prefix, cluster_id, (stored.key for stored in listed))
    going = [*marked, *(stored for stored in listed if stored.key in drains)]
    commit(client, [Write(stored.key, stored.modify_index) for stored in going])


# Waits until a balancer's agents report that a cluster's traffic has ended, or has come back.

_POLL_SECONDS = 0.25


@frozen
class Confirmation:
    confirmed: list[Agent]
    lagging: list[Agent]

    @property
    def complaints(self) -> list[str]:
        return [
            f"the agent of {agent.balancer} on {agent.host} has not confirmed it: "
            f"{agent.problem or 'it may be cut off from Consul'}"
            for agent in self.lagging
        ]


def wait_for_agents(
    client: ConsulClient, kv_prefix: str, cluster_id: str, wanted: Mapping[str, Standing | None], seconds: float
) -> Confirmation:
    """`wanted` is by balancer. None: its agents serve nothing of the cluster."""
    deadline, agents = time.monotonic() + seconds, dict[str, Agent]()
    while True:
        # One whose report expires meanwhile still counts, since it may go on serving without Consul.
        agents = {key: replace(agent, problem="it has stopped reporting") for key, agent in agents.items()}
        agents |= {key: agent for key, agent in read_agents(client, kv_prefix).items() if agent.balancer in wanted}
        lagging = [key for key, agent in agents.items() if agent.clusters.get(cluster_id) != wanted[agent.balancer]]
        if not lagging or time.monotonic() >= deadline:
            confirmed = [agent for key, agent in agents.items() if key not in lagging]
            return Confirmation(confirmed, [agents[key] for key in lagging])
        time.sleep(_POLL_SECONDS)
