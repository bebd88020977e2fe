"""What the data path hands to the model and to the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lit_jit.data.packing.dataset import RowDataset
from lit_jit.data.packing.schedule import Packer, Schedule, Step
from lit_jit.data.prompt_format import PromptFormat
from lit_jit.data.store import TokenTable
from lit_jit.data.vocabulary import Vocabulary

# With seq_length=None, rows have the usual length unless an example needs more, or the data would fill too few.
_USUAL_ROW_LENGTH = 1024
_FEWEST_ROWS = 16
_ROW_MULTIPLE = 64


@dataclass(frozen=True)
class PreparedSplit:
    table: TokenTable
    schedule: Schedule
    packing: str


@dataclass(frozen=True)
class PreparedData:
    splits: Mapping[str, PreparedSplit]  # by role: "train", "val", "test" or "predict"
    vocabulary: Vocabulary
    packing: str  # "padded" where the model cannot take what the user asked for
    row_length: int
    max_example_length: int
    thresholds: tuple[int, ...]
    prompt_format: PromptFormat
    has_corrections: bool  # 0.2.0 may have made other tokens of the same data

    def dataset(self, role: str, batch_size: int) -> RowDataset:
        split = self.splits[role]
        row_length = self.max_example_length if split.packing == "padded" else self.row_length
        members = split.schedule.rows.members
        return RowDataset(split.table, members, split.packing, row_length, batch_size, self.thresholds, role == "train")

    def describe(self, batch_size: int, steps: list[Step]) -> str:
        """The line before training. `steps` are those of the first epoch."""
        table = self.splits["train"].table
        rows = self.splits["train"].schedule.rows
        tokens = int(table.lengths.sum())
        laid = sum(rows.lengths)
        if self.packing == "padded":
            dataset = self.dataset("train", batch_size)
            used = sum(rows.lengths[row] for step in steps for row in step.rows)
            slots = sum(math.prod(dataset.shape(step)) for step in steps)
            shape = f"padded rows, row fill {used / slots:.0%}"
        else:
            count = len(rows.lengths)
            shape = f"{count:,} rows of {self.row_length} tokens, row fill {laid / count / self.row_length:.0%}"
        validation = sum(map(len, self.splits["val"].schedule.rows.members)) if "val" in self.splits else 0
        stats = table.stats
        return (
            f"Data: {stats.examples:,} training examples in the {stats.layout} layout "
            f"({stats.shortened} shortened, {stats.skipped} skipped), {validation:,} for validation. "
            f"{tokens:,} tokens, {tokens - laid:,} saved by sharing; {shape}."
        )


@dataclass(frozen=True)
class RowSettings:
    """Everything that decides how tables become rows, but for the rows' length."""

    packing: str
    thresholds: tuple[int, ...]
    eval_examples: int | None
    seed: int

    def pack(self, tables: Mapping[str, TokenTable], row_length: int | None) -> tuple[dict[str, PreparedSplit], int]:
        """The splits, and the length of their rows."""
        packers = {role: self._packer(role, table) for role, table in tables.items()}
        packers = {role: packer for role, packer in packers.items() if len(packer.lengths)}
        longest = longest_example(tables)
        # A length that is too short comes from a resumed run with other data, which is refused next.
        if row_length is None or row_length < longest:
            largest = max(packers.values(), key=Packer.tokens, default=None)
            row_length = self._row_length(largest, longest) if largest else _rounded(longest)
        splits = {
            role: PreparedSplit(packer.table, packer.schedule(row_length, self.seed), packer.packing)
            for role, packer in packers.items()
        }
        return splits, row_length

    def _row_length(self, packer: Packer, longest: int) -> int:
        """Each row repeats a shared prefix, so a long one needs the usual room beyond it."""
        room = min(_USUAL_ROW_LENGTH, packer.tokens() // _FEWEST_ROWS)
        usual = _rounded(max(longest, room))
        prefix = packer.usual_prefix()
        longer = _rounded(prefix + room)
        if 2 * prefix <= usual or longer <= usual:
            return usual
        slots = {length: length * len(packer.schedule(length, self.seed).classes) for length in (usual, longer)}
        return longer if 2 * slots[longer] <= slots[usual] else usual

    def _packer(self, role: str, table: TokenTable) -> Packer:
        if role == "predict":  # predictions come back in the source's order, one example a row
            return Packer(table, "padded", thresholds=())
        count = None if role == "train" else self.eval_examples
        return Packer(table, self.packing, self.thresholds, count, spreads_copies=role == "train")


def _rounded(length: int) -> int:
    return math.ceil(length / _ROW_MULTIPLE) * _ROW_MULTIPLE


def longest_example(tables: Mapping[str, TokenTable]) -> int:
    return max(int(table.lengths.max(initial=1)) for table in tables.values())
