"""From the sources to `PreparedData`, with no work done twice."""

import dataclasses
from dataclasses import dataclass, field

from lit_jit.data.needs import ModelNeeds
from lit_jit.data.notices import Messages, Notices
from lit_jit.data.prepared import PreparedData, RowSettings, longest_example
from lit_jit.data.sources import Sources
from lit_jit.data.tokenizing import LastEntry, Tokenizing

USUAL_VAL_FRACTION = 0.1


@dataclass(frozen=True)
class Request:
    stage: str
    sources: Sources
    tokenizing: Tokenizing  # but for its splits
    needs: ModelNeeds
    packing: str
    seq_length: int | None  # the user's
    resumed_row_length: int | None
    eval_examples: int | None
    is_only_scored: bool  # nothing is trained, so nothing need be held out


@dataclass
class Preparer:
    """Every stage of a Trainer asks again, mostly for the same."""

    _last_entry: LastEntry = field(default_factory=LastEntry)
    _packed_for: tuple | None = None

    def prepare(self, request: Request, earlier: PreparedData | None) -> tuple[PreparedData, Messages | None]:
        """There are no messages where the rows are the earlier ones."""
        needs = request.needs
        tokenizing = request.tokenizing
        selection = request.sources.select(request.stage, tokenizing.reader.options(Notices()))
        splits = selection.splits
        if request.is_only_scored and "train" in splits:
            splits = {"val": splits.get("val", splits["train"])}
        entry = dataclasses.replace(tokenizing, splits=splits).run(self._last_entry)
        needs.check_ids(max(stats.largest_id for stats in entry.stats.values()))
        tables = entry.tables()
        why_padded = None if request.packing == "padded" else needs.why_not_packed(longest_example(tables))
        packing = "padded" if why_padded else request.packing
        rows = RowSettings(packing, needs.thresholds, request.eval_examples, tokenizing.seed)
        row_length = request.seq_length or request.resumed_row_length
        packed_for = (entry, rows, why_padded, request.seq_length)
        if earlier and packed_for == self._packed_for and row_length in (None, earlier.row_length):
            length = tokenizing.max_example_length
            return dataclasses.replace(earlier, vocabulary=tokenizing.vocabulary, max_example_length=length), None
        packed, row_length = rows.pack(tables, row_length)
        self._packed_for = packed_for
        prepared = PreparedData(
            splits=packed,
            vocabulary=tokenizing.vocabulary,
            packing=packing,
            row_length=row_length,
            max_example_length=tokenizing.max_example_length,
            thresholds=needs.thresholds,
            prompt_format=entry.prompt_format,
            has_corrections=entry.has_corrections or selection.has_corrections,
        )
        messages = Messages(list(entry.messages.warnings), selection.lines() + entry.messages.remarks)
        if why_padded:
            messages.warnings.append(f"Using packing='padded', because {why_padded}.")
        if "val" in splits and tokenizing.val_fraction not in (0, USUAL_VAL_FRACTION):
            messages.warnings.append(f"val_fraction has no effect, because all of {splits['val'].name} is scored.")
        return prepared, messages
