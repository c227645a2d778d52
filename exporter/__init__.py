"""Publishes a Kubernetes cluster to Consul and declares its load balancers.

The names in `__all__` are the public API, which docs/python.md describes. Each is imported when it is first used, so
that the agent loads neither Pulumi nor the Kubernetes client.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from exporter.compat import finder as _old_paths

if TYPE_CHECKING:
    from exporter.declare.only_planning import plan_stack
    from exporter.declare.program import Publication, main, publish
    from exporter.errors import ExporterError
    from exporter.model.features import Feature
    from exporter.model.findings import Finding
    from exporter.model.resources import OutputOf, Resource, SecretInput
    from exporter.model.targets import Allocated, BalancerPlan, Built, Support, Target, register_target
    from exporter.plan.result import Change, Plan, Verdict
    from exporter.sources.interface import Source
    from exporter.sources.registry import register_source

__all__ = [
    "Allocated",
    "BalancerPlan",
    "Built",
    "Change",
    "ExporterError",
    "Feature",
    "Finding",
    "OutputOf",
    "Plan",
    "Publication",
    "Resource",
    "SecretInput",
    "Source",
    "Support",
    "Target",
    "Verdict",
    "main",
    "plan_stack",
    "publish",
    "register_source",
    "register_target",
]

_HOMES = {
    "declare.only_planning": ("plan_stack",),
    "declare.program": ("Publication", "main", "publish"),
    "errors": ("ExporterError",),
    "model.features": ("Feature",),
    "model.findings": ("Finding",),
    "model.resources": ("OutputOf", "Resource", "SecretInput"),
    "model.targets": ("Allocated", "BalancerPlan", "Built", "Support", "Target", "register_target"),
    "plan.result": ("Change", "Plan", "Verdict"),
    "sources.interface": ("Source",),
    "sources.registry": ("register_source",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_old_paths.install()
