"""Whose requests a plan moves from one namespace to another, in words."""

from exporter.pipeline import Run
from exporter.plan.moves import moved_requests


def move_effects(run: Run) -> list[str]:
    return [
        f"Requests for {f'{each.host}{each.path}' if each.host else f'{each.path} on any host'} on {each.balancer} "
        f"move from {each.before} to {each.after}"
        for each in moved_requests(run.plan, run.inputs.published.entries, run.baseline)
    ]
