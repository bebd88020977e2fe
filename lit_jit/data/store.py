"""Tokenized examples on disk, as memory-mapped `datasets` tables."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from lit_jit.data.batch import Record
from lit_jit.data.escaping import plain
from lit_jit.data.tokens import Tokens

_SCHEMA = pa.schema(
    {
        "ids": pa.large_binary(),  # int32s; as bytes, Arrow can sort them
        "length": pa.int32(),
        "spans": pa.list_(pa.int32()),
        "span_weights": pa.list_(pa.float64()),  # empty where all are 1
        "weight": pa.float64(),
        "targets": pa.int32(),  # tokens with loss
        "target_weight": pa.float64(),  # their sum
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
    token_weights: np.ndarray | None = None  # where turns have weights of their own


@dataclass
class TableStats:
    layout: str = ""
    examples: int = 0
    shortened: int = 0
    skipped: int = 0
    targets: int = 0  # tokens with loss
    target_weight: float = 0.0  # their sum
    longest_answer: int = 0  # in tokens
    has_free_answers: bool = False  # see `Encoder`
    stops: list[int] = field(default_factory=list)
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

    def column(self, name: str) -> np.ndarray:
        return self.dataset.data.table[name].to_numpy()

    def __getitem__(self, index: int) -> StoredExample:
        row = self.dataset[int(index)]
        ids = np.frombuffer(row["ids"], np.int32)
        loss = np.zeros(len(ids), bool)
        token_weights = np.ones(len(ids)) if row["span_weights"] else None
        for number, (start, end) in enumerate(zip(row["spans"][0::2], row["spans"][1::2], strict=True)):
            loss[start:end] = True
            if token_weights is not None:
                token_weights[start:end] = row["span_weights"][number]
        record = json.loads(row["record"]) if row["record"] else None
        return StoredExample(ids, loss, row["weight"], record, token_weights)


def write_table(path: Path, items: Iterable[Tokens]) -> TableStats:
    stats = TableStats()
    digest = hashlib.sha256()
    items = iter(items)
    with ArrowWriter(path=str(path), schema=_SCHEMA) as writer:
        while chunk := list(islice(items, _CHUNK)):
            arrays = [np.array(item.ids, np.int32) for item in chunk]
            ids = [array.tobytes() for array in arrays]
            lengths = [len(item.ids) for item in chunk]
            spans = [[edge for span in item.spans for edge in span] for item in chunk]
            weights = [item.example.weight for item in chunk]
            span_weights = [item.span_weights for item in chunk]
            targets = [sum(end - start for start, end in item.spans) for item in chunk]
            target_weights = [_target_weight(item) for item in chunk]
            records = [_record(item) for item in chunk]
            columns = [ids, lengths, spans, span_weights, weights, targets, target_weights, records]
            writer.write_table(pa.table(columns, schema=_SCHEMA))
            digest.update(b"".join(ids) + repr((spans, weights)).encode())
            if any(span_weights):
                digest.update(repr(span_weights).encode())
            stats.examples += len(chunk)
            stats.largest_id = max(stats.largest_id, int(np.concatenate(arrays).max()))
            stats.targets += sum(targets)
            stats.target_weight += sum(target_weights)
            answers = [end - start for item in chunk for start, end in item.spans[-1:]]
            stats.longest_answer = max([stats.longest_answer, *answers])
        writer.finalize()
    stats.checksum = digest.hexdigest()
    return stats


def _target_weight(item: Tokens) -> float:
    weights = item.span_weights or [1.0] * len(item.spans)
    return item.example.weight * sum(weight * (b - a) for weight, (a, b) in zip(weights, item.spans, strict=True))


def _record(item: Tokens) -> str:
    if not item.prompt:
        return ""
    example = item.example
    answers = [plain(text) for text in example.answers]
    return json.dumps(Record(id=example.id, answers=answers, layout=example.layout, prompt=item.prompt, stop=item.stop))
