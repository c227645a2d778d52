"""`drain` and `undrain`. They need only Consul, so they work while the cluster or the state is out of reach."""

import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime

from exporter.consul.client import ConsulClient
from exporter.consul.reading import read_keys
from exporter.consul.retirement import wait_for_agents
from exporter.errors import ExporterError
from exporter.frozen import frozen
from exporter.haproxy.lookup import served_rules
from exporter.model.keys import config_key, drain_key, parse_key
from exporter.model.published import Standing, drains_among, json_object, standing_in
from exporter.model.settings import Settings
from exporter.model.targets import CLOUD_ADDRESS
from exporter.report.routes import served_balancers
from exporter.stack_config import Config


@frozen
class Result:
    done: list[str]
    warnings: list[str]
    failures: list[str]


def drain(config: Config, seconds: float) -> Result:
    client, settings = ConsulClient(config.consul), config.settings
    prefix, cluster_id, values = settings.kv_prefix, settings.cluster_id, _values(client, settings)
    configs = _configs(settings, values)
    if not configs:
        raise ExporterError(
            f"no balancer under {prefix} has the cluster {cluster_id}, so there is nothing to drain; check --stack. "
            "Records and the catalog have no weights."
        )
    clouds = [name for name, value in configs.items() if _is_cloud(settings, name, value)]
    wanted: dict[str, Standing] = {name: "drained" for name in configs if name not in clouds}
    for key in {drain_key(prefix, name, cluster_id) for name in wanted} - values.keys():
        values[key] = json.dumps({"since": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"})
        client.call("PUT", f"kv/{key}", body=values[key].encode())
    done, failures = _confirm(client, settings, wanted, seconds)
    failures += [
        f"the balancer {name} was built for {cluster_id} alone, so it cannot be drained; move its traffic by DNS"
        for name in clouds
    ]
    return Result(done, list(_remaining_traffic(settings, values, wanted)), failures)


def undrain(config: Config, seconds: float) -> Result:
    client, settings = ConsulClient(config.consul), config.settings
    prefix, cluster_id, values = settings.kv_prefix, settings.cluster_id, _values(client, settings)
    configs = _configs(settings, values)
    drained = sorted(name for name, cluster in drains_among(prefix, values) if cluster == cluster_id)
    if not (configs or drained):
        raise ExporterError(f"no balancer under {prefix} has the cluster {cluster_id}; check --stack")
    for name in drained:
        client.call("DELETE", f"kv/{drain_key(prefix, name, cluster_id)}")
    wanted = {name: standing_in(value) for name, value in configs.items() if not _is_cloud(settings, name, value)}
    weightless = [name for name, standing in wanted.items() if standing == "drained"]
    done, failures = _confirm(client, settings, {name: wanted[name] for name in wanted.keys() - weightless}, seconds)
    failures += [
        f"{cluster_id} stays out of traffic on {name}, since its weight is 0; raise exporter:weight"
        for name in weightless
    ]
    return Result(done if done or failures else [f"{cluster_id} has no drain in force."], [], failures)


def _values(client: ConsulClient, settings: Settings) -> dict[str, str]:
    return {stored.key: stored.value.decode(errors="replace") for stored in read_keys(client, settings)}


def _configs(settings: Settings, values: Mapping[str, str]) -> dict[str, str]:
    """The cluster's, by balancer. What is published counts, whatever the settings list."""
    prefix = settings.kv_prefix
    balancers = sorted({place.balancer for key in values if (place := parse_key(prefix, key))})
    keys = {name: config_key(prefix, name, settings.cluster_id) for name in balancers}
    return {name: values[key] for name, key in keys.items() if key in values}


def _is_cloud(settings: Settings, name: str, config: str) -> bool:
    balancer = settings.balancers.get(name)
    return bool(balancer and balancer.support.one_cluster) or json_object(config).get("address") == CLOUD_ADDRESS


def _confirm(
    client: ConsulClient, settings: Settings, wanted: Mapping[str, Standing], seconds: float
) -> tuple[list[str], list[str]]:
    """What is done, and what is not known to be."""
    cluster_id = settings.cluster_id
    confirmation = wait_for_agents(client, settings.kv_prefix, cluster_id, wanted, seconds)
    done, failures = [], [f"the change is stored in Consul, but {text}" for text in confirmation.complaints]
    for name in sorted(wanted.keys() - {agent.balancer for agent in confirmation.lagging}):
        if hosts := sorted(agent.host for agent in confirmation.confirmed if agent.balancer == name):
            state = "is drained" if wanted[name] == "drained" else "takes traffic"
            done.append(f"{cluster_id} {state} on {name}. Confirmed by the agents on: {', '.join(hosts)}.")
        else:
            failures.append(
                f"the change is stored in Consul, but no agent of {name} reports there, so nothing confirms it. "
                "An agent before 0.3.0 ignores a drain; `service-exporter doctor` says what a newer one needs."
            )
    return done, failures


def _remaining_traffic(settings: Settings, values: Mapping[str, str], drained: Mapping[str, Standing]) -> Iterator[str]:
    cluster_id = settings.cluster_id
    for served in (served for served in served_balancers(settings.kv_prefix, values) if served.balancer in drained):
        rules = (rule for rule in served_rules(served.merged) if not (rule.blocked or rule.redirect_port))
        backends = (backend for rule in rules for backend in rule.backends)
        objects = {
            backend.source.route.object for backend in backends if backend.cluster == cluster_id and backend.share
        }
        for name in sorted(objects):
            yield f"{name} still goes to {cluster_id}, since no undrained cluster can serve it on {served.balancer}"
