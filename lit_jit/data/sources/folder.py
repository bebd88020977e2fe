"""A folder of data files, sorted into splits by their names."""

import re
from contextlib import closing, suppress
from pathlib import Path

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import ReadOptions, column_key
from lit_jit.data.sources.catalog import Catalog, Part
from lit_jit.data.sources.files import file_format, read_file
from lit_jit.data.sources.split import Split, role_of

_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+.*)?$")


def folder_catalog(folder: Path, options: ReadOptions) -> Catalog:
    catalog = Catalog(str(folder), [], is_folder=True)
    texts = []
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        if not path.is_file() or any(part.startswith(".") for part in relative.parts):
            continue
        is_temporary = any(part.startswith(("~$", "__")) for part in relative.parts)
        if is_temporary or not file_format(path) or _NOT_DATA.fullmatch(path.name):
            catalog.skipped.append(relative.as_posix())
        elif file_format(path) == ".txt":
            texts.append(_part(path, relative))
        else:
            catalog.parts.append(_part(path, relative))
    tables = [part for part in texts if _has_a_place(part, catalog.parts) and _is_table(part.content.files[0], options)]
    catalog.skipped += [part.label for part in texts if part not in tables]
    catalog.parts += tables
    if not catalog.parts:
        raise DataError(
            f"{folder} holds no JSON, CSV, TSV, xlsx or Parquet file. Point to the folder or file with the data."
        )
    catalog.has_corrections = bool(tables) or any(_file_contradicts_folder(part) for part in catalog.parts)
    if not any(part.role for part in catalog.parts):
        for part in catalog.parts:
            part.role = "train"
            part.names += ("train",)
    return catalog


def _part(path: Path, relative: Path) -> Part:
    stem = Path(relative.name.removesuffix(".gz")).stem
    by_rank = [*reversed(relative.parts[:-1]), _SHARD_NUMBER.sub("", stem), stem]  # the nearest subfolder first
    announcing = [name for name in by_rank if role_of(name)]
    role = role_of(announcing[0]) if announcing else None
    return Part(relative.as_posix(), (*announcing, *by_rank), role, Split(str(path), (path,)))


def _file_contradicts_folder(part: Part) -> bool:
    return role_of(part.names[-1]) not in (None, part.role)


def _has_a_place(text: Part, others: list[Part]) -> bool:
    """Notes often lie beside data, so a .txt file never makes a folder ambiguous."""
    is_stray = any((text.role is None) != (other.role is None) for other in others)
    is_a_copy = any(other.role == text.role and other.names[-1] == text.names[-1] for other in others)
    return not is_stray and not is_a_copy


def _is_table(path: Path, options: ReadOptions) -> bool:
    with suppress(DataError), closing(read_file(path, ReadOptions(options.is_header, options.encoding))) as rows:
        first, _ = next(rows, ({}, ""))
        return options.is_header([column_key(name) for name in first])
    return False
