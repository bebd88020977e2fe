"""The benchmarks' charts."""

import math
from pathlib import Path

_CALLBACK_COLOURS = {
    "hand-tuned": "#cccccc",
    "torch.compile": "#888888",
    "JitTransform": "#8fb8dc",
    "tune=True": "#1f6fb2",
    "tune=True, bf16": "#0b3557",
    "tune=True, all allowed": "#0b3557",
}


def chart(report: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    results = {name: result for name, result in report["results"].items() if "error" not in result}
    reference = "baseline" if "baseline" in results else "lit_jit"
    speeds = {name: results[reference]["lit_jit_faster_by"] / r["lit_jit_faster_by"] for name, r in results.items()}
    names = sorted(speeds, key=speeds.get)
    labels = [name.replace("-method", "'s method (re-created)") for name in names]
    figure = Figure(figsize=(7, 0.3 * len(names) + 1.3), layout="constrained")
    work = report["workload"]
    title = f"{Path(work['model']).name} on {work['data']}, {work['precision']}, {_hardware(report)}"
    figure.suptitle(title, fontsize=10)
    axes = figure.subplots()
    bars = axes.barh(labels, [speeds[name] for name in names], color=[_colour(name) for name in names])
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.set_xlabel(f"speed over {reference}")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def callback_chart(report: dict, path: Path) -> None:
    _speeds_chart(report, report["models"], "Training speed", path)


def fit_chart(report: dict, path: Path) -> None:
    _speeds_chart(report, report["projects"], "The whole fit, from empty caches,", path)


def _speeds_chart(report: dict, results: dict, title: str, path: Path) -> None:
    """A contender that failed has no bar."""
    from matplotlib.figure import Figure

    rows = {
        row: {name: each.get("speedup", math.nan) for name, each in found.items()} for row, found in results.items()
    }
    rows["geo. mean"] = report["geometric_means"]
    names = [name for name in report["geometric_means"] if name != "eager"]
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / max(len(names), 1)
    for number, name in enumerate(names):
        places = [place + (number + 0.5) * width - 0.4 for place in range(len(rows))]
        bars = axes.bar(
            places, [row[name] for row in rows.values()], width, label=name, color=_CALLBACK_COLOURS.get(name)
        )
        axes.bar_label(bars, fmt="%.2f", fontsize=6, rotation=90, padding=2)
    axes.set_title(f"{title} on {_hardware(report)}", fontsize=10)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), list(rows), fontsize=8)
    axes.set_ylabel("speed over eager")
    axes.margins(x=0.01, y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=max(len(names), 1), frameon=False)
    figure.savefig(path, dpi=100)


def _hardware(report: dict) -> str:
    machine = report["environment"]
    return machine["gpu"] or f"{machine['threads']} threads of {machine['cpu']}"


def _colour(name: str) -> str:
    if name == "lit_jit":
        return "#1f6fb2"
    return "#8fb8dc" if "jit" in name.lower() else "#999999"
