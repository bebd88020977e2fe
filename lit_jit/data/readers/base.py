"""What all readers share."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from lit_jit.data.notices import Notices

Located = tuple[dict[str, Any], str]  # a row, and its place for messages


@dataclass
class Reading:
    is_header: Callable[[Collection[str]], bool]  # whether these column keys are the ones wanted
    encoding: str | None = None
    notices: Notices = field(default_factory=Notices)


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).replace("\ufeff", "").casefold().replace("-", " ").split())
