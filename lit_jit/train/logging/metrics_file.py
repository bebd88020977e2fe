"""`metrics.csv`, which survives a kill and goes on after a resume."""

import csv
import io
import json
import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path

from bs4 import UnicodeDammit
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor
from typing_extensions import override

from lit_jit.atomic import write_text

Table = dict[int, dict[str, str]]  # by step
_STEP = re.compile(r"(\d+)(?:\.0*)?")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")


class MetricsFile(Logger):
    """Lightning's CSVLogger deletes the file that it finds. This appends as it goes, and tidies to one row a step."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self._columns: list[str] = []
        self._size = 0  # after our last write. Another means that someone else has saved the file.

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
        path = self.folder / "metrics.csv"
        if row.keys() - self._columns or not path.exists() or path.stat().st_size != self._size:
            table = read_metrics(self.folder)
            table.setdefault(step or 0, {}).update(row)
            self._write(table)
        else:
            with path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self._columns).writerow(row)
            self._size = path.stat().st_size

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
        self._size = len(text.getvalue().encode())


def read_metrics(folder: Path) -> Table:
    """Also as a spreadsheet saves it: with a BOM, semicolons, decimal commas, or no line break at the end."""
    path = folder / "metrics.csv"
    data = path.read_bytes() if path.exists() else b""
    if not data:
        return {}
    text = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"]).unicode_markup or ""
    lines = [line for line in text.removeprefix("\ufeff").splitlines() if not line.startswith("sep=")]
    separator = max(",;\t", key="".join(lines[:1]).count)
    rows = list(csv.DictReader(lines, delimiter=separator))
    if rows and None in rows[-1].values() and not text.endswith(("\n", "\r")):  # a kill can leave half a line
        rows.pop()
    table: Table = {}
    for row in rows:
        filled = {name: _with_point(value) for name, value in row.items() if name and value}
        if step := _STEP.fullmatch(filled.get("step", "")):
            table.setdefault(int(step[1]), {}).update(filled, step=step[1])
    return table


def _with_point(value: str) -> str:
    return value.replace(",", ".") if _DECIMAL_COMMA.fullmatch(value) else value
