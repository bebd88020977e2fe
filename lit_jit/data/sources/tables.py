"""A source as `datasets` tables with typed columns, which is how `HFDatasetDataModule` takes it."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import datasets

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.sources.hub import Loaded, is_saved, load_from_hub, load_saved

TableSource: TypeAlias = str | datasets.Dataset | Mapping[str, datasets.Dataset] | os.PathLike
_BUILDERS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".txt": "text"}


def load_tables(
    source: TableSource, split: str | Sequence[str] | None, options: dict[str, object]
) -> list[tuple[str, datasets.Dataset]]:
    """Each split with its name. `options` go to `load_dataset`."""
    names = [split] if isinstance(split, str) else list(split or [])
    if options.get("streaming"):
        raise DataError("Streaming data sets are not supported. Leave out streaming=True.")
    if isinstance(source, str | os.PathLike):
        if not is_saved(Path(source)):
            loaded = _load_dataset(source, options | {"split": names or None})
            return list(zip(names, loaded, strict=True)) if names else list(loaded.items())
        source = load_saved(Path(source))
    elif options:
        raise DataError(f"{', '.join(options)} is for load_dataset, but the data is loaded already. Remove it.")
    if isinstance(source, datasets.Dataset):
        if len(names) > 1:
            raise DataError("One Dataset is one split. Give a DatasetDict for several.")
        names = names or ["train"]
        source = {bare_name(names[0]): source}
    if not isinstance(source, Mapping) or not all(isinstance(item, datasets.Dataset) for item in source.values()):
        raise DataError(f"The data is a {type(source).__name__}. Give a path, a hub id, a Dataset or a DatasetDict.")
    return [(name, _slice(source, name)) for name in names] if names else list(source.items())


def bare_name(split: str) -> str:
    """`"train"` for `"train[:100]+test"`."""
    return re.split(r"[\[+]", split)[0].strip()


def _load_dataset(source: str | os.PathLike, options: dict[str, object]) -> Loaded:
    path = Path(source)
    if not path.exists() and "data_files" not in options and "data_dir" not in options:
        return load_from_hub(source, options)
    if path.is_file():
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix not in _BUILDERS:
            raise DataError(f"{path} has an unknown format. Use one of {', '.join(_BUILDERS)}.")
        # `datasets` knows a file by its date, which an edit can leave unchanged.
        defaults = {"download_mode": "force_redownload", "data_files": glob.escape(str(path))}
        if suffix == ".tsv":
            defaults["sep"] = "\t"
        source = _BUILDERS[suffix]
        options = {**defaults, **options}
    try:
        return datasets.load_dataset(str(source), **options)
    except FileNotFoundError as error:
        raise MissingSourceError(f"{path}: {error}. Check the path.") from None
    except (ValueError, StopIteration, datasets.exceptions.DatasetsError) as error:
        raise DataError(f"{path} did not load: {error.__cause__ or error}. Check the file and split=.") from None


def _slice(splits: Mapping[str, datasets.Dataset], spec: str) -> datasets.Dataset:
    """`"train[:100]+test[:10%]"`, which `datasets` applies only while loading."""
    sizes = {name: len(table) for name, table in splits.items()}
    try:
        parts = datasets.ReadInstruction.from_spec(spec).to_absolute(sizes)
    except ValueError as error:
        raise DataError(f"split={spec!r} does not fit this data: {error}") from None
    return datasets.concatenate_datasets([splits[part.splitname].select(range(part.from_, part.to)) for part in parts])
