"""Mistakes that show only when stacks are compared."""

import itertools
from collections.abc import Iterator, Mapping

from exporter.config.load import Config
from exporter.model.pools import Pool
from exporter.model.settings import Settings


def fleet_problems(configs: Mapping[str, Config]) -> Iterator[str]:
    for (name, one), (other_name, other) in itertools.combinations(configs.items(), 2):
        if _destination(one) != _destination(other):
            continue
        both = f"the stacks {name} and {other_name}"
        if one.settings.cluster_id == other.settings.cluster_id:
            yield f"{both} both have clusterId {one.settings.cluster_id}; give each its own"
        elif overlap := _overlap(one.settings, other.settings):
            yield f"{both} have the overlapping pools {overlap[0]} and {overlap[1]}; give each its own addresses"


def _destination(config: Config) -> tuple[str, ...]:
    """Not the address: several can lead to one Consul."""
    return config.settings.kv_prefix, config.datacenter, config.consul_config.get("namespace", "")


def _overlap(one: Settings, other: Settings) -> tuple[str, str] | None:
    (own, shared), (other_own, other_shared) = _ranges(one), _ranges(other)
    return Pool(own).overlap(Pool(other_own + other_shared)) or Pool(shared).overlap(Pool(other_own))


def _ranges(settings: Settings) -> tuple[list[str], list[str]]:
    own = [text for ranges in settings.pools.values() for text in ranges]
    return own, [text for balancer in settings.balancers.values() for text in balancer.shared_pool]
