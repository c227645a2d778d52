"""The last phase: findings that take the whole plan to see, and each target's word on its balancer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from exporter.model.findings import Finding, Findings
from exporter.model.keys import cluster_owner
from exporter.model.objects import KeyPair, Snapshot
from exporter.model.targets import target_named
from exporter.plan.balancer_plans import balancer_plans
from exporter.plan.result import Plan
from exporter.plan.routing.context import Context
from exporter.plan.routing.overlaps import warn_of_shared_hosts, warn_of_undrainable
from exporter.plan.routing.stored import StoredRoute
from exporter.sources.route_certificates import key_pairs


def reviewed(plan: Plan, snapshot: Snapshot, context: Context, foreign: Sequence[StoredRoute]) -> Plan:
    """`snapshot` is the whole cluster, and `foreign` all of the other clusters' routes."""
    settings, findings = plan.settings, Findings()
    if settings.namespaces:
        for namespace in set(settings.namespaces) - {service.namespace for service in snapshot.services.values()}:
            message = f"the namespace {namespace} has no Services; check its name"
            findings.warn(cluster_owner(settings.cluster_id), message)
    warn_of_shared_hosts(context, plan.routes, foreign, findings)
    if settings.weight == 0:
        warn_of_undrainable(context, plan.routes, foreign, findings)
    plan = replace(plan, key_pairs=_key_pairs(plan, snapshot))
    reviews = {each.name: target_named(each.balancer.target).review(each) for each in balancer_plans(plan, _no_consul)}
    found = {*plan.findings, *findings.found, *(finding for each in reviews.values() for finding in each.findings)}
    placed = {_placed(each, snapshot) for each in found}
    return replace(plan, findings=tuple(sorted(placed)), reviews=reviews)


def _placed(finding: Finding, snapshot: Snapshot) -> Finding:
    place = snapshot.sources.get(finding.object)
    return replace(finding, file=place[0], line=place[1]) if place else finding


def _key_pairs(plan: Plan, snapshot: Snapshot) -> dict[str, KeyPair]:
    taking = {name for name, each in plan.settings.balancers.items() if each.support.takes_certificates}
    return key_pairs((each.route for each in plan.routes if each.balancer in taking), snapshot) if taking else {}


def _no_consul() -> NoReturn:
    raise AssertionError("a review must not ask for Consul's address")
