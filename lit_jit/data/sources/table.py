"""Turns lines of cells into rows: finds the header, skips what is blank and refuses what does not line up."""

from collections import Counter
from collections.abc import Iterable, Iterator

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import PlacedRow, ReadOptions, column_key

Line = tuple[list[str], str]  # cells, and their place

HEADER_SEARCH = 30  # lines
# Their cells hold JSON lists. Anywhere else such a word is a title.
_LIST_COLUMNS = ("conversation", "conversations", "input_ids")
_USUAL_COLUMNS = {"category", "date", "id", "index", "label", "meta", "source", "title", "url"}


def find_header(lines: list[Line], options: ReadOptions) -> tuple[tuple[bool, int], int]:
    """How good the best header is, and its index. Failing the wanted columns, the widest line serves the message."""
    keys = [[column_key(cell) for cell in _filled(line)] for line in lines]
    has_lists = any(cell.lstrip().startswith("[") for cells, _ in lines for cell in cells)
    if not has_lists and any(options.is_header([name]) for name in _LIST_COLUMNS):
        keys = [["title" if key in _LIST_COLUMNS else key for key in line] for line in keys]
    is_header = [options.is_header(line) and not _is_a_cell(keys, index, options) for index, line in enumerate(keys)]
    if not lines:
        return (False, 0), 0
    # A title may pass for a header of one column; otherwise the first line with the wanted columns is it.
    ranks = [(is_header[index], len(line) > 1, len(line) > 0) for index, line in enumerate(keys)]
    index = ranks.index(max(ranks))
    return (is_header[index], len(keys[index])), index


def _is_a_cell(keys: list[list[str]], index: int, options: ReadOptions) -> bool:
    """One word, such as "text", makes no header in the middle of a table."""
    own = keys[index]
    before = [line for line in keys[:index] if line]
    others = [key for key in own if not options.is_header([key])]
    if not before or len(others) == len(own) or options.is_header(others):
        return False
    if len(own) == 1:  # a title is one line, or has more than a word
        return index > 1 and all(len(line) == 1 and line[0].isalpha() for line in keys[index - 2 : index])
    has_a_title = any(key[:1].isdigit() or key.endswith(":") for key in before[0])
    is_usual = not _USUAL_COLUMNS.isdisjoint(others) or (has_a_title and len(before) == 1)
    continues_a_table = bool(keys[index - 1]) and max(map(len, before)) >= len(own) and not is_usual
    is_alone_in_width = not any(len(line) == len(own) for line in keys[index + 1 :])
    return continues_a_table or (is_alone_in_width and any(map(options.is_header, before)))


def note_titles(lines: list[Line], header: int, options: ReadOptions) -> None:
    """Says what was skipped above the header. It is a warning where that looks like rows."""
    skipped = [line for line in lines[:header] if _filled(line)]
    if not skipped:
        return
    options.notices.has_skipped_lines = True
    text = f"{lines[header][1]} is the header, and the {len(skipped)} line(s) above it were skipped."
    if sum(len(_filled(line)) >= len(_filled(lines[header])) for line in skipped) > 1:
        options.notices.add(f"{text} If they are data, name the first line's columns in the templates, or rename them.")
    else:
        options.notices.remark(text)


def _filled(line: Line) -> list[str]:
    return [cell for cell in line[0] if cell.strip()]


def table_rows(lines: Iterable[Line], ragged: bool) -> Iterator[PlacedRow]:
    """`lines` starts at the header. With `ragged`, as in a sheet, cells that are missing at the end are empty."""
    lines = iter(lines)
    header, place = next(lines, ([], ""))
    named = {index: name for index, name in enumerate(header) if name.strip()}
    keys = [column_key(name) for name in named.values()]
    if repeated := [key for key, count in Counter(keys).items() if count > 1]:
        raise DataError(f"{place}: two columns are called {repeated[0]!r}. Rename or remove one.")
    width = max(named, default=-1) + 1
    for cells, where in lines:
        if not any(cell.strip() for cell in cells):
            continue
        has_extra_cells = not ragged and any(cell.strip() for cell in cells[width:])
        if has_extra_cells or len(cells) < width:
            raise DataError(
                f"{where}: {len(cells)} cell(s), but the header has {width} ({', '.join(named.values())}). "
                "Put quotes around a cell that holds the separator or a line break, and remove lines that are not data."
            )
        if len(keys) > 1 and cells[:width] == header[:width]:
            raise DataError(f"{where}: the header is repeated, as when files are joined. Remove that line.")
        yield {name: cells[index] for index, name in named.items()}, where
