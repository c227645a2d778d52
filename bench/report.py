"""The results as a Markdown table."""

from statistics import median

# The label, and the most that the ratio may be at the largest size.
ROWS = {
    "plan": ("`plan`", 1.0),
    "preview": ("`pulumi preview`", 1.15),
    "idle": ("`sync`, nothing to do", 2),
    "change": ("`sync`, one change", 0.12),
    "watch": ("`watch`, from an edit to Consul", 2.5),
    "first": ("First `sync`", 11),
    "agent": ("Agent, from Consul to reloaded", 5),
}


def table(results):
    sizes = sorted(results["sizes"], key=int)
    lines = [f"| Figure | {' | '.join(f'{int(size):,} Services' for size in sizes)} | Goal at 5,000 |"]
    lines.append("|---" * (len(sizes) + 2) + "|")
    for name, (label, goal) in ROWS.items():
        cells = [_cell(results["sizes"], size, name) for size in sizes]
        if any(cells):
            lines.append(f"| {label} | {' | '.join(cells)} | {goal}x |")
    for size in sizes:
        if found := results["sizes"][size].get("memory"):
            lines.append(
                f"\n`watch` at {size} Services, over {found['events']} events and {found['updates']} updates, in MiB: "
                + ", ".join(f"{each:.0f}" for each in found["resident_mib"])
            )
    return "\n".join(lines)


def _cell(sizes, size, name):
    if not (found := sizes[size].get(name)):
        return ""
    ours = median(found["seconds"])
    baseline = found.get("baseline") or sizes.get(str(int(size) // 10), {}).get(name, {}).get("seconds")
    text = f"{ours:.2f} / {median(baseline):.2f} s = {ours / median(baseline):.2f}x" if baseline else f"{ours:.2f} s"
    return text + (f", {found['mib']:.0f} MiB" if "mib" in found else "")
