"""rows -> batches: the tensors that `CausalLM` takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lit_jit.data.rows import Row, common_prefix
from lit_jit.data.store import Stored, TokenTable

Batch = dict[str, Any]


def lay_out(sequences: list[np.ndarray], width: int, share: bool) -> tuple[np.ndarray, list[np.ndarray]]:
    """One row as `[ids, positions, ends]`, and the slots that each sequence's tokens got.

    Slots are in depth-first order, so slot `i` sees slot `j` exactly when `j <= i < ends[j]`. Padding sees only itself.
    """
    row = np.zeros((3, width), np.int64)
    row[2] = np.arange(1, width + 1)
    slots: list[np.ndarray] = [np.empty(0, np.int64)] * len(sequences)
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].tobytes()) if share else range(len(sequences))
    used, previous = 0, None
    for index in order:
        ids = sequences[index]
        common = common_prefix(ids, sequences[previous]) if share and previous is not None else 0
        new = np.arange(used, used + len(ids) - common)
        slots[index] = np.concatenate([slots[previous or 0][:common], new])
        row[0, new], row[1, new] = ids[common:], np.arange(common, len(ids))
        used += len(new)
        row[2, slots[index]] = used
        previous = index
    return row, slots


def make_batch(rows: list[list[Stored]], width: int, packing: str) -> Batch:
    """`sources` are flat slots whose logits predict `targets`, each with a weight in the summed loss."""
    layouts, sources, targets, weights, tokens = [], [], [], [], 0
    for number, row in enumerate(rows):
        layout, slots = lay_out([item.ids for item in row], width, packing == "shared")
        layouts.append(layout)
        tokens += max((int(path[-1]) + 1 for path in slots), default=0)
        for item, path in zip(row, slots, strict=True):
            at = np.flatnonzero(item.loss[1:])
            sources.append(number * width + path[at])
            targets.append(item.ids[at + 1])
            weights.append(np.full(len(at), item.weight))
    if not sum(map(len, sources)):  # a rank with nothing to do still takes part in the step, at weight 0
        sources, targets, weights = [np.zeros(1, np.int64)], [np.zeros(1, np.int32)], [np.zeros(1)]
    pairs, inverse = np.unique(np.concatenate(sources) << 32 | np.concatenate(targets), return_inverse=True)
    merged = np.bincount(inverse, np.concatenate(weights))
    input_ids, position_ids, ends = (torch.from_numpy(part) for part in np.stack(layouts, axis=1).copy())
    batch = {"input_ids": input_ids.clone(), "sources": torch.from_numpy(pairs >> 32)}
    batch |= {"targets": torch.from_numpy(pairs & 0xFFFFFFFF), "weights": torch.from_numpy(merged).float()}
    if packing == "padded":
        lengths = torch.tensor([len(row[0].ids) if row else 1 for row in rows])
        columns, places = np.unique((pairs >> 32) % width, return_inverse=True)
        batch["attention_mask"] = (torch.arange(width) < lengths[:, None]).long()
        batch["columns"] = torch.from_numpy(columns)  # positions at which some row needs logits
        batch["places"] = torch.from_numpy((pairs >> 32) // width * len(columns) + places)  # `sources`, among those
    else:
        batch |= {"position_ids": position_ids.clone(), "ends": ends.clone()}
    items = [item for row in rows for item in row]
    # Plain numbers, so that reading them never waits for the device.
    counts = {"examples": len(items), "tokens": tokens, "weight": float(merged.sum())}
    sizes = [len(item.ids) for item in items] or [0]
    counts |= {"shortest": min(sizes), "longest": max(sizes)}
    return batch | counts | {"records": [item.record for item in items if item.record]}


@dataclass
class Step:
    """What one rank is to load."""

    rows: list[int]
    seed: int


@dataclass
class RowDataset:
    table: TokenTable
    members: list[Row]
    packing: str
    width: int  # of a packed row, and the most that padding may reach
    batch_size: int
    thresholds: tuple[int, ...]
    typical_weight: float  # of a row

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, step: Step) -> Batch:
        count, width = self.shape(step)
        rows = [[self.table[index] for index in self.members[row]] for row in step.rows]
        rows += [[]] * (count - len(rows))
        return make_batch(rows, width, self.packing) | {
            "seed": step.seed,
            "scale": self.typical_weight * self.batch_size,
        }

    def shape(self, step: Step) -> tuple[int, int]:
        if self.packing != "padded":
            return self.batch_size, self.width  # one shape, so one compile
        longest = max((int(self.table.lengths[self.members[row][0]]) for row in step.rows), default=2)
        # Padding counts as length to a rotary embedding, so it must not cross a threshold.
        return max(len(step.rows), 1), min(
            -(-longest // 16) * 16, self.width, *(t for t in self.thresholds if longest <= t)
        )
