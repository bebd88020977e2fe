"""Memory: the peak, the message when it runs out, and the search for the largest batch that fits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import psutil
import torch
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.memory import is_oom_error
from lightning.pytorch.utilities.rank_zero import rank_zero_info

from lit_jit.data.order import OrderedDataModule
from lit_jit.train.errors import OutOfMemory, RunError

_LARGEST_BATCH = 8192  # where the number of rows is unknown


def peak_memory(device: torch.device) -> int:
    """Bytes: allocated on a GPU, else resident in this process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, MemoryError) and not is_oom_error(error) and "out of memory" not in str(error):
            raise
        raise OutOfMemory(
            f"Out of memory ({str(error).partition('. ')[0][:200]}). Lower micro_batch_size or seq_length, set "
            "activation_checkpointing=true, train adapters with --lora, or shard with strategy=fsdp. "
            "global_batch_size keeps the step's size while micro_batch_size falls."
        ) from error


def find_batch_size(model: LightningModule, data: LightningDataModule, trainer: Trainer) -> None:
    """Sets `data.micro_batch_size`, by Lightning's Tuner."""
    if trainer.num_devices * trainer.num_nodes > 1:
        raise RunError(
            "find_batch_size runs on one device. Search there, then pass the micro_batch_size that it finds."
        )
    if not hasattr(data, "micro_batch_size"):
        raise RunError("find_batch_size sets the datamodule's micro_batch_size, and this one has none. Add it.")
    data.micro_batch_size = 1
    rows = len(data.train_dataloader().dataset) if isinstance(data, OrderedDataModule) else _LARGEST_BATCH
    with _memory_capped() if trainer.strategy.root_device.type == "cpu" else nullcontext():
        Tuner(trainer).scale_batch_size(
            model,
            datamodule=data,
            mode="binsearch",
            init_val=1,
            steps_per_trial=2,
            batch_arg_name="micro_batch_size",
            max_val=rows,
        )
    data.micro_batch_size = max(data.micro_batch_size, 1)
    rank_zero_info(f"Using micro_batch_size={data.micro_batch_size}.")


@contextmanager
def _memory_capped() -> Iterator[None]:
    """Linux kills a process that overdraws. Under a limit, the allocation fails instead and the search can go on."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(0.9 * psutil.virtual_memory().available)
    existing = [value for value in before if value > 0]
    hard_limit = before[1]
    resource.setrlimit(resource.RLIMIT_DATA, (min([limit, *existing]), hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
