"""Tokenized examples on disk, as memory-mapped `datasets` tables."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from lit_jit.data.batch import Record
from lit_jit.data.tokens import Tokens
from lit_jit.data.vocabulary import plain

_SCHEMA = pa.schema(
    {
        "ids": pa.large_binary(),  # int32s; as bytes, Arrow can sort them
        "length": pa.int32(),
        "spans": pa.list_(pa.int32()),
        "weight": pa.float64(),
        "record": pa.large_string(),  # JSON
    }
)
_CHUNK = 2048  # examples. The checksum depends on it, and checkpoints hold that.


@dataclass
class StoredExample:
    ids: np.ndarray
    loss: np.ndarray  # whether each token carries loss
    weight: float
    record: Record | None


@dataclass
class TableStats:
    layout: str = ""
    examples: int = 0
    shortened: int = 0
    skipped: int = 0
    target_weight: float = 0.0  # of all tokens with loss
    largest_id: int = 0
    checksum: str = ""  # of what training would see


class TokenTable:
    def __init__(self, path: Path, stats: TableStats) -> None:
        self.dataset = datasets.Dataset.from_file(str(path))
        self.lengths = self.dataset.data.table["length"].to_numpy()
        self.stats = stats

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ids(self) -> pa.ChunkedArray:
        return self.dataset.data.table["ids"]

    def __getitem__(self, index: int) -> StoredExample:
        row = self.dataset[int(index)]
        ids = np.frombuffer(row["ids"], np.int32)
        loss = np.zeros(len(ids), bool)
        for start, end in zip(row["spans"][0::2], row["spans"][1::2], strict=True):
            loss[start:end] = True
        record = json.loads(row["record"]) if row["record"] else None
        return StoredExample(ids, loss, row["weight"], record)


def write_table(path: Path, items: Iterable[Tokens], layout: str) -> TableStats:
    stats = TableStats(layout)
    digest = hashlib.sha256()
    items = iter(items)
    with ArrowWriter(path=str(path), schema=_SCHEMA) as writer:
        while chunk := list(islice(items, _CHUNK)):
            arrays = [np.array(item.ids, np.int32) for item in chunk]
            ids = [array.tobytes() for array in arrays]
            lengths = [len(item.ids) for item in chunk]
            spans = [[edge for span in item.spans for edge in span] for item in chunk]
            weights = [item.example.weight for item in chunk]
            records = [_record(item, layout) for item in chunk]
            writer.write_table(pa.table([ids, lengths, spans, weights, records], schema=_SCHEMA))
            digest.update(b"".join(ids) + repr((spans, weights)).encode())
            stats.examples += len(chunk)
            stats.largest_id = max(stats.largest_id, int(np.concatenate(arrays).max()))
            stats.target_weight += sum(item.example.weight * (b - a) for item in chunk for a, b in item.spans)
        writer.finalize()
    stats.checksum = digest.hexdigest()
    return stats


def _record(item: Tokens, layout: str) -> str:
    if not item.prompt:
        return ""
    answers = [plain(text) for text in item.example.answers]
    return json.dumps(Record(id=item.example.id, answers=answers, layout=layout, prompt=item.prompt, stop=item.stop))
