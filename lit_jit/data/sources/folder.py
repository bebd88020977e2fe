"""A folder of data files, sorted into splits by their names."""

import re
from pathlib import Path

from lit_jit.data.errors import DataError
from lit_jit.data.sources.files import file_format
from lit_jit.data.sources.split import Split, role_of

_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|.*\.txt")


def folder_splits(folder: Path) -> dict[str, Split]:
    by_role: dict[str | None, list[Path]] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        is_hidden = any(part.startswith((".", "~$", "__")) for part in relative.parts)
        if path.is_file() and file_format(path) and not is_hidden and not _NOT_DATA.fullmatch(path.name):
            by_role.setdefault(role_of(relative.as_posix()), []).append(path)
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
