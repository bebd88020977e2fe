"""JSON and JSON Lines, whichever the file turns out to be. Numbers stay as they were typed."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from lit_jit.data.corrections import Correction
from lit_jit.data.diagnostics.notices import listed
from lit_jit.data.errors import DataError, too_deep
from lit_jit.data.sources.base import Number, PlacedRow, ReadOptions, Row, Value, column_key
from lit_jit.data.sources.text import open_lines

_WRAPPERS = ("data", "rows", "examples", "items", "records", "train")
_SPACE = re.compile(r"[\s\ufeff]*")


class _RepeatedKey(ValueError):
    pass


def _object(pairs: list[tuple[str, Value]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        raise _RepeatedKey(next(key for key, count in counts.items() if count > 1))
    return result


# NaN is how Python and pandas write a missing value. strict=False admits line breaks typed inside a string.
_DECODER = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def parse_cell(text: str, where: str) -> Value:
    """A list or an object that a spreadsheet keeps in one cell."""
    value, end = _decode(text, _skip(text, 0), where, None)
    if _skip(text, end) < len(text):
        raise DataError(f"{where}: text follows the JSON in a cell. Remove it.")
    return value


def read_json(path: Path, options: ReadOptions) -> Iterator[PlacedRow]:
    values = _values(path, options)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and (rows := _wrapped(first[0][0], path, options)):
        first = [(row, f"{path}, row {number}") for number, row in enumerate(rows, 1)]
    for value, where in itertools.chain(first, values):
        if not isinstance(value, dict):
            raise DataError(f'{where}: a row must be an object with named fields, such as {{"prompt": ...}}.')
        yield value, where


def _wrapped(value: Value, path: Path, options: ReadOptions) -> list[Value] | None:
    """The rows of a file that is one object around them, such as {"data": [...]}."""
    if not isinstance(value, dict) or _wanted(_without_text(value), options):  # a wrapper's `text` is its title
        return None
    lists = {key: rows for key, rows in value.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)}
    if len(lists) != 1:
        return None
    ((key, rows),) = lists.items()
    first = rows[0]
    assert isinstance(first, dict)
    # Objects with a `text` are as often a row's answers or turns.
    is_plausible = column_key(key) in _WRAPPERS or _wanted(_without_text(first), options)
    if not is_plausible or not _wanted(first, options):
        return None
    Correction.WRAPPED_ROWS.note(_wanted(value, options))
    if others := [repr(name) for name in value if name != key and name != "version"]:
        options.notices.remark(f"{path}: the rows are those under {key!r}. Not used: {listed(others)}.")
    return rows


def _without_text(row: Row) -> Row:
    return {name: cell for name, cell in row.items() if column_key(name) != "text"}


def _wanted(row: Row, options: ReadOptions) -> bool:
    return options.is_header([column_key(name) for name in row])


def _values(path: Path, options: ReadOptions) -> Iterator[tuple[Value, str]]:
    with open_lines(path, options) as stream:
        for number, line in enumerate(stream, 1):
            start = _skip(line, 0)
            if start == len(line):
                continue
            try:
                # One object a line streams. Anything else is a document, parsed as a whole.
                value, end = _DECODER.raw_decode(line, start) if line[start] == "{" else (None, 0)
            except (ValueError, RecursionError):
                end = 0
            if not end or _skip(line, end) < len(line):
                yield from _document(line + stream.read(), str(path), number)
                return
            del line  # it may be the whole file
            yield value, f"{path}, line {number}"


def _document(text: str, name: str, first_line: int) -> Iterator[tuple[Value, str]]:
    """Objects in a row or in an array, one at a time."""
    position = _skip(text, 0)
    number = 0
    line = first_line
    counted_up_to = 0
    in_array = False
    while position < len(text):
        if text[position] == ("]" if in_array else "["):
            in_array = not in_array
            position = _skip(text, position + 1)
            continue
        number += 1
        line += text.count("\n", counted_up_to, position)
        counted_up_to = position
        value, position = _decode(text, position, name, first_line)
        yield value, f"{name}, row {number} (line {line})"
        position = _skip(text, position)
        if text.startswith(",", position):
            position = _skip(text, position + 1)
    if in_array:
        raise DataError(
            f"{name} ends inside its array, after row {number}. It was cut short; fetch or export it again."
        )


def _skip(text: str, position: int) -> int:
    return _SPACE.match(text, position).end()  # type: ignore[union-attr]


def _decode(text: str, position: int, name: str, first_line: int | None) -> tuple[Value, int]:
    def place(at: int) -> str:
        return name if first_line is None else f"{name}, line {first_line + text.count(chr(10), 0, at)}"

    try:
        return _DECODER.raw_decode(text, position)
    except RecursionError:
        raise too_deep(place(position)) from None
    except _RepeatedKey as error:
        raise DataError(
            f"{place(position)}: the key {error.args[0]!r} appears twice in one object. Keep one."
        ) from None
    except json.JSONDecodeError as error:
        raise DataError(
            f"{place(position)}: not valid JSON ({error.msg.removesuffix(' at')} at "
            f"{place(error.pos).rpartition(', ')[2]}, column {error.colno}). Mend it, or export the file again."
        ) from None
