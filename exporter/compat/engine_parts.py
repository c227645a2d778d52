"""Released parts of `watch` that today's no longer needs."""

import re
from collections.abc import Sequence
from dataclasses import replace

from exporter.kube.api import Place
from exporter.kube.live import Query
from exporter.plan.result import Plan
from exporter.watch.approval import approval_command_for

_VALUES_IN_A_QUERY = 50
_PLANNERS_COMMAND = re.compile(r"EXPORTER_APPROVE=([-a-z0-9,]+) pulumi up.*$")


def with_approval_commands(plan: Plan, datacenter: str) -> Plan:
    def reworded(text: str) -> str:
        return _PLANNERS_COMMAND.sub(
            lambda found: f"{approval_command_for(plan.settings, datacenter)} {found[1]}", text
        )

    return replace(
        plan,
        verdicts=tuple(replace(each, command=reworded(each.command)) for each in plan.verdicts),
        findings=tuple(replace(each, message=reworded(each.message)) for each in plan.findings),
    )


def with_pods_grouped(queries: Sequence[Query]) -> list[Query]:
    """Each query costs a connection, so a namespace's selectors on the same labels become one that covers them all."""
    groups: dict[tuple[Place, tuple[str, ...]], list[dict[str, str]]] = {}
    for place, query in queries:
        if place.kind == "Pod":
            labels = dict(pair.split("=", 1) for pair in query["labelSelector"].split(","))
            groups.setdefault((place, tuple(labels)), []).append(labels)
    grouped = [each for each in queries if each[0].kind != "Pod"]
    for (place, names), selectors in groups.items():
        for at in range(0, len(selectors), _VALUES_IN_A_QUERY):
            values = {name: sorted({each[name] for each in selectors[at : at + _VALUES_IN_A_QUERY]}) for name in names}
            grouped.append((place, {"labelSelector": ",".join(f"{n} in ({','.join(values[n])})" for n in names)}))
    return grouped
