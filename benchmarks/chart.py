"""The benchmarks' charts."""

from pathlib import Path
from typing import Any

_PANELS = {"times_baseline": "as timed", "times_baseline_at_equal_matmul_rate": "at an equal matmul rate"}


def chart(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    results = {name: result for name, result in report["results"].items() if "error" not in result}
    if "baseline" in results:
        panels, unit = {key: f"times the baseline, {how}" for key, how in _PANELS.items()}, "x"
    else:
        panels, unit = {"examples_per_second": "examples per second"}, ""
    names = sorted(results, key=lambda name: results[name]["examples_per_second"])
    labels = [name.replace("-method", "'s method (re-created)") for name in names]
    figure = Figure(figsize=(9, 0.3 * len(names) + 1.3), layout="constrained")
    work, machine = report["workload"], report["environment"]
    hardware = machine["gpu"] or f"{machine['threads']} threads of {machine['cpu']}"
    figure.suptitle(f"{Path(work['model']).name} on {work['data']}, {work['precision']}, {hardware}", fontsize=10)
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (key, title) in zip(all_axes, panels.items(), strict=True):
        bars = axes.barh(labels, [results[name][key] for name in names], color=[_colour(name) for name in names])
        axes.bar_label(bars, fmt=f"%.1f{unit}" if unit else "%.2f", padding=3)
        axes.set_xlabel(title)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def callback_chart(report: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {model: {name: each["speedup"] for name, each in found.items()} for model, found in report["models"].items()}
    rows["geometric mean"] = report["geometric_means"]
    names = [name for name in report["geometric_means"] if name != "eager"]
    figure = Figure(figsize=(10, 3.5), layout="constrained")
    axes = figure.subplots()
    width = 0.8 / max(len(names), 1)
    for number, name in enumerate(names):
        places = [place + (number + 0.5) * width - 0.4 for place in range(len(rows))]
        bars = axes.bar(places, [row[name] for row in rows.values()], width, label=name)
        axes.bar_label(bars, fmt="%.2f", fontsize=6)
    machine = report["environment"]
    axes.set_title(machine["gpu"] or f"{machine['threads']} threads of {machine['cpu']}", fontsize=10)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(rows)), list(rows), fontsize=8)
    axes.set_ylabel("speed over eager")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=max(len(names), 1), frameon=False)
    figure.savefig(path, dpi=100)


def _colour(name: str) -> str:
    return {"lit_jit": "#1f6fb2", "ceiling": "#dddddd"}.get(name, "#8fb8dc" if "jit" in name.lower() else "#999999")
