"""`metrics.csv`, which survives a kill and goes on after a resume."""

import csv
import io
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from typing_extensions import override

from lit_jit.atomic import write_text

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
    def log_hyperparams(self, params: dict | Namespace, *args: object, **kwargs: object) -> None:
        """config.json has them."""

    @override
    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Tensor | float], step: int | None = None) -> None:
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
        write_text(self.folder / "metrics.csv", text.getvalue())


def read_metrics(folder: Path) -> Table:
    path = folder / "metrics.csv"
    text = path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""
    whole_lines = text[: text.rfind("\n") + 1]  # a kill can leave half a line
    table: Table = {}
    for row in csv.DictReader(io.StringIO(whole_lines)):
        if (row.get("step") or "").isdecimal():
            filled = {name: value for name, value in row.items() if name and value}
            table.setdefault(int(row["step"]), {}).update(filled)
    return table
