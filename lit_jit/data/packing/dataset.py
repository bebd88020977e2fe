"""The torch data set that turns a step's rows into its batch."""

import math
from dataclasses import dataclass

from lit_jit.data.batch import Batch
from lit_jit.data.packing.batches import make_batch
from lit_jit.data.packing.rows import Row
from lit_jit.data.packing.schedule import Step
from lit_jit.data.store import TokenTable

_PAD_MULTIPLE = 16


def rows_per_device(on_cpu: bool, packing: str) -> int:
    """The default `micro_batch_size`: about 1,000 tokens keep a CPU's matmuls efficient, and a GPU wants more."""
    packed_rows = 1 if on_cpu else 4
    return 4 * packed_rows if packing == "padded" else packed_rows


@dataclass
class RowDataset:
    table: TokenTable
    members: list[Row]
    packing: str
    row_length: int  # of a packed row, or the most that padding may reach
    batch_size: int
    thresholds: tuple[int, ...]
    is_training: bool

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, step: Step) -> Batch:
        count, row_length = self.shape(step)
        rows = [[self.table[index] for index in self.members[row]] for row in step.rows]
        rows += [[]] * (count - len(rows))
        stats = self.table.stats
        scale = stats.target_weight / len(self.members) * self.batch_size
        mean_weight = stats.target_weight / stats.targets if self.is_training else None
        return make_batch(rows, row_length, self.packing, step.seed, scale, mean_weight)

    def shape(self, step: Step) -> tuple[int, int]:
        if self.packing != "padded":
            return self.batch_size, self.row_length  # one shape, so one compile
        longest = max((int(self.table.lengths[self.members[row][0]]) for row in step.rows), default=2)
        rounded = math.ceil(longest / _PAD_MULTIPLE) * _PAD_MULTIPLE
        # Padding counts as length to a rotary embedding, so it must not cross a threshold.
        ceilings = [threshold for threshold in self.thresholds if longest <= threshold]
        return max(len(step.rows), 1), min(rounded, self.row_length, *ceilings)
