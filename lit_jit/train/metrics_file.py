"""`metrics.csv`, which survives a kill and goes on after a resume, and its plot."""

import csv
import io
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from typing_extensions import override

from lit_jit.train.files import atomic

Table = dict[int, dict[str, str]]  # by step


class MetricsFile(Logger):
    """Lightning's CSVLogger deletes the file that it finds. This appends as it goes, and tidies to one row a step."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._columns: list[str] = []

    @property
    @override
    def name(self) -> str:
        return ""

    @property
    @override
    def version(self) -> str:
        return ""

    @property
    @override
    def save_dir(self) -> str:
        return str(self.folder)

    @property
    @override
    def log_dir(self) -> str:
        return str(self.folder)

    @override
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.json has them."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        row = {name: f"{float(value):.8g}" for name, value in metrics.items()} | {"step": str(step or 0)}
        if row.keys() - self._columns:
            table = read_metrics(self.folder)
            table.setdefault(step or 0, {}).update(row)
            self._write(table)
        else:
            with (self.folder / "metrics.csv").open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)

    @override
    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._columns and status == "success":
            self._write(read_metrics(self.folder))

    @rank_zero_only
    def keep_before(self, step: int) -> None:
        """Forget the steps that are about to be run again."""
        if table := read_metrics(self.folder):
            self._write({at: row for at, row in table.items() if at < step})

    def _write(self, table: Table) -> None:
        self._columns = list(dict.fromkeys(["step", *(name for row in table.values() for name in row)]))
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns)
        writer.writeheader()
        writer.writerows(table[step] for step in sorted(table))
        with atomic(self.folder / "metrics.csv") as file:
            file.write(text.getvalue().encode())


def read_metrics(folder: Path) -> Table:
    path, table = folder / "metrics.csv", Table()
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])):  # a kill can leave half a line
        if (row.get("step") or "").isdecimal():
            table.setdefault(int(row["step"]), {}).update(
                {name: value for name, value in row.items() if name and value}
            )
    return table


def plot_curves(folder: Path) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would choose a global backend

    panels: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for step, row in sorted(read_metrics(folder).items()):
        for name, value in row.items():
            if name not in ("step", "epoch", "val_examples") and not name.startswith("jit/"):
                panel = "loss" if name.endswith("loss") else name
                panels.setdefault(panel, {}).setdefault(name, []).append((step, float(value)))
    if not panels:
        return
    rows = -(-len(panels) // 3)
    figure = Figure(figsize=(12, 2.8 * rows), layout="constrained")
    for index, title in enumerate(sorted(panels, key=lambda title: title != "loss"), 1):
        axes = figure.add_subplot(rows, 3, index, title=title.replace("_", " "), xlabel="step")
        for name, points in panels[title].items():
            axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 12 else None, label=name)
        if len(panels[title]) > 1:
            axes.legend()
    with atomic(folder / "curves.png") as file:
        figure.savefig(file, format="png", dpi=90)
