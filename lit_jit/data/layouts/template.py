"""Templates over columns. `{name}` is a cell and `{{` a brace; there is nothing else, so none can run code."""

import re

from lit_jit.data.errors import DataError
from lit_jit.data.layouts.cells import Cells
from lit_jit.data.sources.base import column_key

_PART = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = []
        for match in _PART.finditer(text):
            is_blank = match[1] is not None and not match[1].strip()
            if match[0] in ("{", "}") or is_blank:
                raise DataError(
                    f"The template {text!r} has a stray brace. Write {{column}}, or double a literal brace."
                )
            if match[1] is not None:
                self.columns.append(column_key(match[1]))

    def with_one_column(self, name: str) -> str:
        """Its text with this column in place of each."""
        return _PART.sub(lambda match: match[0] if match[1] is None else f"{{{name}}}", self.text)

    def render(self, cells: Cells) -> str:
        columns = iter(self.columns)

        def fill(match: re.Match[str]) -> str:
            is_doubled_brace = match[1] is None
            return match[0][0] if is_doubled_brace else cells.text(next(columns))

        return _PART.sub(fill, self.text)
