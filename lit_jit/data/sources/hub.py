"""What `datasets` loads: a hub id, or a `save_to_disk` folder."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

import datasets
import torch

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.sources.files import file_format
from lit_jit.errors import reason_of

Loaded: TypeAlias = datasets.Dataset | datasets.DatasetDict
LoadedStream: TypeAlias = datasets.IterableDataset | datasets.IterableDatasetDict | torch.utils.data.IterableDataset
_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*(?:/[\w.-]+)?)(?::(?P<configuration>[\w.-]+))?")


def load_from_hub(source: str | os.PathLike, options: Mapping[str, object]) -> Loaded:
    """`source` is `owner/name` or `owner/name:configuration`, and `options` go to `load_dataset`."""
    match = _HUB_ID.fullmatch(source) if isinstance(source, str) else None
    if not match or _looks_like_a_file(match["name"]):
        raise MissingSourceError(f"{source} does not exist (looked from {Path.cwd()}). Check the path.")
    configuration = {"name": match["configuration"]} if match["configuration"] else {}
    try:
        return datasets.load_dataset(match["name"], **{**configuration, **options})
    except Exception as error:  # the hub's client raises many unrelated types
        raise MissingSourceError(
            f"{source} is no local file or folder, and did not load from the Hugging Face hub ({reason_of(error)}). "
            "Check the name (owner/name, or owner/name:configuration). Without the hub, give a local file or folder, "
            "or try the bundled sample with --data sample."
        ) from None


def _looks_like_a_file(name: str) -> bool:
    in_a_local_folder = "/" in name and Path(name).parent.is_dir()
    return bool(file_format(Path(name))) or (in_a_local_folder and "." in name)


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").exists() or (folder / "state.json").exists()


def load_saved(folder: Path) -> Loaded:
    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:  # JSON, Arrow and file errors
        raise DataError(f"{folder} is not a readable save_to_disk folder ({error}). Save it again.") from None
