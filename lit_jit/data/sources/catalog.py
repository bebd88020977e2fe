"""The named parts of a source, and which of them make up a split."""

from dataclasses import dataclass, field, replace

from lit_jit.data.errors import DataError
from lit_jit.data.sources.files import file_format
from lit_jit.data.sources.split import Split
from lit_jit.data.unused import listed

_ROLE_WORDS = {"train": "train", "val": "validation", "test": "test", "predict": "to predict"}


@dataclass(eq=False)
class Part:
    """One file of a folder, or one split of a data set."""

    label: str
    names: tuple[str, ...]  # that `split=` may give. The first is the one to suggest.
    role: str | None  # that its name announces
    content: Split


@dataclass
class Catalog:
    name: str
    parts: list[Part]
    is_folder: bool = False  # then the parts of one role are joined
    skipped: list[str] = field(default_factory=list)
    has_corrections: bool = False  # see `Notices`
    streams: bool = False
    _taken: dict[Part, str] = field(default_factory=dict)  # with the role that each was given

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

    def _take(self, parts: list[Part], role: str) -> Split:
        self._taken |= dict.fromkeys(parts, role)
        if not self.is_folder:
            return replace(parts[0].content, is_stream=self.streams)
        files = tuple(file for part in parts for file in part.content.files)
        if len({file_format(path) for path in files} - {".txt"}) > 1:
            raise DataError(f"{', '.join(map(str, files))} may be one data set in several formats. Keep one format.")
        return Split(self.name, files, is_stream=self.streams)

    def _names(self) -> str:
        return listed(dict.fromkeys(part.names[0] for part in self.parts)) or "none"


def _idle(part: Part) -> str:
    return f"{_ROLE_WORDS[part.role]}, not used here" if part.role else "not used"
