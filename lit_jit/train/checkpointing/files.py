"""Writes checkpoints atomically, and finds the one to resume from."""

import zipfile
from pathlib import Path

import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.utilities.rank_zero import rank_zero_warn
from typing_extensions import override

from lit_jit import formats
from lit_jit.atomic import atomic_path
from lit_jit.train.errors import NotFiniteError, RunError

PARTIAL_CHECKPOINTS = ".*.ckpt.partial"  # that a killed run left


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own holds a second copy in memory, writes through the temp folder, and can fail silently."""

    @override
    def save_checkpoint(self, checkpoint: dict, path: str | Path, storage_options: dict | None = None) -> None:
        if "://" in str(path) or storage_options:
            return super().save_checkpoint(checkpoint, path, storage_options)
        for name, value in checkpoint.get("state_dict", {}).items():
            # Only NaN: buffers such as masks hold infinities on purpose.
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.isnan().any():
                raise NotFiniteError(f"{name} is no longer finite")
        with atomic_path(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)

    @override
    def load_checkpoint(self, path: str | Path, map_location: object = None, weights_only: bool | None = None) -> dict:
        # Lightning's own maps with a function, with which torch cannot load 8-bit state, and 2.5's would run code.
        with get_filesystem(path).open(str(path), "rb") as file:
            return torch.load(file, "cpu", weights_only=weights_only is not False)


def checkpoint_name(step: int) -> str:
    return f"step-{step:08d}.ckpt"


def saved_in(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(folder.glob("step-" + "[0-9]" * 8 + ".ckpt"))


def read_checkpoint(path: Path) -> dict:
    """Checks every byte, since torch.load does not, and maps the tensors without reading them."""
    try:
        with zipfile.ZipFile(path) as archive:
            if part := archive.testzip():
                raise zipfile.BadZipFile(f"wrong checksum in {part}")
    except FileNotFoundError:
        raise RunError(f"The checkpoint {path} does not exist. Check the path, or use resume=True.") from None
    except Exception as error:  # zipfile raises half a dozen types for damaged input
        raise _Damaged(f"The checkpoint {path} is damaged ({error}).") from None
    try:
        checkpoint = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:
        reason = next((line for line in str(error).splitlines() if "Unsupported" in line), str(error)[:200])
        raise RunError(
            f"{path} does not load as plain tensors and values ({reason.strip()}). "
            "If you trust it, allow its classes with torch.serialization.add_safe_globals."
        ) from None
    formats.CHECKPOINT.upgrade(checkpoint, str(path), RunError)
    return checkpoint


class _Damaged(RunError):
    pass


def newest_whole(folder: Path) -> tuple[Path, dict] | None:
    for path in reversed(saved_in(folder)):
        try:
            return path, read_checkpoint(path)
        except _Damaged as error:
            rank_zero_warn(f"{error} Trying the one before it.")
    return None
