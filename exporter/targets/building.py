"""Has each balancer's target build its resources, from the keys that a plan publishes."""

from collections.abc import Iterator

from exporter.config.load import Config
from exporter.model.targets import BalancerPlan, Built, target_named
from exporter.plan import balancer_plans as parts
from exporter.plan.result import Plan


def build_targets(plan: Plan, config: Config) -> dict[str, Built]:
    """By balancer."""
    return {each.name: target_named(each.balancer.target).build(each) for each in balancer_plans(plan, config)}


def balancer_plans(plan: Plan, config: Config) -> Iterator[BalancerPlan]:
    return parts.balancer_plans(plan, lambda: config.consul)
