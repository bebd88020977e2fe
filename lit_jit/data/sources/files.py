"""Chooses a file's reader by its ending. Each reader yields `(row, where)` and leaves text as it was typed."""

import zlib
from collections.abc import Generator
from pathlib import Path

from lit_jit.data.errors import DataError
from lit_jit.data.sources.arrow import read_parquet
from lit_jit.data.sources.base import PlacedRow, ReadOptions
from lit_jit.data.sources.delimited import read_delimited
from lit_jit.data.sources.json import read_json
from lit_jit.data.sources.xlsx import read_xlsx

_READERS = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".tab": read_delimited,
    ".txt": read_delimited,  # what Excel calls its tab-separated exports
    ".xlsx": read_xlsx,
    ".xlsm": read_xlsx,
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
