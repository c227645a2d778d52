"""Asks every object for its route."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from pydantic import ValidationError

from exporter.model.findings import Broken, Findings, Pending, quoted
from exporter.model.objects import Namespaced
from exporter.model.routes import first_problem
from exporter.plan.routing.admission import admit, refusal_of_namespace
from exporter.plan.routing.context import Context
from exporter.plan.routing.groups import Groups
from exporter.plan.routing.stored import default_backend_owner
from exporter.sources.backends import BackendMaker
from exporter.sources.classes import Choice, near_miss
from exporter.sources.draft import Draft
from exporter.sources.ingress import default_backend_draft
from exporter.sources.registry import SOURCES, claimable


@dataclass
class Drafts:
    drafts: list[Draft] = field(default_factory=list)  # the oldest object first
    broken: set[str] = field(default_factory=set)
    claimed: list[tuple[Namespaced, Choice]] = field(default_factory=list)  # broken or not


def draft_routes(context: Context, groups: Mapping[str, Groups], findings: Findings) -> Drafts:
    settings, scope, result = context.settings, context.scope, Drafts()

    def attempt(owner: str, name: str, make: Callable[[BackendMaker], Draft]) -> None:
        balancer, off_limits = settings.balancers[name], context.own_addresses.off_limits(name)
        maker = BackendMaker(
            owner, name, balancer, groups[name], context.snapshot, context.published, findings, off_limits
        )
        try:
            result.drafts.append(admit(make(maker), context, findings))
            return
        except Broken as problem:
            findings.error(owner, *problem.reasons)
        except Pending as pending:
            findings.warn(owner, f"its route is pending: {pending}; set one, or read the live cluster")
        except ValidationError as error:
            findings.error(owner, f"its route cannot be stored: {first_problem(error)}; correct that value")
        result.broken.add(owner)
        scope.reads_nodes()

    for name, balancer in settings.balancers.items():
        if balancer.default_backend:
            attempt(default_backend_owner(name), name, partial(default_backend_draft, balancer.default_backend))
    for target in claimable(settings, scope.part):
        source, owner = SOURCES[target.kind], target.owner
        scope.turn_to(owner)
        choice = source.choose(target, settings)
        if not choice.balancer:
            _note_unclaimed(target, choice, context, findings, result)
        elif refusal := refusal_of_namespace(target.namespace, choice.balancer, settings):
            findings.error(owner, refusal)
        else:
            result.claimed.append((target, choice))
            attempt(owner, choice.balancer, partial(source.draft, target, choice, settings))
    scope.turn_to(None)
    return result


def _note_unclaimed(target: Namespaced, choice: Choice, context: Context, findings: Findings, result: Drafts) -> None:
    if slip := near_miss(choice, context.settings):
        message = (
            f"its class {quoted(slip[0])} names no balancer; did you mean {slip[1]}? "
            "If another controller serves that class, add it to otherClasses"
        )
        # A typo must not take a served object off the air.
        if target.owner in context.own_routes:
            findings.error(target.owner, message)
            result.broken.add(target.owner)
            result.claimed.append((target, choice))
        else:
            findings.warn(target.owner, message)
    elif warning := SOURCES[target.kind].unclaimed_warning(target, context.settings):
        findings.warn(target.owner, warning)
