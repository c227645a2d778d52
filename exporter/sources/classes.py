"""Which balancer claims an object."""

from collections.abc import Callable
from dataclasses import dataclass

from exporter.model.settings import Balancer, Settings


@dataclass(frozen=True)
class Choice:
    balancer: str | None
    reason: str
    asked: tuple[str, ...] = ()  # the classes that named no balancer
    as_exported: bool = False


def near_miss(choice: Choice, settings: Settings) -> tuple[str, str] | None:
    """A class that is probably a typo, and the balancer that it resembles."""
    for asked in choice.asked:
        for name in settings.balancers if asked not in settings.other_classes else ():
            if _within_one_slip(asked.strip().lower().rpartition("/")[2], name):
                return asked, name
    return None


def if_serving(choice: Choice, settings: Settings, serves: Callable[[Balancer], bool]) -> Choice:
    if choice.balancer and not serves(settings.balancers[choice.balancer]):
        return Choice(None, f"balancer {choice.balancer} is set not to serve this kind")
    return choice


def by_class(name: str, settings: Settings) -> Choice:
    if name in settings.balancers:
        return Choice(name, f"its class is {name}")
    if name:
        return Choice(None, f"its class {name!r} names none of this stack's balancers", (name,))
    if default := settings.default_balancer:
        return Choice(default, f"it has no class, and {default} is the default balancer")
    return Choice(None, "it has no class, and no balancer is the default")


def _within_one_slip(one: str, other: str) -> bool:
    """Equal but for one letter added, dropped or changed, or two swapped. A ratio would pair internal with external."""
    same = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
    one, other = one[same:], other[same:]
    return one[1:] in (other, other[1:]) or one == other[1:] or (one[:2] == other[1::-1] and one[2:] == other[2:])
