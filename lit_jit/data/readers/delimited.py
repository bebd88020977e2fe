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
            head.extend(itertools.islice(_lines(file, separator, 0), HEADER_SEARCH))
        quality, index = find_header(head, reading)
        candidates.append((quality, separator, index))
    _, separator, start = max(candidates, key=lambda candidate: candidate[0])
    plain = separator == "\t" and _has_plain_quotes(file, start, reading)
    quoting = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    yield from table_rows(_lines(file, separator, start, strict=True, quoting=quoting), ragged=False)


def _has_plain_quotes(file: TextFile, start: int, reading: Reading) -> bool:
    """TSV is either quoted like CSV, or has quotes as plain characters. Text after a closing quote means the second,
    unless most cells that open with a quote end with one too."""
    try:
        for _ in _lines(file, "\t", start, strict=True):
            pass
    except DataError as error:
        lines = _lines(file, "\t", start, quoting=csv.QUOTE_NONE)
        closed = [cell.endswith('"') for cells, _ in lines for cell in cells if cell.startswith('"')]
        if "expected after" in str(error) and 2 * sum(closed) <= len(closed):
            reading.notices.add(f"{file.path} is not quoted like CSV, so its quotes were read as plain characters.")
            return True
    return False


def _lines(file: TextFile, separator: str, start: int, **dialect: Any) -> Iterator[Line]:
    """From row `start` on. What comes before it is a title, which may be quoted in any way."""
    with file.open() as stream:
        titles, reader = csv.reader(stream, delimiter=separator), csv.reader(stream, delimiter=separator, **dialect)
        for _ in itertools.islice(titles, start):
            pass
        for number in itertools.count(start + 1):
            line = titles.line_num + reader.line_num + 1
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
