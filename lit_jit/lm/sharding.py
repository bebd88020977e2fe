"""FSDP2 for transformers models."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import PreTrainedModel

from lit_jit.lm.errors import ModelError
from lit_jit.lm.internals import block_class_names
from lit_jit.lm.lora import base_of


def shard(model: PreTrainedModel, mesh: DeviceMesh) -> None:
    if isinstance(model, FSDPModule):
        return
    if mesh["tensor_parallel"].size() > 1:
        raise ModelError(
            "Tensor parallelism is not supported. Use ModelParallelStrategy(data_parallel_size=<devices>, "
            "tensor_parallel_size=1, save_distributed_checkpoint=False)."
        )
    names = block_class_names(base_of(model))
    blocks = [module for module in model.modules() if type(module).__name__ in names]
    for block in reversed(blocks):  # inner ones first
        fully_shard(block, mesh=mesh["data_parallel"])
    fully_shard(model, mesh=mesh["data_parallel"])


@contextmanager
def gathered(model: PreTrainedModel) -> Iterator[None]:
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


def reshard(model: PreTrainedModel) -> None:
    """A forward pass with no backward leaves the outermost weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def unsharded_kind(model: PreTrainedModel) -> type[PreTrainedModel]:
    return next(kind for kind in type(model).__mro__ if not issubclass(kind, FSDPModule))
