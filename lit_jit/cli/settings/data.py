"""How the data is read and batched."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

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

    def __post_init__(self) -> None:
        check_positive("global_batch_size", self.global_batch_size)
        if self.global_batch_size and self.find_batch_size:
            raise RunError(
                "find_batch_size and global_batch_size exclude each other. Search first, then set both sizes."
            )

    def batch_sizes(self, on_cpu: bool, ranks: int) -> tuple[int | None, int]:
        """Rows per device, and batches to accumulate."""
        from lit_jit.data.packing.dataset import rows_per_device
        from lit_jit.train.hardware import split_batch

        if not self.global_batch_size:
            return self.micro_batch_size, 1
        return split_batch(self.global_batch_size, self.micro_batch_size, ranks, rows_per_device(on_cpu, self.packing))

    def datamodule_arguments(self) -> dict[str, object]:
        """Every other field is an argument of `SFTDataModule`."""
        arguments = dataclasses.asdict(self)
        del arguments["global_batch_size"], arguments["find_batch_size"]
        # A user's own datamodule, written for 0.2.0, does not take these.
        unset = [name for name in ("chat_template", "split", "val_split") if arguments[name] is None]
        return {name: value for name, value in arguments.items() if name not in unset}
