"""Plain text, with loss on every token that has one before it."""

from collections.abc import Collection, Iterator

from typing_extensions import override

from lit_jit.data.encoding.tokens import Encoder, Tokens
from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells


class Text(Layout):
    name = "text"
    columns = "text"
    is_flat = False

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return "text" in keys

    @override
    def read(self, cells: Cells) -> Example:
        text = cells.text("text")
        return Example("", text, group=text)

    @override
    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        for example, (ids, _) in zip(examples, encoder.encode_pairs(examples), strict=True):
            asked = encoder.keep_end(ids[:-1] or ids, encoder.max_length - 1) if encoder.scoring else []
            for piece, first_target in _pieces(example, ids, encoder):
                yield Tokens(piece, [(first_target, len(piece))], example, asked)


def _pieces(example: Example, ids: list[int], encoder: Encoder) -> Iterator[tuple[list[int], int]]:
    """Plain text is all answer, so a long one is split. Each piece repeats one token to predict its first from."""
    if len(ids) <= encoder.max_length:
        yield ids, 1
        return
    encoder.note_shortened(f"Split into pieces of {encoder.max_length} tokens, which cannot see each other", example)
    bos = [] if encoder.vocabulary.bos is None else [encoder.vocabulary.bos]
    stride = encoder.max_length - 1 - len(bos)
    for start in range(0, len(ids) - 1, stride):
        opening = bos if start else []
        yield opening + ids[start : start + stride + 1], len(opening) + 1
