"""Runs a model with 16-bit weights in fp32, without an fp32 copy of it.

In bf16 a deep model's own rounding moves its logits by a tenth, which would hide a wrong export or condemn a right one.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from lit_jit.lm.quantize import is_quantized_layer
from lit_jit.swap import replaced

# These refuse mixed types. Every other operator promotes by itself.
_NEED_ONE_TYPE = {"addmm", "baddbmm", "bmm", "conv1d", "einsum", "layer_norm", "matmul", "mm", "rms_norm", "__matmul__"}
_NEED_ONE_TYPE |= {"grouped_mm", "_grouped_mm", "index_add_", "scaled_dot_product_attention"}
_ROWS_AT_ONCE = 1024  # of a weight, so that a large head is not copied whole


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype.itemsize >= 4:
        return F.linear(_wide(input), weight, bias)
    output = input.new_empty(*input.shape[:-1], len(weight), dtype=torch.float32)
    wide = torch.empty_like(weight[:_ROWS_AT_ONCE], dtype=torch.float32)  # one buffer, or the heap would fragment
    for rows, result in zip(weight.split(_ROWS_AT_ONCE), output.split(_ROWS_AT_ONCE, dim=-1), strict=True):
        result.copy_(F.linear(_wide(input), wide[: len(rows)].copy_(rows)))
    return output if bias is None else output + bias


class _Widening(TorchFunctionMode):
    def __torch_function__(self, func: Callable, types: tuple, args: tuple = (), kwargs: dict | None = None) -> object:
        kwargs = kwargs or {}
        if func is F.linear:
            return _linear(*args, **kwargs)
        if func is F.embedding:
            return _wide(func(*args, **kwargs))
        if getattr(func, "__name__", "") in _NEED_ONE_TYPE:
            args, kwargs = tree_map_only(Tensor, _wide, (args, kwargs))
        return func(*args, **kwargs)


@contextmanager
def computing_in_fp32(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in filter(is_quantized_layer, model.modules()):
            stack.enter_context(replaced(layer, "compute_dtype", torch.float32))
            if layer.bias is not None:  # bitsandbytes casts it in place
                stack.callback(setattr, layer.bias, "data", layer.bias.data)
        stack.enter_context(_Widening())
        yield
