"""Turns lines of cells into rows: finds the header, skips what is blank and refuses what does not line up."""

from collections.abc import Iterable, Iterator

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import PlacedRow, ReadOptions, column_key

Line = tuple[list[str], str]  # cells, and their place

HEADER_SEARCH = 30  # lines


def find_header(lines: list[Line], options: ReadOptions) -> tuple[tuple[bool, int], int]:
    """How good the best header is, and its index. Failing the wanted columns, the widest line serves the message."""

    def quality(index: int) -> tuple[bool, int]:
        keys = [column_key(cell) for cell in lines[index][0] if cell.strip()]
        return options.is_header(keys), len(keys)

    if not lines:
        return (False, 0), 0
    # A title may pass for a header of one column; otherwise the first line with the wanted columns is it.
    ranks = [(is_header, columns > 1, columns > 0) for is_header, columns in map(quality, range(len(lines)))]
    index = ranks.index(max(ranks))
    return quality(index), index


def table_rows(lines: Iterable[Line], ragged: bool) -> Iterator[PlacedRow]:
    """`lines` starts at the header. With `ragged`, as in a sheet, cells that are missing at the end are empty."""
    lines = iter(lines)
    header, place = next(lines, ([], ""))
    named = {index: name for index, name in enumerate(header) if name.strip()}
    keys = [column_key(name) for name in named.values()]
    if repeated := [key for key in keys if keys.count(key) > 1]:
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
