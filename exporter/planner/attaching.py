"""Plans what joins a Gateway once that has its address: first its ListenerSets, and then the routes.

A Gateway has its address to itself, and Gateway API orders the routes on it, so these contest nothing.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from exporter.model.claims import Claim
from exporter.model.codec import encode
from exporter.model.conditions import Fault, GatewayStatus
from exporter.model.findings import Broken, Findings, Pending
from exporter.model.gateway_specs import CONTROLLER, ROUTE_KINDS
from exporter.model.go_formats import without_decomposed
from exporter.model.keys import cluster_owner, route_key, size_problem
from exporter.model.objects import Gateway, GatewayRoute, ListenerSet, Namespaced
from exporter.model.route import Listener, Route
from exporter.planner.context import Context
from exporter.planner.drafting import Capacity, Drafts, Groups
from exporter.planner.last_good import last_good
from exporter.planner.leases import Quotas
from exporter.planner.result import ServedRoute, Verdict
from exporter.sources.backends import BackendMaker
from exporter.sources.base import Draft, refusal_of_namespace
from exporter.sources.gateway.gateways import (
    gateway_service,
    gateway_status,
    keyring_of,
    opening_route,
    report_listeners,
    set_refusal,
    set_status,
)
from exporter.sources.gateway.listeners import Judged, Parent, judge_listeners
from exporter.sources.gateway.references import choice_for, closure_of, report_annotations, unknown_field
from exporter.sources.gateway.routes import Attachment, attachments_of, parent_of, route_draft, route_status


@dataclass
class Attached:
    routes: list[ServedRoute] = field(default_factory=list)
    values: dict[str, tuple[Route, str]] = field(default_factory=dict)  # by key: a route, and its encoding
    statuses: list[GatewayStatus] = field(default_factory=list)
    broken: set[str] = field(default_factory=set)
    over_limit: set[str] = field(default_factory=set)
    # By owner: which listeners it took each parent to have open. A parent has one for itself.
    ties: list[tuple[str, Claim]] = field(default_factory=list)


class Attacher:
    def __init__(
        self,
        context: Context,
        groups: Mapping[str, Groups],
        placed: Sequence[ServedRoute],
        staying: Collection[str],
        findings: Findings,
    ) -> None:
        """`placed` are the routes that have won their contests. `staying` are the keys that a guard keeps."""
        self._context, self._groups, self._staying, self._findings = context, groups, staying, findings
        self._served = {served.key: served for served in placed}
        self._open: dict[tuple[str, str], tuple[Listener, ...]] = {}
        self._failures: dict[str, dict[str, str]] = {}  # by owner and balancer
        self._capacity, self._result = Capacity(context, groups), Attached()

    def attach(self, drafted: Drafts, restored: Mapping[str, Sequence[str]]) -> Attached:
        """`restored` are the leases that only a status shows."""
        subjects = [subject for subject in self._context.objects.values() if isinstance(subject, Gateway)]
        errors = _first_errors(self._findings) if subjects else {}
        drafts = {draft.owner for draft in drafted.drafts} if subjects else ()
        for gateway in subjects:
            with self._context.scope.working_on(gateway.owner):
                owner = gateway.owner
                self._add_gateway(gateway, restored.get(owner, ()), errors.get(owner, ""), owner in drafts)
        if joining := drafted.joining:
            self._add_sets([subject for subject in joining if isinstance(subject, ListenerSet)])
            self._add_routes([subject for subject in joining if isinstance(subject, GatewayRoute)])
        return self._result

    def _add_gateway(self, gateway: Gateway, restored: Sequence[str], error: str, is_drafted: bool) -> None:
        context = self._context
        if not (balancer := choice_for(gateway, context.settings, context.snapshot).balancer):
            self._note_classless(gateway)
            return
        served = self._served.get(self._key(balancer, gateway))
        self._opened(gateway.owner, balancer, gateway)
        keyring = keyring_of(gateway, balancer, context.settings, context.snapshot, context.published)
        failure = None if served and not served.held else error
        addresses = served.route.leases if served else restored
        status = gateway_status(gateway, keyring, addresses, failure, is_drafted)
        service = gateway_service(gateway, addresses, keyring.balancer, context.snapshot, self._findings)
        self._note(replace(status, balancer=balancer, service=service), [balancer])

    def _note_classless(self, gateway: Gateway) -> None:
        context, name = self._context, gateway.spec.gateway_class_name
        if not context.settings.covers(gateway.namespace):
            return
        if name in context.settings.classes and name not in context.snapshot.gateway_classes:
            problem = f"there is no GatewayClass {name}, so it is not served"
            self._findings.error(gateway.owner, f"{problem}; create one with `controllerName: {CONTROLLER}`")
        if kept := [at for at in context.settings.balancers if self._opened(gateway.owner, at, gateway)]:
            self._note(GatewayStatus(gateway, json.loads(gateway.shown or "{}")), kept)

    def _keep_under_a_typo(self, subject: Namespaced, gateway: Gateway | None, asking: Collection[str] = ()) -> None:
        """A Gateway whose class is misspelt keeps its last good route, and so does what has joined it."""
        context = self._context
        if not gateway or choice_for(gateway, context.settings, context.snapshot).balancer:
            return
        for stored in context.own_routes.get(subject.owner, ()):
            if stored.balancer not in asking and self._opened(subject.owner, stored.balancer, gateway):
                self._failures.setdefault(subject.owner, {})[stored.balancer] = ""

    def _add_sets(self, sets: Sequence[ListenerSet]) -> None:
        context, drafts = self._context, Drafts(self._context, self._groups, self._findings)
        judged: list[tuple[ListenerSet, str, list[Judged], Fault | None]] = []
        for listener_set in sets:
            with context.scope.working_on(listener_set.owner):
                gateway = context.snapshot.gateways.get(listener_set.gateway)
                self._keep_under_a_typo(listener_set, gateway)
                if gateway and (balancer := choice_for(gateway, context.settings, context.snapshot).balancer):
                    judged.append((listener_set, balancer, *self._draft_set(listener_set, gateway, balancer, drafts)))
        self._serve(drafts)
        for listener_set, balancer, listeners, refusal in judged:
            served = self._served.get(self._key(balancer, listener_set))
            failure = self._failures.get(listener_set.owner, {}).get(balancer)
            closure = closure_of(context.settings.balancers[balancer], listener_set)
            unserved = Fault("Invalid", failure) if failure else closure
            if not (failure or served):
                unserved = Fault("ParentNotProgrammed", "its Gateway has no address")
            self._opened(listener_set.owner, balancer, listener_set)
            self._note(set_status(listener_set, listeners, refusal, unserved), [balancer])

    def _draft_set(
        self, listener_set: ListenerSet, gateway: Gateway, balancer: str, drafts: Drafts
    ) -> tuple[list[Judged], Fault | None]:
        context, owner = self._context, listener_set.owner
        refusal = set_refusal(listener_set, gateway, context.snapshot)
        if problem := refusal_of_namespace(listener_set.namespace, balancer, context.settings):
            refusal = Fault("NotAllowed", problem)
        if refusal:
            self._findings.error(owner, f"{refusal.message} ({refusal.reason})")
            return [], refusal
        keyring = keyring_of(listener_set, balancer, context.settings, context.snapshot, context.published)
        listeners = judge_listeners(listener_set, gateway, keyring)
        report_listeners(listener_set, listeners, self._findings)
        report_annotations(listener_set, keyring.balancer, self._findings)
        addresses = list(dict.fromkeys(listener.address for listener in self._opened(owner, balancer, gateway)))

        def draft(_: BackendMaker) -> Draft:
            if listener_set.unknown:
                raise Broken(unknown_field(listener_set))
            return Draft(owner, balancer, opening_route(listener_set, gateway, listeners, addresses))

        if addresses and not all(listener.refusal for listener in listeners):
            self._attempt(drafts, owner, balancer, draft)
        return listeners, None

    def _add_routes(self, routes: Sequence[GatewayRoute]) -> None:
        context, drafts = self._context, Drafts(self._context, self._groups, self._findings)
        settings, snapshot, by_route = context.settings, context.snapshot, list[list[Attachment]]()
        for route in routes:
            with context.scope.working_on(route.owner):
                by_route.append(attachments_of(route, settings, snapshot))
                accepted = [attachment for attachment in by_route[-1] if not attachment.refusal]
                balancers = dict.fromkeys(attachment.balancer for attachment in accepted)
                for ref in route.spec.parent_refs if len(by_route[-1]) < len(route.spec.parent_refs) else ():
                    self._keep_under_a_typo(route, parent_of(ref, route, snapshot)[1], balancers)
                for balancer in balancers:
                    here = [attachment for attachment in accepted if attachment.balancer == balancer]
                    make = partial(route_draft, route, here, partial(self._opened, route.owner), settings)
                    self._attempt(drafts, route.owner, balancer, make)
        self._serve(drafts)
        for route, attachments in zip(routes, by_route, strict=True):
            failures = {name: why for name, why in self._failures.get(route.owner, {}).items() if why}
            with context.scope.working_on(route.owner):
                status = route_status(route, attachments, failures, settings, snapshot, self._findings)
            if status:
                self._note(status, {attachment.balancer for attachment in attachments})

    def _attempt(self, drafts: Drafts, owner: str, balancer: str, make: Callable[[BackendMaker], Draft]) -> None:
        if problem := drafts.attempt(owner, balancer, make):
            self._failures.setdefault(owner, {})[balancer] = "" if isinstance(problem, Pending) else str(problem)

    def _serve(self, drafts: Drafts) -> None:
        """Those within the limits. The others, and those that have no draft, keep their last good routes."""
        context, result = self._context, self._result
        for balancer in dict.fromkeys(draft.balancer for draft in drafts.drafts):
            here = [draft for draft in drafts.drafts if draft.balancer == balancer]
            quotas = Quotas(context, here, self._unchanged({draft.owner for draft in here}))
            for served in self._served.values():
                quotas.count(served.balancer, served.route)
            for draft in here:
                key, value = context.key_of(balancer, draft.route), without_decomposed(encode(draft.route))
                try:
                    if problem := size_problem(value):
                        raise Broken(f"its route {problem}; use fewer rules, certificates or pod backends")
                    quotas.take(draft.owner, balancer, draft.route)
                    route = self._capacity.take(draft.owner, balancer, draft.route)
                except Broken as refusal:
                    self._findings.error(draft.owner, *refusal.reasons)
                    self._failures.setdefault(draft.owner, {})[balancer] = str(refusal)
                    result.over_limit.add(draft.owner)
                    continue
                result.values[key] = (draft.route, value)
                self._add(ServedRoute(balancer, key, draft.owner, route))
        for owner in sorted(self._failures.keys() - result.broken):
            result.broken.add(owner)
            for stored in context.own_routes.get(owner, ()):
                if stored.route and stored.balancer in self._failures[owner]:
                    with context.scope.working_on(owner):
                        kept = last_good(stored, stored.route, context, self._findings)
                    if kept and kept.listeners:
                        self._add(ServedRoute(stored.balancer, stored.key, owner, kept, held=True))

    def _unchanged(self, asking: Collection[str]) -> set[str]:
        """The published keys that count towards the limits as they are, since their turn has not come."""
        waiting = (stored for stored in self._context.joined_routes if stored.owner not in asking)
        return {*self._staying, *(stored.key for stored in waiting if stored.key not in self._served)}

    def _add(self, served: ServedRoute) -> None:
        self._served[served.key] = served
        self._result.routes.append(served)

    def _key(self, balancer: str, subject: Parent | GatewayRoute) -> str:
        prefix, cluster_id = self._context.settings.kv_prefix, self._context.settings.cluster_id
        return route_key(prefix, balancer, cluster_id, subject.kind, subject.namespace, subject.name)

    def _opened(self, asker: str, balancer: str, parent: Parent) -> tuple[Listener, ...]:
        """Without their TLS, so that a renewal wakes no route."""
        place = (balancer, parent.owner)
        if place not in self._open:
            key = self._key(balancer, parent)
            served = self._served.get(key)
            route = served.route if served else self._context.scope.rest.routes.get(balancer, {}).get(key)
            self._open[place] = tuple(
                Listener(protocol=one.protocol, address=one.address, port=one.port, gateway=one.gateway, rules=())
                for one in (route.listeners if route else ())
            )
        self._result.ties.append((asker, Claim(("listeners", *place), self._open[place])))
        return self._open[place]

    def _note(self, status: GatewayStatus, balancers: Iterable[str]) -> None:
        subject = status.subject
        assert isinstance(subject, Gateway | ListenerSet | GatewayRoute)
        keys = tuple(sorted(self._key(balancer, subject) for balancer in balancers))
        self._result.statuses.append(replace(status, after_keys=keys, is_live=self._context.snapshot.live))


def _first_errors(findings: Findings) -> dict[str, str]:
    """By owner. A listener's error is not why its Gateway is not served."""
    errors = (one for one in findings if one.severity == "error" and not one.message.startswith("listener "))
    return {finding.object: finding.message for finding in sorted(errors, reverse=True)}


def unlisted_kinds(context: Context, findings: Findings) -> Iterator[Verdict]:
    """Stops a run that could not list a kind on which published routes depend. That is no empty list."""
    unlisted = context.snapshot.unlisted
    if not unlisted:
        return
    if "Gateway" in unlisted and "GatewayClass" not in unlisted:
        findings.warn(
            cluster_owner(context.settings.cluster_id),
            "a GatewayClass names this controller, but the other kinds of Gateway API, or Namespaces, cannot be "
            "listed; install the CRDs, and apply the RBAC that `service-exporter upgrade` writes",
        )
    routes = [stored for stored_routes in context.own_routes.values() for stored in stored_routes]
    needing = {stored.key: unlisted & _kinds_behind(stored.owner, stored.occupant) for stored in routes}
    if keys := sorted(key for key, kinds in needing.items() if kinds):
        kinds = ", ".join(sorted(frozenset().union(*needing.values())))
        reason = (
            f"{len(keys)} published routes depend on kinds that cannot be listed: {kinds}. "
            "Restore Gateway API's CRDs, and the RBAC for them."
        )
        yield context.guards.verdict("crds", "stop", reason, [kinds], keys)


def _kinds_behind(owner: str, route: Route | None) -> set[str]:
    kind = owner.partition("/")[0]
    if kind not in ("Gateway", "ListenerSet", *ROUTE_KINDS):
        return set()
    is_verified = route and any(backend.verify for backend in route.backends.values())
    return {kind, "Gateway", *(["BackendTLSPolicy"] if is_verified else [])}
