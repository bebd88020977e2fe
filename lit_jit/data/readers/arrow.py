"""Typed tables: Parquet files and `datasets` objects."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from lit_jit.data.errors import DataError
from lit_jit.data.readers.base import Located, Reading


def read_parquet(path: Path, reading: Reading) -> Iterator[Located]:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file, page_checksum_verification=True)
            yield from _rows(table.iter_batches(1024), str(path))
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise DataError(f"{path} is not a readable Parquet file ({error}). Fetch or export it again.") from None


def read_dataset(dataset: Any, name: str) -> Iterator[Located]:
    """Through `datasets` itself, so that a transform set on it applies."""
    source = dataset if dataset.format["type"] == "custom" else dataset.with_format(None)
    number = 0
    for batch in source.iter(1024):
        for values in zip(*batch.values(), strict=True):
            number += 1
            yield dict(zip(batch, values, strict=True)), f"{name}, row {number}"


def _rows(batches: Iterable[Any], name: str) -> Iterator[Located]:
    rows = (row for batch in batches for row in batch.to_pylist())
    return ((row, f"{name}, row {number}") for number, row in enumerate(rows, 1))
