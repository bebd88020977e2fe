"""Tokenized examples on disk, as memory-mapped `datasets` tables, made once for the same content and settings."""

import hashlib
import json
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets.arrow_writer import ArrowWriter
from filelock import FileLock

from lit_jit.data.tokens import Tokens
from lit_jit.data.vocabulary import plain

_SCHEMA = pa.schema(
    {
        "ids": pa.large_binary(),  # int32s; as bytes, Arrow can sort them
        "length": pa.int32(),
        "spans": pa.list_(pa.int32()),
        "weight": pa.float64(),
        "record": pa.large_string(),  # JSON: what scoring needs
    }
)


@dataclass
class Stored:
    ids: np.ndarray
    loss: np.ndarray  # bool, per token
    weight: float
    record: dict[str, Any] | None


class TokenTable:
    def __init__(self, path: Path) -> None:
        self.dataset = datasets.Dataset.from_file(str(path))
        self.lengths = self.dataset.data.table["length"].to_numpy()

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def ids(self) -> pa.ChunkedArray:
        return self.dataset.data.table["ids"]

    def __getitem__(self, index: int) -> Stored:
        row = self.dataset[int(index)]
        ids = np.frombuffer(row["ids"], np.int32)
        loss = np.zeros(len(ids), bool)
        for start, end in zip(row["spans"][0::2], row["spans"][1::2], strict=True):
            loss[start:end] = True
        return Stored(ids, loss, row["weight"], json.loads(row["record"]) if row["record"] else None)


def write_table(path: Path, items: Iterable[Tokens]) -> dict[str, Any]:
    """Returns the table's counts, and a digest of what training would see."""
    digest, examples, targets, largest = hashlib.sha256(), 0, 0.0, 0
    items, layout = iter(items), None
    with ArrowWriter(path=str(path), schema=_SCHEMA) as writer:
        while chunk := list(islice(items, 2048)):
            layout = chunk[0].example.layout
            arrays = [np.array(item.ids, np.int32) for item in chunk]
            ids = [array.tobytes() for array in arrays]
            spans = [[edge for span in item.spans for edge in span] for item in chunk]
            weights = [item.example.weight for item in chunk]
            columns = [ids, [len(item.ids) for item in chunk], spans, weights, [_record(item) for item in chunk]]
            writer.write_table(pa.table(columns, schema=_SCHEMA))
            digest.update(b"".join(ids) + repr((spans, weights)).encode())
            examples, largest = examples + len(chunk), max(largest, int(np.concatenate(arrays).max()))
            targets += sum(item.example.weight * (b - a) for item in chunk for a, b in item.spans)
        writer.finalize()
    return {
        "layout": layout,
        "examples": examples,
        "target_weight": targets,
        "largest_id": largest,
        "digest": digest.hexdigest(),
    }


def _record(item: Tokens) -> str:
    if not item.prompt:
        return ""
    example = item.example
    record = {"id": example.id, "answers": [plain(text) for text in example.answers], "layout": example.layout}
    return json.dumps(record | {"prompt": item.prompt, "stop": item.stop})


def cached(key: tuple | None, build: Callable[[Path], dict[str, Any]]) -> tuple[Path, dict[str, Any]]:
    """The folder that `build` fills, and what it returned. One process builds while the others wait."""
    if key is not None:
        name = hashlib.sha256(repr((_code_digest(), key)).encode()).hexdigest()[:32]
        folder = Path(datasets.config.HF_DATASETS_CACHE, "lit_jit", name)
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(folder.with_suffix(".lock")).acquire()
        except OSError:  # a read-only home is no reason to stop
            pass
        else:
            with lock:
                return folder, _read(folder) or _build(folder, build)
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    return folder, build(folder)


@cache
def _scratch() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="lit_jit_data_", ignore_cleanup_errors=True)


@cache
def _code_digest() -> str:
    """A change to how data is read must not be answered from the cache either."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _checksums(folder: Path) -> dict[str, int]:
    sums = {}
    for path in sorted(folder.glob("*.arrow")):
        with path.open("rb") as file:
            sums[path.name] = 0
            while block := file.read(1 << 22):
                sums[path.name] = zlib.crc32(block, sums[path.name])
    return sums


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
        return stored["facts"] if stored["checksums"] == _checksums(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        facts = build(folder)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / "facts.json").write_text(json.dumps({"facts": facts, "checksums": _checksums(folder)}), encoding="utf-8")
    return facts
