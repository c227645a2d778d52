"""What a figure yields, and the Markdown tables of all figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median


@dataclass(frozen=True)
class Measure:
    label: str
    unit: str
    values: Sequence[float]
    baseline: Sequence[float] = ()
    against: str = ""  # what the baseline is
    goal: str = ""
    size: int = 0  # the number of Services, for a figure that is taken at several


def tables(measures):
    sized = [each for each in measures if each.size]
    return "\n\n".join(filter(None, (_by_size(sized), _single([each for each in measures if not each.size]))))


def _by_size(measures):
    sizes = sorted({each.size for each in measures})
    rows = []
    for label in dict.fromkeys(each.label for each in measures):
        found = {each.size: each for each in measures if each.label == label}
        first, last = found[min(found)], found[max(found)]
        growth = f"{median(last.values) / median(first.values):.1f}x" if len(found) > 1 else ""
        cells = [_cell(found[size]) if size in found else "" for size in sizes]
        rows.append([label, last.against, *cells, growth, last.goal])
    return _table(["Figure", "Baseline", *(f"{size:,} Services" for size in sizes), "Growth", "Goal"], rows)


def _single(measures):
    rows = [[each.label, each.against, _cell(each), each.goal] for each in measures]
    return _table(["Figure", "Baseline", "Result", "Goal"], rows)


def _cell(measure):
    ours = median(measure.values)
    if not measure.baseline:
        return f"{_number(ours)} {measure.unit}".strip()
    theirs = median(measure.baseline)
    both = f"{_number(ours)} / {_number(theirs)} {measure.unit}".strip()
    return f"{both} = {ours / theirs:.2f}x" if theirs and measure.unit else both


def _number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
