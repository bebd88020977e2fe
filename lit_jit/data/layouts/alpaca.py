"""Alpaca's instruction, optional input and output."""

from collections.abc import Collection

from typing_extensions import override

from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells

INSTRUCTION_HEADING = "### Instruction:\n"
INPUT_HEADING = "\n\n### Input:\n"
RESPONSE_HEADING = "\n\n### Response:\n"


class Alpaca(Layout):
    name = "prompt"
    columns = "instruction + output"

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return "instruction" in keys and self.has_label(keys, "output")

    @override
    def read(self, cells: Cells) -> Example:
        given = cells.text("input", optional=True)
        prompt = INSTRUCTION_HEADING + cells.text("instruction")
        if given.strip():
            prompt += INPUT_HEADING + given
        return Example.of_pair(prompt + RESPONSE_HEADING, self.label(cells, "output"))
