"""Approving a guard without restarting `watch`: the digests go into a Consul key."""

import re
import shlex
from dataclasses import replace

from exporter.config.load import Config
from exporter.consul.client import KeyValue
from exporter.model.keys import watch_approval_key
from exporter.model.settings import Settings
from exporter.plan.result import Plan

_PLANNERS_COMMAND = re.compile(r"EXPORTER_APPROVE=([-a-z0-9,]+) pulumi up.*$")


def approval_key(settings: Settings) -> str:
    return watch_approval_key(settings.kv_prefix, settings.cluster_id)


def with_approvals(config: Config, stored: KeyValue | None) -> Config:
    digests = re.findall(r"[a-z]+-[0-9a-f]{12}", stored.value.decode(errors="replace")) if stored else []
    approve = (*config.settings.approve, *digests)
    return replace(config, settings=config.settings.model_copy(update={"approve": approve}))


def with_approval_commands(plan: Plan, datacenter: str) -> Plan:
    """The planner's commands start with EXPORTER_APPROVE= and all the digests that the plan needs."""
    put = ["consul", "kv", "put", *([f"-datacenter={datacenter}"] if datacenter else []), approval_key(plan.settings)]

    def reworded(text: str) -> str:
        return _PLANNERS_COMMAND.sub(lambda found: shlex.join([*put, found[1]]), text)

    return replace(
        plan,
        verdicts=tuple(replace(each, command=reworded(each.command)) for each in plan.verdicts),
        findings=tuple(replace(each, message=reworded(each.message)) for each in plan.findings),
    )
