"""Plans one cluster again and again."""

from exporter.plan.planner import Inputs, make_plan
from exporter.plan.result import Plan


class IncrementalPlanner:
    """For one thread. Each plan equals that of `make_plan`."""

    def plan(self, inputs: Inputs) -> Plan:
        return make_plan(inputs)
