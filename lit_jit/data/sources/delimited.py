"""CSV and TSV, with whichever separator gives the wanted header."""

import csv
import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lit_jit.data.errors import MAX_EXAMPLE_CHARS, DataError, too_large
from lit_jit.data.sources.base import PlacedRow, ReadOptions
from lit_jit.data.sources.table import HEADER_SEARCH, Line, find_header, note_titles, table_rows
from lit_jit.data.sources.text import TextFile, text_file


def read_delimited(path: Path, options: ReadOptions) -> Iterator[PlacedRow]:
    file = text_file(path, options)
    usual = "," if ".csv" in path.name.lower() else "\t"
    candidates = []
    for separator in dict.fromkeys([usual, ",", ";", "\t", "|"]):
        head: list[Line] = []
        with suppress(DataError):  # the full read reports it, if this is the separator
            head.extend(itertools.islice(_lines(file, separator, 0), HEADER_SEARCH))
        quality, index = find_header(head, options)
        candidates.append((quality, separator, index, head))
    _, separator, start, head = max(candidates, key=lambda candidate: candidate[0])
    note_titles(head, start, options)
    plain = separator == "\t" and _has_plain_quotes(file, start, options)
    lines = _lines(file, separator, start, strict=True, plain_quotes=plain)
    yield from table_rows(_noting_merged(lines, separator, options), ragged=False)


def _noting_merged(lines: Iterator[Line], separator: str, options: ReadOptions) -> Iterator[Line]:
    """Two stray quotes make one cell of all that lies between them. Then each of its lines has a whole row's cells."""
    fewest_lines = 2 if separator == "\t" else 3  # two lines of prose often have a comma each
    for cells, where in lines:
        physical = separator.join(cells).split("\n")
        may_be_rows = len(cells) > 1 and len(physical) >= fewest_lines
        if may_be_rows and all(line.count(separator) == len(cells) - 1 for line in physical):
            options.notices.add(
                "A quoted cell spans lines that each look like a whole row, and was read as one cell. "
                'If its quotes are plain characters, quote those cells and write each quote as ""',
                where,
            )
        yield cells, where


def _has_plain_quotes(file: TextFile, start: int, options: ReadOptions) -> bool:
    """TSV is either quoted like CSV, or has quotes as plain characters. Text after a closing quote means the second,
    unless most cells that open with a quote end with one too."""
    try:
        for _ in _lines(file, "\t", start, strict=True):
            pass
    except DataError as error:
        lines = _lines(file, "\t", start, plain_quotes=True)
        closed = [cell.endswith('"') for cells, _ in lines for cell in cells if cell.startswith('"')]
        if "expected after" in str(error) and 2 * sum(closed) <= len(closed):
            options.notices.add(f"{file.path} is not quoted like CSV, so its quotes were read as plain characters.")
            return True
    return False


def _lines(
    file: TextFile, separator: str, start: int, strict: bool = False, plain_quotes: bool = False
) -> Iterator[Line]:
    """From row `start` on. What comes before it is a title, which may be quoted in any way."""
    with file.open() as stream:
        titles = csv.reader(stream, delimiter=separator)
        reader = csv.reader(
            stream, delimiter=separator, strict=strict, quoting=csv.QUOTE_NONE if plain_quotes else csv.QUOTE_MINIMAL
        )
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
