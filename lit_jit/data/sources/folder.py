"""A folder of data files, sorted into splits by their names."""

import re
from contextlib import closing, suppress
from pathlib import Path

from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import ReadOptions, column_key
from lit_jit.data.sources.catalog import Catalog, Part
from lit_jit.data.sources.files import file_format, read_file
from lit_jit.data.sources.split import SPLIT_NAMES, Split, role_of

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
    is_alone = not catalog.parts
    tables = [part for part in texts if _has_a_place(part, catalog.parts) and _is_table(part, options, is_alone)]
    catalog.skipped += [part.label for part in texts if part not in tables]
    catalog.parts += tables
    if not catalog.parts:
        raise DataError(
            f"{folder} holds no JSON, CSV, TSV, xlsx or Parquet file. Point to the folder or file with the data."
        )
    _rank_folders_first(catalog)
    catalog.has_corrections |= bool(tables)
    if not any(part.role for part in catalog.parts):
        for part in catalog.parts:
            part.role = "train"
            part.names += ("train",)
    return catalog


def _part(path: Path, relative: Path) -> Part:
    """With the role that its own name gives, or else its nearest subfolder's."""
    stem = Path(relative.name.removesuffix(".gz")).stem
    names = [_SHARD_NUMBER.sub("", stem), *reversed(relative.parts[:-1]), stem]
    announcing = [name for name in names if role_of(name)]
    role = role_of(announcing[0]) if announcing else None
    return Part(relative.as_posix(), (*announcing, *names), role, Split(str(path), (path,)))


def _rank_folders_first(catalog: Catalog) -> None:
    """`train/blood_test.csv` is for training. A subfolder with both `train.csv` and `test.csv` is only a container."""
    plain_roles: dict[Path, set[str | None]] = {}
    for part in catalog.parts:
        if part.role and part.names[0].lower() in SPLIT_NAMES[part.role]:
            plain_roles.setdefault(Path(part.label).parent, set()).add(part.role)
    for part in catalog.parts:
        parent = Path(part.label).parent
        announcing = [name for name in reversed(parent.parts) if role_of(name)]
        if not announcing or len(plain_roles.get(parent, ())) > 1:
            continue
        role = role_of(announcing[0])
        catalog.has_corrections |= role != part.role
        part.role = role
        part.names = (announcing[0], *(name for name in part.names if role_of(name) in (None, role)))


def _has_a_place(text: Part, others: list[Part]) -> bool:
    """Notes often lie beside data, so a .txt file never makes a folder ambiguous."""
    is_stray = any((text.role is None) != (other.role is None) for other in others)
    is_a_copy = any(other.role == text.role and other.names[-1] == text.names[-1] for other in others)
    return not is_stray and not is_a_copy


def _is_table(text: Part, options: ReadOptions, is_alone: bool) -> bool:
    """Prose can have a line that passes for a header. Beside other data, a table starts with one of several columns."""
    own = ReadOptions(options.is_header, options.encoding)
    with suppress(DataError), closing(read_file(text.content.files[0], own)) as rows:
        first, _ = next(rows, ({}, ""))
        is_plain = len(first) > 1 and not own.notices.has_skipped_lines
        is_readme = text.names[-1].lower().startswith(("readme", "licen"))
        return options.is_header([column_key(name) for name in first]) and (is_plain or (is_alone and not is_readme))
    return False
