"""The datamodule's sources as parts, each of which is read, split and tokenized by itself."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lit_jit.data.errors import DataError
from lit_jit.data.mix import Mix
from lit_jit.data.sources import Selection, Source, Sources, Streamed
from lit_jit.data.sources.base import ReadOptions
from lit_jit.data.sources.hub import Loaded, LoadedStream

ValSource = Source | Mapping[str, Source]


@dataclass(frozen=True)
class Part:
    name: str | None  # None for the only one
    selection: Selection
    holds_out: bool = True  # where it has no validation data


@dataclass(frozen=True)
class AllSources:
    source: Source | Mix
    val_source: ValSource | None
    split: str | None
    val_split: str | None

    @property
    def shares(self) -> tuple[float, ...]:
        return self.source.shares if isinstance(self.source, Mix) else ()

    @property
    def training(self) -> dict[str, Sources]:
        """By name. In a mix, a split's name is for the sources that have several."""
        own_val_split = self.val_split if self.val_source is None else None
        is_mix = isinstance(self.source, Mix)
        named = by_name(self.source.sources if isinstance(self.source, Mix) else [self.source])
        return {name: Sources(source, None, self.split, own_val_split, is_mix) for name, source in named.items()}

    def select(self, stage: str, options: ReadOptions) -> list[Part]:
        named = self._named_validation()
        if not isinstance(self.source, Mix) and named is None:
            sources = Sources(self.source, self.val_source, self.split, self.val_split)
            return [Part(None, sources.select(stage, options))]
        has_own = self.val_source is not None
        parts = [
            Part(name, sources.select(stage, options, validates=not has_own), holds_out=not has_own)
            for name, sources in self.training.items()
        ]
        if isinstance(self.source, Mix) and any(part.selection.has_stream for part in parts):
            raise DataError("A mix cannot hold a stream. Join the streams with datasets.interleave_datasets instead.")
        if not has_own or stage == "predict" or any("test" in part.selection.splits for part in parts):
            return parts
        for name, source in (named or {None: self.val_source}).items():
            sources = Sources(source, source, None, self.val_split, named is not None)
            parts.append(Part(name, sources.select_validation(options)))
        return parts

    def _named_validation(self) -> dict | None:
        named = self.val_source
        if isinstance(named, Mix):
            raise DataError("val_source is a Mix. Give a dict of named sources, each of which gets its own loss.")
        if not isinstance(named, Mapping) or isinstance(named, Loaded | LoadedStream):
            return None
        if not named:
            raise DataError("val_source is an empty dict. Give a name and a source for each validation set, or None.")
        return {str(name): source for name, source in named.items()}


def by_name(sources: Sequence[Source]) -> dict[str, Source]:
    """A file goes by its name without endings. Any other source, or one whose name is taken, gets its number too."""
    named: dict[str, Source] = {}
    for number, source in enumerate(sources, 1):
        path = source.source if isinstance(source, Streamed) else source
        name = Path(path).name.partition(".")[0] if isinstance(path, str | os.PathLike) else ""
        while not name or name in named:
            name = f"{name or 'source'}_{number}"
        named[name] = source
    return named
