"""Excel workbooks. A number or a date reads as the sheet shows it."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import PlacedRow, ReadOptions
from lit_jit.data.sources.table import HEADER_SEARCH, Line, find_header, note_titles, table_rows

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet.worksheet import Worksheet

_CellValue = str | bool | int | float | datetime.date | datetime.time | datetime.timedelta

_FORMAT = re.compile(r"(?P<before>[$€£]?)(?P<whole>[#,]*0+)(?:\.(?P<places>0+))?(?P<after>%?| ?[$€£])")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3}[0-9]+:[A-Z]{1,3}[0-9]+)""")
_MOST_MERGED_CELLS = 100_000  # beyond those that lie among data


def read_xlsx(path: Path, options: ReadOptions) -> Iterator[PlacedRow]:
    sheets = _sheets_as_xml(path)
    _check_merged(sheets, path)
    has_formulas = any(re.search(rb"[<:]f[ >]", xml) for xml in sheets)
    del sheets
    book = _load(path, data_only=True)
    # Only the second view tells a formula that was never calculated from an empty cell.
    formulas = _load(path, data_only=False) if has_formulas else None
    tables = []
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible":
            lines = _lines(sheet, formulas and formulas[sheet.title], f"{path}, sheet {sheet.title!r}")
            quality, start = find_header(lines[:HEADER_SEARCH], options)
            tables.append((quality, sheet, lines, start))
    wanted = [repr(sheet.title) for (has_columns, _), sheet, _, _ in tables if has_columns]
    if len(wanted) > 1:
        raise DataError(
            f"{path}: the sheets {' and '.join(wanted)} all hold examples. Keep one a file, or hide the rest."
        )
    if tables:
        _, sheet, lines, start = max(tables, key=lambda table: table[0])
        note_titles(lines, start, options)
        _note_formats(sheet, path, options)
        yield from table_rows(lines[start:], ragged=True)


def _load(path: Path, data_only: bool) -> "Workbook":
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            return openpyxl.load_workbook(path, data_only=data_only)
    except Exception as error:  # zip, XML and schema errors share no base class
        raise _unreadable(path, error) from None


def _sheets_as_xml(path: Path) -> list[bytes]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [archive.read(name) for name in archive.namelist() if "worksheets/" in name]
    except Exception as error:  # zipfile raises half a dozen types for damaged input
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> DataError:
    return DataError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx, with no password.")


def _check_merged(sheets: list[bytes], path: Path) -> None:
    """openpyxl makes an object for each merged cell, so a whole merged column would take minutes."""
    for xml in sheets:
        ranges = [found.decode() for found in _MERGED.findall(xml)]
        if sum(map(_area, ranges)) > _MOST_MERGED_CELLS + 4 * len(re.findall(rb"[<:]c[ >]", xml)):
            raise DataError(
                f"{path}: the merged cells {max(ranges, key=_area)} reach far beyond the data. "
                "Unmerge them, or merge only the rows that hold data."
            )


def _area(cells: str) -> int:
    from openpyxl.utils.cell import range_boundaries

    left, top, right, bottom = range_boundaries(cells)
    return (right - left + 1) * (bottom - top + 1)


def _note_formats(sheet: "Worksheet", path: Path, options: ReadOptions) -> None:
    noted = set()
    for cell in sheet._cells.values():  # noqa: SLF001
        is_number = type(cell.value) in (int, float)
        if is_number and cell.number_format not in noted and not _is_applied(cell.value, cell.number_format):
            noted.add(cell.number_format)
            options.notices.add(
                f"{path}, cell {cell.coordinate}: the number format {cell.number_format!r} is not applied, so the "
                f"cell reads {_formatted(cell.value, cell.number_format)!r}. To keep what it shows, store it as text."
            )


def _is_applied(value: float, number_format: str) -> bool:
    if number_format.lower() in ("general", "@"):
        return True
    sections = number_format.split(";")
    has_own_section = (value < 0 and len(sections) > 1 and "-" not in sections[1]) or (value == 0 and len(sections) > 2)
    has_longer_currency = re.search(r"\[\$[^]-]{2}", sections[0])
    return bool(_format_parts(value, number_format)) and not has_own_section and not has_longer_currency


def _lines(sheet: "Worksheet", formulas: "Worksheet | None", place: str) -> list[Line]:
    # Only cells that exist: iter_rows would create every one up to a stray format in row 1,000,000.
    texts = {}
    for (row, column), cell in sheet._cells.items():  # noqa: SLF001
        is_empty = cell.value is None and cell.data_type == "n"
        uncalculated = is_empty and formulas and formulas.cell(row, column).data_type == "f"
        if uncalculated or cell.data_type == "e":
            problem = "a formula that was never calculated" if uncalculated else f"the error {cell.value}"
            raise DataError(f"{place}, cell {cell.coordinate}: {problem}. Open the workbook, mend the cell and save.")
        if cell.value is not None:
            texts[row, column] = _shown(cell.value, cell.number_format)
    for merged in sheet.merged_cells.ranges:  # a passage merged down across its questions belongs to each
        for row in range(merged.min_row + 1, merged.max_row + 1):
            texts[row, merged.min_col] = texts.get((merged.min_row, merged.min_col), "")
    columns = sorted({column for _, column in texts})
    rows = sorted({row for row, _ in texts})
    return [([texts.get((row, column), "") for column in columns], f"{place}, row {row}") for row in rows]


def _shown(value: _CellValue, number_format: str) -> str:
    if isinstance(value, str):  # Excel spells control characters _x000D_
        return re.sub(r"_x(00[01][0-9A-F])_", lambda match: chr(int(match[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in number_format.lower():
        return value.date().isoformat()
    if not isinstance(value, int | float):
        return str(value)
    return _formatted(value, number_format)


def _format_parts(value: float, number_format: str) -> re.Match[str] | None:
    # The part for positive numbers, without its spacing and quotes, and with a currency's sign in place of its code.
    section = re.sub(r'_.|\*.|[\\"]|\[\$(.)[^]]*\]', lambda match: match[1] or "", number_format.partition(";")[0])
    return _FORMAT.fullmatch(section) if abs(value) < 1e15 else None


def _formatted(value: float, number_format: str) -> str:
    parts = _format_parts(value, number_format)
    if not parts:
        return str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel keeps 15 digits
    places = len(parts["places"] or "")
    is_percent = parts["after"] == "%" and not re.search(r'["\\]%', number_format)  # quoted, it is only a sign
    number = Decimal(f"{abs(value):.15g}") * (100 if is_percent else 1)
    number = number.scaleb(places).to_integral_value(ROUND_HALF_UP).scaleb(-places)
    width = parts["whole"].count("0") + (places + 1 if places else 0)
    grouping = "," if "," in parts["whole"] else ""
    sign = "-" if value < 0 else ""
    return f"{sign}{parts['before']}{number:0{width}{grouping}.{places}f}{parts['after']}"
