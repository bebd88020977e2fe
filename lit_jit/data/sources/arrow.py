"""Typed tables: Parquet files and `datasets` objects."""

from collections.abc import Iterator
from pathlib import Path

import datasets
import pyarrow
import pyarrow.parquet

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import PlacedRow, ReadOptions


def read_parquet(path: Path, options: ReadOptions) -> Iterator[PlacedRow]:
    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            rows = (row for batch in table.iter_batches(1024) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield row, f"{path}, row {number}"
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({error}). Fetch or export it again.") from None


def read_dataset(dataset: datasets.Dataset, name: str) -> Iterator[PlacedRow]:
    """Through `datasets` itself, so that a transform set on it applies."""
    source = dataset if dataset.format["type"] == "custom" else dataset.with_format(None)
    number = 0
    for batch in source.iter(1024):
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield dict(zip(batch, values, strict=True)), f"{name}, row {number}"
