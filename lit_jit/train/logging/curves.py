"""`curves.png`, the plot of `metrics.csv`."""

import math
from pathlib import Path

from lit_jit.atomic import atomic_path
from lit_jit.train.logging.metrics_file import read_metrics

_COLUMNS = 5
_LOSS_HEIGHT = 5.0  # inches
_SMALL_HEIGHT = 1.7
_NOT_PLOTTED = ("step", "epoch", "val_examples")
_FEW_POINTS = 12

_Curves = dict[str, list[tuple[int, float]]]  # points by name


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would choose a global backend

    panels = _panels(folder)
    if not panels:
        return
    loss_first = sorted(panels, key=lambda title: title != "loss")
    small_rows = math.ceil((len(panels) - 1) / _COLUMNS)
    heights = [max(_LOSS_HEIGHT, small_rows * _SMALL_HEIGHT), *[_SMALL_HEIGHT] * small_rows]
    figure = Figure(figsize=(12, sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), _COLUMNS, height_ratios=heights)
    for number, title in enumerate(loss_first):
        place = grid[_COLUMNS + number - 1] if number else grid[0, :]
        axes = figure.add_subplot(place, title=title.replace("_", " "), xlabel=None if number else "step")
        for name, points in panels[title].items():
            steps, values = zip(*points, strict=True)
            axes.plot(steps, values, marker="o" if len(points) < _FEW_POINTS else None, label=name)
        if len(panels[title]) > 1:
            axes.legend()
    with atomic_path(folder / "curves.png") as path:
        figure.savefig(path, format="png", dpi=90)


def _panels(folder: Path) -> dict[str, _Curves]:
    """All losses share one panel."""
    panels: dict[str, _Curves] = {}
    for step, row in sorted(read_metrics(folder).items()):
        for name, value in row.items():
            if name not in _NOT_PLOTTED and not name.startswith("jit/") and _is_number(value):
                curves = panels.setdefault("loss" if name.partition("/")[0].endswith("loss") else name, {})
                curves.setdefault(name, []).append((step, float(value)))
    return panels


def _is_number(cell: str) -> bool:
    """A user may have added notes in a spreadsheet."""
    try:
        float(cell)
    except ValueError:
        return False
    return True
