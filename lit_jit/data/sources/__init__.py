"""source -> rows: what a path, a hub id or an object holds, split by split."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.sample import sample_path
from lit_jit.data.sources.folder import folder_splits
from lit_jit.data.sources.hub import Loaded, is_saved, load_from_hub, load_saved
from lit_jit.data.sources.split import Split, role_of

# LightningCLI tries these in order, and turns anything into a path.
Source: TypeAlias = str | Sequence[Mapping] | Loaded | os.PathLike


def open_source(source: Source) -> dict[str, Split]:
    """The source's splits, under "train", "val" and "test". A source with no splits is all "train"."""
    if isinstance(source, str | os.PathLike):
        return _open_name(source)
    if isinstance(source, list | tuple):
        return {"train": Split("the list", items=source)}
    if isinstance(source, Loaded):
        return _loaded_splits(source, "the data set")
    raise DataError(
        f"The source is a {type(source).__name__}. Give a path, a hub id, a list of dicts or a datasets.Dataset; "
        "streaming data sets are not supported."
    )


def first_of(splits: dict[str, Split], *roles: str) -> Split:
    """The first of these roles that the source has, or else any of its splits."""
    for role in (*roles, *splits):
        if role in splits:
            return splits[role]
    raise DataError("The source has no train, validation or test split. Pass the split to use, as a Dataset.")


def splits_for(stage: str, source: Source, val_source: Source | None) -> dict[str, Split]:
    """The splits that one of the Trainer's stages reads, by their role in it."""
    found = open_source(source)
    if stage == "predict":
        return {"predict": first_of(found, "test", "train", "val")}
    if stage == "test" and "test" in found:
        return {"test": found["test"]}
    if stage == "fit" and "train" not in found:
        raise DataError(f"{source} has no train split, only {', '.join(found) or 'others'}. Point to one file.")
    splits: dict[str, Split] = {role: found[role] for role in ("train", "val") if role in found}
    if val_source is not None:
        splits["val"] = first_of(open_source(val_source), "val", "test", "train")
    return splits or {"val": first_of(found)}


def _open_name(source: str | os.PathLike) -> dict[str, Split]:
    if not os.fspath(source).strip():
        raise MissingSourceError("The data source is empty. Give a file, a folder or a hub id.")
    path = Path(source).expanduser()
    if source == "sample" and not path.exists():
        path = sample_path()
    if path.is_dir():
        return _loaded_splits(load_saved(path), str(path)) if is_saved(path) else folder_splits(path)
    if path.is_file():
        return {"train": Split(str(path), (path,))}
    if path.exists():
        raise DataError(f"{path} is not a regular file, and the data is read twice. Save it to a file first.")
    return _loaded_splits(load_from_hub(source, {}), str(source))


def _loaded_splits(data: Loaded, name: str) -> dict[str, Split]:
    if not isinstance(data, Mapping):
        return {"train": Split(name, dataset=data)}
    splits: dict[str, Split] = {}
    for key, dataset in data.items():
        role = role_of(str(key)) or ("train" if len(data) == 1 else None)
        if role in splits:
            raise DataError(f"{name} has several {role} splits ({', '.join(data)}). Pass the one to use, as a Dataset.")
        if role:
            splits[role] = Split(f"{name}, split {key}", dataset=dataset)
    return splits
