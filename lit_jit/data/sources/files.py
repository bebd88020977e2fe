"""Reads typed tables, and chooses a file's reader by its ending.

Each reader yields `(row, where)` and leaves text as it was typed.
"""

import zlib
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import PlacedRow, ReadOptions, Row, Value
from lit_jit.data.sources.delimited import read_delimited
from lit_jit.data.sources.json import read_json
from lit_jit.data.sources.xlsx import read_xlsx


def read_parquet(path: Path, options: ReadOptions) -> Iterator[PlacedRow]:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield _row(row), f"{path}, row {number}"
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({error}). Fetch or export it again.") from None


def read_dataset(dataset: datasets.Dataset, name: str) -> Iterator[PlacedRow]:
    """Through `datasets` itself, so that a transform set on it applies."""
    source = dataset if dataset.format["type"] == "custom" else dataset.with_format(None)
    number = 0
    for batch in source.iter(1024):
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield _row(dict(zip(batch, values, strict=True))), f"{name}, row {number}"


def read_stream(stream: Iterable, name: str, epoch: int) -> Iterator[PlacedRow]:
    if isinstance(stream, datasets.IterableDataset):
        copy = stream.with_format(None)  # the user's own keeps its epoch
        copy.set_epoch(epoch)  # for its shuffle
        stream = copy
    for number, row in enumerate(stream, 1):
        if not isinstance(row, Mapping):
            raise DataError(f"{name}, row {number} is a {type(row).__name__}. Give a dict for each row.")
        yield _row(dict(row)), f"{name}, row {number}"


def _row(row: Row) -> Row:
    return {name: _without_filler(value) for name, value in row.items()}


def _without_filler(value: Value) -> Value:
    """Arrow gives all objects in a column the same keys, so one tool's call would get another's arguments, as null."""
    if isinstance(value, dict):
        return {key: _without_filler(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_filler(item) for item in value]
    return value


_READERS = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], read_json),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt"], read_delimited),  # Excel calls its tab-separated exports .txt
    **dict.fromkeys([".xlsx", ".xlsm"], read_xlsx),
    ".parquet": read_parquet,
}


def file_format(path: Path) -> str | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _READERS else None


def read_file(path: Path, options: ReadOptions) -> Generator[PlacedRow]:
    suffix = file_format(path)
    if suffix is None:
        raise DataError(f"{path} has an unknown format. Save it as one of {', '.join(_READERS)}; text may be gzipped.")
    try:
        yield from _READERS[suffix](path, options)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(
            f"{path} cannot be read: {error}. Check its permissions, or fetch or export it again."
        ) from None
