"""The three-way merge of client-side `kubectl apply`."""

from typing import Any

from exporter.manifests.manifest import Body

# Lists that merge item by item, by the key given. Every other list is replaced whole.
_MERGE_KEYS: dict[tuple[str, ...], str] = {
    ("Service", "spec", "ports"): "port",
    ("Pod", "spec", "containers"): "name",
    ("Pod", "spec", "containers", "ports"): "containerPort",
    ("Pod", "spec", "initContainers"): "name",
    ("Pod", "spec", "initContainers", "ports"): "containerPort",
}


def three_way_merge(previous: Body, proposed: Body, live: Body) -> Body:
    """`live`, with the values of `proposed`, and without what it sets to null or has dropped since `previous`."""
    merged: Body = _merge(previous, proposed, live, (live["kind"],))
    return merged


def _merge(previous: Any, proposed: Any, live: Any, path: tuple[str, ...]) -> Any:
    if isinstance(proposed, dict) and isinstance(live, dict):
        previous = previous if isinstance(previous, dict) else {}
        merged = {key: value for key, value in live.items() if key not in previous and key not in proposed}
        for key, value in proposed.items():
            if value is not None:
                merged[key] = _merge(previous.get(key), value, live.get(key), (*path, key))
        return merged
    if path in _MERGE_KEYS and isinstance(proposed, list) and isinstance(live, list):
        return _merge_items(previous if isinstance(previous, list) else [], proposed, live, path)
    return proposed


def _merge_items(previous: list[Any], proposed: list[Any], live: list[Any], path: tuple[str, ...]) -> list[Any]:
    key = _MERGE_KEYS[path]
    lists = [[item for item in items if isinstance(item, dict)] for items in (previous, proposed, live)]
    # Where one number is used twice (53 for TCP and UDP) kubectl mixes the two up. Take what the author meant.
    shared = {str(item.get(key)) for items in lists for item in items if _count(items, key, item.get(key)) > 1}

    def identity(item: Body) -> tuple[str, str]:
        value = str(item.get(key))
        return value, str(item.get("protocol") or "TCP") if value in shared else ""

    before, wanted, present = ({identity(item): item for item in items} for items in lists)
    position = {name: index for index, name in enumerate(present)}
    foreign = [name for name in present if name not in before and name not in wanted]
    merged = []
    for name, item in wanted.items():
        while foreign and name in position and position[foreign[0]] < position[name]:
            merged.append(present[foreign.pop(0)])
        merged.append(_merge(before.get(name), item, present.get(name), path))
    return merged + [present[name] for name in foreign]


def _count(items: list[Body], key: str, value: Any) -> int:
    return sum(item.get(key) == value for item in items)
