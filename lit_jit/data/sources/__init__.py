"""source -> rows: what a path, a hub id or an object holds, split by split."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from lit_jit.data.errors import DataError, MissingSourceError
from lit_jit.data.sample import sample_path
from lit_jit.data.sources.base import ReadOptions
from lit_jit.data.sources.catalog import Catalog, Listing, folder_catalog
from lit_jit.data.sources.hub import Loaded, LoadedStream, is_saved, load_from_hub, load_saved
from lit_jit.data.sources.split import Split, role_of


@dataclass(frozen=True)
class Streamed:
    """A hub id or a path that is read as training goes."""

    source: str


# LightningCLI tries these in order, and turns anything into a path.
Source: TypeAlias = str | Sequence[Mapping] | Loaded | LoadedStream | Streamed | os.PathLike


@dataclass
class ChosenSplits:
    """The splits that one of the Trainer's stages reads, by their role in it."""

    splits: dict[str, Split]
    catalogs: list[Catalog]

    @property
    def has_stream(self) -> bool:
        return any(split.is_stream for split in self.splits.values())

    def lines(self) -> list[str]:
        return [line for catalog in self.catalogs if (line := catalog.line())]


@dataclass(frozen=True)
class Sources:
    """A source, its validation source and the names of their splits. It chooses the splits for each stage."""

    source: Source
    val_source: Source | None = None
    split: str | None = None
    val_split: str | None = None
    is_one_of_several: bool = False  # the splits' names are then for those sources that have splits

    def select(self, stage: str, options: ReadOptions, validates: bool = True) -> ChosenSplits:
        catalog = _open(self.source, options)
        return self._for(catalog)._select(catalog, stage, options, validates)  # noqa: SLF001

    def select_validation(self, options: ReadOptions) -> ChosenSplits:
        catalog = _open(self.source, options)
        selection = ChosenSplits({}, [catalog])
        name = self._for(catalog).val_split
        split = self._validation(selection) if name is None else catalog.take_named(name, "val", "val_split")
        selection.splits = {"val": split} if split else {}
        return selection

    def first_split(self, options: ReadOptions) -> Split:
        catalog = _open(self.source, options)
        return self._for(catalog)._main(catalog, "train", "train", "val", "test")  # noqa: SLF001

    def _for(self, catalog: Catalog) -> "Sources":
        has_no_splits = self.is_one_of_several and len(catalog.parts) == 1
        return replace(self, split=None, val_split=None) if has_no_splits else self

    def _select(self, catalog: Catalog, stage: str, options: ReadOptions, validates: bool) -> ChosenSplits:
        if stage == "predict":
            return ChosenSplits({"predict": self._main(catalog, "predict", "test", "train", "val")}, [catalog])
        has_one_test = self.val_split is None or len({p.names[0] for p in catalog.parts if p.role == "test"}) == 1
        if stage == "test" and has_one_test and (test := catalog.take("test", "test")):
            return ChosenSplits({"test": test}, [catalog])
        selection = ChosenSplits(
            {}, [catalog] if self.val_source is None else [catalog, _open(self.val_source, options)]
        )
        splits = selection.splits
        if self.split is not None:
            splits["train"] = catalog.take_named(self.split, "train", "split")
        if self.val_split is not None:
            splits["val"] = selection.catalogs[-1].take_named(self.val_split, "val", "val_split")
        if self.split is None:
            catalog.check_all_belong()
            if train := catalog.take("train", "train"):
                splits["train"] = train
            elif stage == "fit":
                raise catalog.no_split_error()
        if validates and "val" not in splits and (validation := self._validation(selection)):
            splits["val"] = validation
        if validates and not splits:
            splits["val"] = catalog.take_any("val", "test")
        selection.splits = dict(sorted(splits.items()))  # "train" is read first
        return selection

    def _main(self, catalog: Catalog, role: str, *announced: str) -> Split:
        if self.split is not None:
            return catalog.take_named(self.split, role, "split")
        if self.val_split is None:
            catalog.check_all_belong()
        return catalog.take_any(role, *announced)

    def _validation(self, selection: ChosenSplits) -> Split | None:
        catalog = selection.catalogs[-1]
        if self.val_source is None:
            return catalog.take("val", "val")
        catalog.check_all_belong()
        return catalog.take_any("val", "val", "test", "train")


def _open(source: Source, options: ReadOptions) -> Catalog:
    if isinstance(source, str | os.PathLike):
        return _open_name(source, options)
    if isinstance(source, Streamed):
        return replace(_open_name(source.source, options, streaming=True), streams=True)
    if isinstance(source, LoadedStream):
        return replace(_loaded(source, "the stream"), streams=True)
    if isinstance(source, list | tuple):
        return _whole(Split("the list", items=source))
    if isinstance(source, Loaded):
        return _loaded(source, "the data set")
    raise DataError(
        f"The source is a {type(source).__name__}. Give a path, a hub id, a list of dicts, a datasets.Dataset or an "
        "IterableDataset, which datasets.IterableDataset.from_generator makes of a generator function."
    )


def _open_name(source: str | os.PathLike, options: ReadOptions, streaming: bool = False) -> Catalog:
    if not os.fspath(source).strip():
        raise MissingSourceError("The data source is empty. Give a file, a folder or a hub id.")
    path = Path(source).expanduser()
    if source == "sample" and not path.exists():
        path = sample_path()
    if path.is_dir():
        return _loaded(load_saved(path), str(path)) if is_saved(path) else folder_catalog(path, options)
    if path.is_file():
        return _whole(Split(str(path), (path,)))
    if path.exists():
        raise DataError(f"{path} is not a regular file, and the data is read twice. Save it to a file first.")
    return _loaded(load_from_hub(source, {"streaming": True} if streaming else {}), str(source))


def _whole(split: Split) -> Catalog:
    """A source with no splits is all "train"."""
    return Catalog(split.name, [Listing("train", ("train",), "train", split)])


def _loaded(data: Loaded | LoadedStream, name: str) -> Catalog:
    if not isinstance(data, Mapping):
        return _whole(_split_of(data, name))
    parts = []
    for key, dataset in data.items():
        role = role_of(str(key)) or ("train" if len(data) == 1 else None)
        parts.append(Listing(str(key), (str(key),), role, _split_of(dataset, f"{name}, split {key}")))
    return Catalog(name, parts)


def _split_of(data: Loaded | LoadedStream, name: str) -> Split:
    return Split(name, dataset=data) if isinstance(data, Loaded) else Split(name, stream=data)
