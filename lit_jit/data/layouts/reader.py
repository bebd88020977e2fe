"""Recognises a split's layout from its columns, and reads its examples."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NoReturn

from lit_jit.data.errors import MAX_EXAMPLE_CHARS, DataError, too_large
from lit_jit.data.example import Example
from lit_jit.data.layouts import LAYOUTS
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells, Escape, check_limits
from lit_jit.data.layouts.prompt import Templated
from lit_jit.data.layouts.squad import Squad, flattened
from lit_jit.data.layouts.template import Template
from lit_jit.data.notices import Notices
from lit_jit.data.sources.base import ReadOptions
from lit_jit.data.sources.split import Split


def _unescaped(text: str, where: str) -> str:
    return text


@dataclass(frozen=True)
class ExampleReader:
    """Its fields are plain values, because they are part of the token cache's key."""

    prompt: str | None = None
    completion: str | None = None
    weight_column: str | None = None
    encoding: str | None = None
    squad_only: bool = False
    labelled: bool = True

    def __post_init__(self) -> None:
        if not self.squad_only and (self.prompt is None) != (self.completion is None):
            raise DataError(
                "prompt and completion go together. Give both templates, such as '{question}\\n' and '{answer}'."
            )
        self._candidates()  # a faulty template stops here

    def read(self, split: Split, notices: Notices, escape: Escape | None = None) -> Iterator[tuple[Layout, Example]]:
        """The split's first row decides the layout of all."""
        candidates = self._candidates()

        def is_header(keys: Collection[str]) -> bool:
            return any(candidate.takes(keys) for candidate in candidates)

        layout = None
        count = 0
        for row, where in split.rows(ReadOptions(is_header, self.encoding, notices)):
            check_limits(row, where)
            for cells in flattened(Cells(row, where, escape or _unescaped, notices)):
                layout = layout or self._choose(candidates, cells)
                yield layout, self._example(layout, cells, count)
                count += 1
        if not count:
            raise DataError(f"{split.name} is empty: it holds no examples. Add rows, or point to other data.")

    def _candidates(self) -> list[Layout]:
        prompt = None if self.prompt is None else Template(self.prompt)
        completion = None if self.completion is None else Template(self.completion)
        kinds = LAYOUTS
        if self.squad_only:
            kinds = [Squad]
        elif prompt:
            kinds = [Templated]
        return [kind(self.labelled, prompt, completion) for kind in kinds]

    def _example(self, layout: Layout, cells: Cells, number: int) -> Example:
        example = layout.read(cells)
        if example.characters > MAX_EXAMPLE_CHARS:
            raise too_large(cells.where)
        example.id = str(cells.values["id"] if cells.has("id") else number)
        example.where = cells.where
        example.weight = cells.weight(self.weight_column if self.labelled else None)
        return example

    def _choose(self, candidates: list[Layout], cells: Cells) -> Layout:
        for candidate in candidates:
            if candidate.takes(cells.values.keys()):
                return candidate
        self._refuse(candidates, cells)

    def _refuse(self, candidates: list[Layout], cells: Cells) -> NoReturn:
        names = ", ".join(repr(str(name)[:40]) for name in cells.names[:30])
        found = f"{cells.where}: the columns are {names}"
        if isinstance(candidates[0], Templated):
            missing = next(key for key in candidates[0].needed_keys if key not in cells.values)
            raise DataError(
                f"{found}, so the template's {{{missing}}} is missing. A template takes plain column names."
            )
        if self.squad_only:
            missing = next((key for key in ("context", "question") if key not in cells.values), "answer")
            raise DataError(
                f"{found}, so {missing!r} is missing. SQuAD needs context, question, and answer or answers. "
                "Rename the columns, or use recipes.sft with templates."
            )
        known = ", ".join(candidate.columns for candidate in candidates)
        raise DataError(
            f"{found}, which is no known layout: {known}. "
            "Rename the columns, or give templates such as --prompt '{question}\\n' --completion '{answer}'."
        )
