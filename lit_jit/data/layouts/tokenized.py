"""Data that is tokenized already, as transformers' Trainer takes it. Nothing is added to its ids."""

from collections.abc import Collection, Iterator

import numpy as np
from typing_extensions import override

from lit_jit.data.encoding.tokens import Encoder, Tokens
from lit_jit.data.errors import DataError
from lit_jit.data.example import Example
from lit_jit.data.layouts.base import Layout
from lit_jit.data.layouts.cells import Cells

_IGNORED = -100
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL's


class Tokenized(Layout):
    name = "tokens"
    columns = "input_ids + labels"
    is_flat = False

    @override
    def takes(self, keys: Collection[str]) -> bool:
        return "input_ids" in keys

    @override
    def read(self, cells: Cells) -> Example:
        ids = _numbers(cells, "input_ids", None)
        has_loss = _loss_mask(cells, ids)
        if cells.has("attention_mask"):
            is_real = _numbers(cells, "attention_mask", len(ids)) != 0
            ids = ids[is_real]
            has_loss = has_loss[is_real]
        if not len(ids) or ids.min() < 0:
            raise DataError(f"{cells.where}: 'input_ids' is empty or has a negative id. Mend or remove the row.")
        has_loss[0] = False  # nothing comes before it to predict it from
        edges = np.flatnonzero(np.diff(has_loss, append=False)) + 1
        spans = list(zip(edges[0::2].tolist(), edges[1::2].tolist(), strict=True))
        prompt_length = spans[0][0] if spans and (self.labelled or spans[0][0] > 1) else len(ids)
        opening = ids[:prompt_length] if prompt_length > 1 else ids
        return Example("", "" if self.labelled else None, str(opening.tolist()), ids=ids.tolist(), spans=spans)

    @override
    def encode(self, examples: list[Example], encoder: Encoder) -> Iterator[Tokens]:
        vocabulary = encoder.vocabulary
        for example in examples:
            ids = example.ids
            if example.completion is None:
                has_prompt = bool(example.spans) and example.spans[-1][0] > 1
                asked = ids[: example.spans[-1][0]] if has_prompt else ids
                yield from encoder.fit(Tokens(asked, [(len(asked), len(asked))], example))
                continue
            if not example.spans:
                encoder.skipped += 1
                encoder.notices.add("Skipped: no token after the first has a label", example.where)
                continue
            start, end = example.spans[-1]
            stop = ids[end - 1] if ids[end - 1] in (vocabulary.eos, *vocabulary.specials.values()) else None
            encoder.stops.update([] if stop is None else [stop])
            if encoder.scoring and vocabulary.can_decode():
                example.answers = [vocabulary.decode(ids[start : end - (stop is not None)]).strip()]
            used = ids if len(ids) <= encoder.max_length else ids[:end]
            yield from encoder.fit_turns(Tokens(used, example.spans, example, stop=stop), start, ending=[])


def _loss_mask(cells: Cells, ids: np.ndarray) -> np.ndarray:
    has_loss = np.ones(len(ids), bool)
    for column in filter(cells.has, _LOSS_MASKS):
        has_loss &= _numbers(cells, column, len(ids)) != 0
    if not cells.has("labels"):
        return has_loss
    labels = _numbers(cells, "labels", len(ids))
    if np.any((labels != ids) & (labels != _IGNORED)):
        raise DataError(
            f"{cells.where}: each label must be the id at its own place, or {_IGNORED}. "
            "Do not shift the labels; the model does that."
        )
    return has_loss & (labels != _IGNORED)


def _numbers(cells: Cells, column: str, count: int | None) -> np.ndarray:
    value = cells.structure(column)
    try:
        numbers = np.array(value, np.float64)
        is_whole = numbers.ndim == 1 and bool(np.all((numbers == numbers.round()) & (np.abs(numbers) < 2**31)))
    except (TypeError, ValueError, OverflowError):
        is_whole = False
    if not is_whole:
        raise DataError(f"{cells.where}: {column!r} must be a list of whole numbers. Mend or rename it.")
    if count is not None and len(numbers) != count:
        raise DataError(f"{cells.where}: {column!r} has {len(numbers)} entries for {count} ids. Give one for each.")
    return numbers.astype(np.int32)
