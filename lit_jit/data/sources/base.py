"""What all readers share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from lit_jit.data.diagnostics.notices import Notices

# What a file's cell can hold. A caller's own rows may also hold NumPy's and pandas' forms of these.
Value = str | int | float | bool | None | list["Value"] | tuple["Value", ...] | dict[str, "Value"]
Row = dict[str, Value]
PlacedRow = tuple[Row, str]  # with its place, for messages


class Number(str):
    """A JSON number as it was typed. As a cell it is text; among a tool's arguments it is a number."""

    __slots__ = ()


@dataclass
class ReadOptions:
    is_header: Callable[[Collection[str]], bool]  # whether these column keys are the ones wanted
    encoding: str | None = None
    notices: Notices = field(default_factory=Notices)
    streams: bool = False  # a file may be larger than memory


def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    words = str(name).replace("\ufeff", "").casefold().replace("-", " ").split()
    return "_".join(words)
