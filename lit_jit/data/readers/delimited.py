"""CSV and TSV, with whichever separator gives the wanted header."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lit_jit.data.errors import MAX_EXAMPLE_CHARS, DataError, too_large
from lit_jit.data.readers.base import Located, Reading
from lit_jit.data.readers.table import HEADER_SEARCH, Line, find_header, table_rows
from lit_jit.data.readers.text import TextFile, text_file


def read_delimited(path: Path, reading: Reading) -> Iterator[Located]:
    file = text_file(path, reading)
    usual = "," if ".csv" in path.name.lower() else "\t"
    candidates = []
    for separator in dict.fromkeys([usual, ",", ";", "\t", "|"]):
        head: list[Line] = []
        with suppress(DataError):  # the full read reports it, if this is the separator
            head.extend(itertools.islice(_lines(file, separator, strict=False), HEADER_SEARCH))
        quality, index = find_header(head, reading)
        candidates.append((quality, separator, index))
    _, separator, start = max(candidates, key=lambda candidate: candidate[0])
    dialect: dict[str, Any] = {"strict": True}
    if separator == "\t" and not _is_quoted(file, start):
        dialect["quoting"] = csv.QUOTE_NONE
    yield from table_rows(itertools.islice(_lines(file, separator, **dialect), start, None), ragged=False)


def _is_quoted(file: TextFile, start: int) -> bool:
    """TSV comes in two forms: quoted like CSV, or with quotes as plain characters. Broken quoting means the second."""
    try:
        for _ in _lines(file, "\t", strict=True):
            pass
    except DataError:
        plain = [cells for cells, _ in itertools.islice(_lines(file, "\t", quoting=csv.QUOTE_NONE), start, None)]
        # A file that ends inside its last cell's quotes was cut short, and is not of the plain form.
        opened = [cell for cells in plain for cell in cells if cell.startswith('"')]
        return all(cell.endswith('"') and len(cell) > 1 for cell in opened[:-1]) and _cut_short(plain, opened)
    return True


def _cut_short(plain: list[list[str]], opened: list[str]) -> bool:
    last = next((cells[-1] for cells in reversed(plain) if cells), "")
    return not opened or (opened[-1] is last and last.count('"') % 2 == 1)


def _lines(file: TextFile, separator: str, **dialect: Any) -> Iterator[Line]:
    with file.open() as stream:
        reader = csv.reader(stream, delimiter=separator, **dialect)
        for number in itertools.count(1):
            line = reader.line_num + 1
            where = f"{file.path}, row {number}" + (f" (line {line})" if line != number else "")
            limit = csv.field_size_limit(MAX_EXAMPLE_CHARS)  # a global setting, so it is ours for one row only
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if "field limit" in str(error):
                    raise too_large(where) from None
                raise DataError(
                    f'{where}: broken quoting ({error}). Close the quote, and write a quote inside a cell as "".'
                ) from None
            finally:
                csv.field_size_limit(limit)
            if cells is None:
                return
            yield cells, where
