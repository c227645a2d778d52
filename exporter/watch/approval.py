"""Approving a guard without restarting `watch`: the digests go into a Consul key."""

import re
import shlex
from dataclasses import replace

from exporter.config.load import Config
from exporter.consul.client import KeyValue
from exporter.model.keys import watch_approval_key
from exporter.model.settings import Settings


def approval_key(settings: Settings) -> str:
    return watch_approval_key(settings.kv_prefix, settings.cluster_id)


def with_approvals(config: Config, stored: KeyValue | None) -> Config:
    digests = re.findall(r"[a-z]+-[0-9a-f]{12}", stored.value.decode(errors="replace")) if stored else []
    approve = (*config.settings.approve, *digests)
    return replace(config, settings=config.settings.model_copy(update={"approve": approve}))


def approval_command_for(settings: Settings, datacenter: str) -> str:
    """The digests follow it, as its last word."""
    scope = [f"-datacenter={datacenter}"] if datacenter else []
    return shlex.join(["consul", "kv", "put", *scope, approval_key(settings)])
