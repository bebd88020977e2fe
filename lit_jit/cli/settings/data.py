"""How the data is read and batched."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Literal

import fiddle as fdl

import lit_jit
from lit_jit.cli.settings.base import check_positive, setting
from lit_jit.train.errors import RunError


@dataclass(frozen=True)
class DataSettings:
    """Data"""

    packing: Literal["shared", "packed", "padded"] = setting("shared", "how examples are laid out in rows")
    seq_length: int | None = setting(None, "tokens in a row; none chooses from the data")
    micro_batch_size: int | None = setting(None, "rows per device; none chooses from the hardware")
    global_batch_size: int | None = setting(None, "rows per optimizer step, from which accumulation follows")
    find_batch_size: bool = setting(False, "search for the largest micro_batch_size that fits")
    val_fraction: float = setting(0.1, "the share held out where there is no validation data")
    shuffle: bool = setting(True, "give the rows a new order in each epoch")
    weight_column: str | None = setting(None, "a column that weights each example")
    encoding: str | None = setting(None, "of text files that are neither Unicode nor cp1252")
    special_tokens: bool = setting(False, "read a special token's spelling in a cell as that token")
    chat_template: bool | str | None = setting(None, "true, a chat model's name or a .jinja file: train as chats")
    split: str | None = setting(None, "the name of the split to train on")
    val_split: str | None = setting(None, "the name of the split to validate on")
    mix: str | None = setting(None, "for a repeated --data: all, or each source's share of the examples, as in 3,1")
    streaming: bool = setting(False, "read the data while training, in bounded memory; it needs --max-steps")

    def __post_init__(self) -> None:
        check_positive("global_batch_size", self.global_batch_size)
        if self.global_batch_size and self.find_batch_size:
            raise RunError(
                "find_batch_size and global_batch_size exclude each other. Search first, then set both sizes."
            )

    def batch_sizes(self, on_cpu: bool, ranks: int) -> tuple[int | None, int]:
        """Rows per device, and batches to accumulate."""
        from lit_jit.data.packing.batches import rows_per_device
        from lit_jit.train.hardware import split_batch

        if not self.global_batch_size:
            return self.micro_batch_size, 1
        return split_batch(self.global_batch_size, self.micro_batch_size, ranks, rows_per_device(on_cpu, self.packing))

    def sources(self, source: object, val_source: object) -> dict[str, object]:
        """What `mix` and `streaming` change among the datamodule's arguments."""
        from lit_jit.data.prepare.preparing import by_name

        changes: dict[str, object] = {}
        if isinstance(source, list) and len(source) == 1 and _are_names(source):
            source = changes["source"] = source[0]
        if self.mix is None and _are_names(source):
            raise RunError("There are several sources of data. Add mix=all, or their shares, as in mix=3,1.")
        if self.mix is not None:
            sources = source if isinstance(source, list) and _are_names(source) else [source]
            mixed = list(zip(map(self._streamed, sources), self._shares(len(sources)), strict=True))
            changes["source"] = fdl.Config(lit_jit.Mix, mixed) if len(mixed) > 1 else mixed[0][0]
        elif self.streaming:
            changes["source"] = self._streamed(source)
        if isinstance(val_source, list) and _are_names(val_source):
            changes["val_source"] = by_name(val_source)
        if self.streaming and val_source is not None:
            named = changes.get("val_source", val_source)
            streamed = {name: self._streamed(own) for name, own in named.items()} if type(named) is dict else None
            changes["val_source"] = streamed or self._streamed(named)
        return changes

    def _streamed(self, source: object) -> object:
        from lit_jit.data.sources import Streamed

        return Streamed(os.fspath(source)) if self.streaming and isinstance(source, str | os.PathLike) else source

    def _shares(self, count: int) -> list[float] | list[None]:
        if str(self.mix).lower() == "all":
            return [None] * count
        try:
            shares = [float(share) for share in str(self.mix).split(",")]
        except ValueError:
            raise RunError(f"mix is {self.mix!r}. Give all, or a number for each source, as in mix=3,1.") from None
        if len(shares) != count:
            raise RunError(
                f"mix={self.mix} has {len(shares)} share(s), but there are {count} source(s). "
                "Give one share for each --data, or mix=all."
            )
        return shares

    def datamodule_arguments(self) -> dict[str, object]:
        """Every other field is an argument of `SFTDataModule`."""
        arguments = dataclasses.asdict(self)
        for name in ("global_batch_size", "find_batch_size", "mix", "streaming"):
            del arguments[name]
        # A user's own datamodule, written for 0.2.0, does not take these.
        unset = [name for name in ("chat_template", "split", "val_split") if arguments[name] is None]
        return {name: value for name, value in arguments.items() if name not in unset}


def _are_names(source: object) -> bool:
    """A list may also hold rows."""
    return isinstance(source, list) and bool(source) and all(isinstance(item, str | os.PathLike) for item in source)
