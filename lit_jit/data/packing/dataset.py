"""The torch data set that turns a step's rows into its batch."""

import math
from dataclasses import dataclass

from lit_jit.data.batch import Batch
from lit_jit.data.packing.batches import make_batch
from lit_jit.data.packing.rows import Row
from lit_jit.data.packing.schedule import Step
from lit_jit.data.store import StoredExample, TokenTable

_PAD_MULTIPLE = 16


def rows_per_device(on_cpu: bool, packing: str) -> int:
    """The default `micro_batch_size`: about 1,000 tokens keep a CPU's matmuls efficient, and a GPU wants more."""
    packed_rows = 1 if on_cpu else 4
    return 4 * packed_rows if packing == "padded" else packed_rows


@dataclass
class RowDataset:
    table: TokenTable
    members: list[list[Row]]  # for each epoch of the cycle
    packing: str
    row_length: int  # of a packed row, or the most that padding may reach
    batch_size: int
    thresholds: tuple[int, ...]
    is_training: bool

    def __len__(self) -> int:
        return len(self.members[0])

    def __getitem__(self, step: Step) -> Batch:
        rows = [self.members[step.in_cycle][row] for row in step.rows]
        batch = self.batch([self.table.examples(row) for row in rows], step.seed)
        if rows and not self.is_training and (source := self.table.source_of(rows[0][0])):
            batch["source"] = source
        return batch

    def batch(self, rows: list[list[StoredExample]], seed: int) -> Batch:
        stats = self.table.stats
        if self.packing == "padded":  # each answer of a pair needs a row
            rows = [[example] for row in rows for example in row]
        count, row_length = self.shape([len(example.ids) for row in rows for example in row])
        rows = rows + [[]] * (count - len(rows))
        scale = stats.target_weight / len(self) * self.batch_size
        mean_weight = stats.target_weight / stats.targets if self.is_training else None
        return make_batch(rows, row_length, self.packing, seed, scale, mean_weight, stats.has_pairs)

    def shape(self, lengths: list[int]) -> tuple[int, int]:
        """Of a batch whose examples have these lengths."""
        if self.packing != "padded":
            return self.batch_size, self.row_length  # one shape, so one compile
        longest = max(lengths, default=2)
        rounded = math.ceil(longest / _PAD_MULTIPLE) * _PAD_MULTIPLE
        # Padding counts as length to a rotary embedding, so it must not cross a threshold.
        ceilings = [threshold for threshold in self.thresholds if longest <= threshold]
        return max(len(lengths), 1), min(rounded, self.row_length, *ceilings)
