"""The named parts of a source, and which of them make up a split. A folder's files are sorted by their names."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from lit_jit.data.corrections import Correction
from lit_jit.data.diagnostics.notices import listed
from lit_jit.data.errors import DataError
from lit_jit.data.sources.base import ReadOptions, column_key
from lit_jit.data.sources.files import file_format, read_file
from lit_jit.data.sources.split import SPLIT_NAMES, Split, role_of

_ROLE_WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "to predict"}
_NOT_DATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json")
_SHARD_NUMBER = re.compile(r"[-_.]\d+(-of-\d+.*)?$")


@dataclass(eq=False)
class Listing:
    """One file of a folder, or one split of a data set."""

    label: str
    names: tuple[str, ...]  # that `split=` may give. The first is the one to suggest.
    role: str | None  # that its name announces
    content: Split


@dataclass
class Catalog:
    """Lists what one source holds, hands its parts out as splits, and remembers which role each part got."""

    name: str
    parts: list[Listing]
    is_folder: bool = False  # then the parts of one role are joined
    skipped: list[str] = field(default_factory=list)
    streams: bool = False
    _taken: dict[Listing, str] = field(default_factory=dict)  # with the role that each was given

    def take_named(self, name: str, role: str, setting: str) -> Split:
        parts = [part for part in self.parts if name in part.names]
        if not parts:
            raise DataError(f"{setting} is {name!r}, but {self.name} has only {self._names()}. Choose one of those.")
        return self._take(parts, role)

    def take(self, role: str, *announced: str) -> Split | None:
        """The parts that are left of the first of these announced roles that has any."""
        for wanted in announced:
            parts = [part for part in self.parts if part.role == wanted and part not in self._taken]
            if len(parts) > 1 and not self.is_folder:
                setting = "val_split" if role == "val" else "split"
                raise DataError(
                    f"{self.name} has several {_ROLE_WORDS[wanted]} splits ({self._names()}). "
                    f"Choose one, as in {setting}={parts[0].label}."
                )
            if parts:
                return self._take(parts, role)
        return None

    def take_any(self, role: str, *announced: str) -> Split:
        split = self.take(role, *announced)
        if split is None:
            raise self.no_split_error("val_split" if role == "val" else "split")
        return split

    def no_split_error(self, setting: str = "split") -> DataError:
        return DataError(
            f"{self.name} has no train split, only {self._names()}. Choose one with {setting}=, or point to one file."
        )

    def check_all_belong(self) -> None:
        """Without `split=`, a file that names no split could be meant for any."""
        strays = [part for part in self.parts if part.role is None and part not in self._taken]
        if self.is_folder and strays:
            raise DataError(
                f"{strays[0].content.name} belongs to no split. "
                "Put train, validation or test in its name, move it away, or choose with split=."
            )

    def line(self) -> str | None:
        """What became of each part. None where there was nothing to choose."""
        if len(self.parts) == 1 and not self.is_folder:
            return None
        groups: dict[str, list[str]] = {}
        for part in self.parts:
            fate = _ROLE_WORDS[self._taken[part]] if part in self._taken else _idle(part)
            groups.setdefault(fate, []).append(part.label)
        if self.skipped:
            groups["skipped"] = self.skipped
        return f"{self.name}: " + "; ".join(f"{listed(labels)} ({fate})" for fate, labels in groups.items()) + "."

    def _take(self, parts: list[Listing], role: str) -> Split:
        self._taken |= dict.fromkeys(parts, role)
        if not self.is_folder:
            return replace(parts[0].content, is_stream=self.streams)
        files = tuple(file for part in parts for file in part.content.files)
        if len({file_format(path) for path in files} - {".txt"}) > 1:
            raise DataError(f"{', '.join(map(str, files))} may be one data set in several formats. Keep one format.")
        return Split(self.name, files, is_stream=self.streams)

    def _names(self) -> str:
        return listed(dict.fromkeys(part.names[0] for part in self.parts)) or "none"


def _idle(part: Listing) -> str:
    return f"{_ROLE_WORDS[part.role]}, not used here" if part.role else "not used"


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
    Correction.TABLE_IN_TEXT_FILE.note(bool(tables))
    if not any(part.role for part in catalog.parts):
        for part in catalog.parts:
            part.role = "train"
            part.names += ("train",)
    return catalog


def _part(path: Path, relative: Path) -> Listing:
    """With the role that its own name gives, or else its nearest subfolder's."""
    stem = Path(relative.name.removesuffix(".gz")).stem
    names = [_SHARD_NUMBER.sub("", stem), *reversed(relative.parts[:-1]), stem]
    announcing = [name for name in names if role_of(name)]
    role = role_of(announcing[0]) if announcing else None
    return Listing(relative.as_posix(), (*announcing, *names), role, Split(str(path), (path,)))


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
        Correction.SPLIT_OF_FOLDER.note(role != part.role)
        part.role = role
        part.names = (announcing[0], *(name for name in part.names if role_of(name) in (None, role)))


def _has_a_place(text: Listing, others: list[Listing]) -> bool:
    """Notes often lie beside data, so a .txt file never makes a folder ambiguous."""
    is_stray = any((text.role is None) != (other.role is None) for other in others)
    is_a_copy = any(other.role == text.role and other.names[-1] == text.names[-1] for other in others)
    return not is_stray and not is_a_copy


def _is_table(text: Listing, options: ReadOptions, is_alone: bool) -> bool:
    """Prose can have a line that passes for a header. Beside other data, a table starts with one of several columns."""
    own = ReadOptions(options.is_header, options.encoding)
    with suppress(DataError), closing(read_file(text.content.files[0], own)) as rows:
        first, _ = next(rows, ({}, ""))
        is_plain = len(first) > 1 and not own.notices.has_skipped_lines
        is_readme = text.names[-1].lower().startswith(("readme", "licen"))
        return options.is_header([column_key(name) for name in first]) and (is_plain or (is_alone and not is_readme))
    return False
