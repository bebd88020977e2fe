"""FSDP2 for transformers models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.fsdp import FSDPModule, fully_shard

from lit_jit.lm.errors import ModelError
from lit_jit.lm.lora import base_of


def shard(model: Any, mesh: Any) -> None:
    if isinstance(model, FSDPModule):
        return
    if mesh["tensor_parallel"].size() > 1:
        raise ModelError(
            "Tensor parallelism is not supported. Use ModelParallelStrategy(data_parallel_size=<devices>, "
            "tensor_parallel_size=1, save_distributed_checkpoint=False)."
        )
    blocks = base_of(model)._no_split_modules or ()
    for module in [module for module in model.modules() if type(module).__name__ in blocks][::-1]:
        fully_shard(module, mesh=mesh["data_parallel"])
    fully_shard(model, mesh=mesh["data_parallel"])


@contextmanager
def gathered(model: Any) -> Iterator[None]:
    """Whole weights on every rank, so that ranks may generate for different numbers of steps."""
    parts = [module for module in model.modules() if isinstance(module, FSDPModule)]
    for part in parts:
        part.set_reshard_after_forward(False, recurse=False)
        part.unshard()
    try:
        yield
    finally:
        for part in parts:
            part.set_reshard_after_forward(part is not model, recurse=False)
        reshard(model)


def reshard(model: Any) -> None:
    """A forward pass with no backward leaves the outermost weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
