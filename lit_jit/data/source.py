"""source -> rows: what a path, a hub id or an object holds, split by split."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.readers import file_format, read_file
from lit_jit.data.readers.arrow import read_dataset
from lit_jit.data.readers.base import Located, Reading
from lit_jit.data.sample import sample_path

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "dev", "eval"),
    "test": ("test", "testing"),
}
_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|.*\.txt")


@dataclass
class Split:
    """Files, a list of dicts or a `Dataset`. It can be read any number of times."""

    name: str
    files: tuple[Path, ...] = ()
    items: Any = None

    def rows(self, reading: Reading) -> Iterator[Located]:
        for file in self.files:
            yield from read_file(file, reading)
        if isinstance(self.items, list | tuple):
            for number, row in enumerate(self.items, 1):
                if not isinstance(row, Mapping):
                    raise DataError(f"{self.name}, row {number} is a {type(row).__name__}. Give a dict for each row.")
                yield dict(row), f"{self.name}, row {number}"
        elif self.items is not None:
            yield from read_dataset(self.items, self.name)

    def digest(self) -> str:
        """From the content, never from a date alone, so that an edited source cannot come back stale."""
        digest = hashlib.sha256(self.name.encode(errors="replace"))
        for path in self.files:
            with path.open("rb") as file:
                digest.update(os.fsencode(path) + hashlib.file_digest(file, "sha256").digest())
        if hasattr(self.items, "format") and self.items.format["type"] != "custom":
            digest.update(table_digest(self.items).encode())
        elif self.items is not None:
            for row, _ in self.rows(Reading(lambda _: True)):
                digest.update(repr(row).encode(errors="backslashreplace"))
        return digest.hexdigest()


def table_digest(dataset: Any) -> str:
    digest = hashlib.sha256()
    for table in dataset.with_format("arrow").iter(4096):
        for batch in table.combine_chunks().to_batches():
            digest.update(str(batch.schema.names).encode() + batch.serialize().to_pybytes())
    return digest.hexdigest()


def open_source(source: Any) -> dict[str, Split]:
    """The source's splits, under "train", "val" and "test". A source with no splits is all "train"."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if source == "sample" and not path.exists():
            path = sample_path()
        if not os.fspath(source).strip():
            raise MissingSourceError("The data source is empty. Give a file, a folder or a hub id.")
        if path.is_dir():
            return _folder(path)
        if path.is_file():
            return {"train": Split(str(path), (path,))}
        if path.exists():
            raise DataError(f"{path} is not a regular file, and the data is read twice. Save it to a file first.")
        return _named(load_from_hub(source), str(source))
    if isinstance(source, list | tuple):
        return {"train": Split("the list", items=source)}
    if "datasets" in sys.modules:
        import datasets

        if isinstance(source, datasets.Dataset | datasets.DatasetDict):
            return _named(source, "the data set")
    raise DataError(
        f"The source is a {type(source).__name__}. Give a path, a hub id, a list of dicts or a datasets.Dataset; "
        "streaming data sets are not supported."
    )


def load_from_hub(source: Any, **options: Any) -> Any:
    """`owner/name`, or `owner/name:configuration`."""
    match = re.fullmatch(r"(\w[\w.-]*(?:/[\w.-]+)?)(?::([\w.-]+))?", source) if isinstance(source, str) else None
    if (
        not match
        or file_format(Path(match[1]))
        or ("/" in match[1] and Path(match[1]).parent.is_dir() and "." in match[1])
    ):
        raise MissingSourceError(f"{source} does not exist (looked from {Path.cwd()}). Check the path.")
    import datasets

    try:
        return datasets.load_dataset(match[1], **({"name": match[2]} if match[2] else {}) | options)
    except Exception as error:  # the hub's client raises many unrelated types
        reason = str(error).strip().partition("\n")[0][:300]
        raise MissingSourceError(
            f"{source} is no local file or folder, and did not load from the Hugging Face hub ({reason}). "
            "Check the name (owner/name, or owner/name:configuration). Without the hub, give a local file or folder, "
            "or try the bundled sample with --data sample."
        ) from None


def _named(data: Any, name: str) -> dict[str, Split]:
    if not isinstance(data, Mapping):
        return {"train": Split(name, items=data)}
    splits: dict[str, Split] = {}
    for key, dataset in data.items():
        role = _role(str(key)) or ("train" if len(data) == 1 else None)
        if role in splits:
            raise DataError(f"{name} has several {role} splits ({', '.join(data)}). Pass the one to use, as a Dataset.")
        if role:
            splits[role] = Split(f"{name}, split {key}", items=dataset)
    return splits


def _role(name: str) -> str | None:
    """The split that a file or folder name announces; the innermost part decides."""
    for part in reversed(name.lower().split("/")):
        words = set(re.split(r"[^a-z]+", part))
        if len(roles := [role for role, names in SPLIT_NAMES.items() if words.intersection(names)]) == 1:
            return roles[0]
    return None


def _folder(folder: Path) -> dict[str, Split]:
    if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
        return _named(load_saved(folder), str(folder))
    by_role: dict[str | None, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
        if path.is_file() and file_format(path) and not hidden and not _NOT_DATA.fullmatch(path.name):
            by_role.setdefault(_role(relative.as_posix()), []).append(path)
    if not by_role:
        raise DataError(
            f"{folder} holds no JSON, CSV, TSV, xlsx or Parquet file. Point to the folder or file with the data."
        )
    if None in by_role and len(by_role) > 1:
        raise DataError(
            f"{by_role[None][0]} belongs to no split. Put train, validation or test in its name, or move it away."
        )
    for files in by_role.values():
        if len({file_format(path) for path in files}) > 1:
            raise DataError(f"{', '.join(map(str, files))} may be one data set in several formats. Keep one format.")
    return {role or "train": Split(str(folder), tuple(files)) for role, files in by_role.items()}


def load_saved(folder: Path) -> Any:
    import datasets

    try:
        return datasets.load_from_disk(str(folder))
    except Exception as error:  # JSON, Arrow and file errors
        raise DataError(f"{folder} is not a readable save_to_disk folder ({error}). Save it again.") from None
