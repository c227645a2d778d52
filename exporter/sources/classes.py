"""Which balancer claims an object."""

from collections.abc import Iterator
from dataclasses import dataclass

from exporter.model import annotations
from exporter.model.objects import ConfigMap, Ingress, Service, Snapshot
from exporter.model.selectors import parse_selector
from exporter.model.settings import Settings

FOREIGN_CLASS = "service.beta.kubernetes.io/class"
INGRESS_CLASS = "kubernetes.io/ingress.class"

Claimable = Service | Ingress | ConfigMap


@dataclass(frozen=True)
class Choice:
    balancer: str | None
    reason: str
    asked: tuple[str, ...] = ()  # the classes that named no balancer
    as_exported: bool = False


def claimable(settings: Settings, snapshot: Snapshot) -> Iterator[Claimable]:
    """The oldest first."""
    label = parse_selector(settings.config_map_label)
    labelled = [each for each in snapshot.config_maps if label.matches(each.labels)]
    found: list[Claimable] = [*snapshot.services.values(), *snapshot.ingresses, *labelled] if settings.balancers else []
    return (each for each in sorted(found, key=lambda each: each.seniority) if settings.covers(each.namespace))


def choose(target: Claimable, settings: Settings) -> Choice:
    if isinstance(target, Service):
        return _for_exported(target, settings)
    if isinstance(target, Ingress):
        choice = _by_class(target.class_name or target.annotations.get(INGRESS_CLASS, ""), settings)
    else:
        choice = _by_class(target.data.get("class", "").strip(), settings)
    if choice.balancer:
        balancer = settings.balancers[choice.balancer]
        if not (balancer.ingresses if isinstance(target, Ingress) else balancer.config_maps):
            return Choice(None, f"balancer {choice.balancer} is set not to serve this kind")
    return choice


def as_load_balancer(service: Service, settings: Settings) -> Choice:
    if service.type != "LoadBalancer":
        return Choice(None, f"it is a {service.type} that is not exported with a balancer's class")
    if service.annotations.get(FOREIGN_CLASS):
        return Choice(None, f"its annotation {FOREIGN_CLASS} gives it to another controller")
    if not service.load_balancer_class and service.annotations.get(annotations.CLASS):
        return Choice(None, f"its annotation {annotations.CLASS} keeps it from the default balancer")
    return _by_class(service.load_balancer_class, settings)


def near_miss(choice: Choice, settings: Settings) -> tuple[str, str] | None:
    """A class that is probably a typo, and the balancer that it resembles."""
    for asked in choice.asked:
        for name in settings.balancers if asked not in settings.other_classes else ():
            if _within_one_slip(asked.strip().lower().rpartition("/")[2], name):
                return asked, name
    return None


def _for_exported(service: Service, settings: Settings) -> Choice:
    # An `exported` that is not a boolean still claims the Service, so that its route is held.
    exported = annotations.BOOLEANS.get(service.annotations.get(annotations.EXPORTED, "false"), True)
    name = service.annotations.get(annotations.CLASS, "")
    if not (name and exported and service.type in ("NodePort", "LoadBalancer")):
        return as_load_balancer(service, settings)
    if name in settings.balancers:
        return Choice(name, f"it is exported with the class {name}", as_exported=True)
    other = as_load_balancer(service, settings)
    return other if other.balancer else Choice(None, _by_class(name, settings).reason, (name, *other.asked))


def _by_class(name: str, settings: Settings) -> Choice:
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
