"""The FLOPs of matmuls, convolutions and attention, one operator at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lit_jit.jit.compat.internals import (
    DispatchKey,
    OperatorBase,
    OpOverload,
    TorchDispatchMode,
    dispatching,
    has_native_kernel,
)

aten = torch.ops.aten
_COMPOSITE = DispatchKey.CompositeImplicitAutograd


class Flops(NamedTuple):
    forward: int = 0
    backward: int = 0  # what a backward pass through it will take

    def plus(self, other: "Flops") -> "Flops":
        return Flops(self.forward + other.forward, self.backward + other.backward)


def _attention(query: Tensor, key: Tensor, value: Tensor, *_: object) -> int:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return 2 * scores * (query.shape[-1] + value.shape[-1])


def _layer(inputs: Tensor, *others: object) -> int:
    """A fused layer multiplies each token with each of its weight matrices."""
    flat = [item for other in others for item in (other if isinstance(other, list) else [other])]
    weights = [item for item in flat if isinstance(item, torch.nn.Parameter) and item.dim() == 2]
    return 2 * (inputs.numel() // inputs.size(-1)) * sum(weight.numel() for weight in weights)


def _attention_layer(inputs: Tensor, *others: object) -> int:
    return _layer(inputs, *others) + (0 if inputs.is_nested else 4 * inputs.numel() * inputs.size(-2))


def _rnn_layer(inputs: Tensor, input_weight: Tensor, hidden_weight: Tensor, *_: object) -> int:
    return 2 * (inputs.numel() // inputs.size(-1)) * (input_weight.numel() + hidden_weight.numel())


# Those that torch's own counter takes for free.
_FORMULAS: dict[object, Callable[..., int]] = {
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,  # noqa: SLF001
    aten._native_multi_head_attention: _attention_layer,  # noqa: SLF001
    aten._transformer_encoder_layer_fwd: _attention_layer,  # noqa: SLF001
    aten.mkldnn_rnn_layer: _rnn_layer,
    aten._cudnn_rnn: _layer,  # noqa: SLF001
    aten.mv: lambda matrix, vector: 2 * matrix.numel(),
    aten.addmv: lambda bias, matrix, vector: 2 * matrix.numel(),
}
# Where the two factors of a product stand among its arguments, if not first.
_FIRST_FACTOR: dict[object, int] = {aten.addmm: 1, aten.baddbmm: 1, aten.addmv: 1}


def _count(operator: object, args: tuple, kwargs: Mapping[str, object], output: object) -> Flops:
    forward = 0
    with suppress(Exception):  # an odd layout is no reason to stop the user's step
        if operator in _FORMULAS:
            forward = int(_FORMULAS[operator](*args))
        else:
            forward = int(flop_registry[operator](*args, **kwargs, out_val=output))
    if not torch.is_grad_enabled():
        return Flops(forward)
    trained = [isinstance(value, Tensor) and value.requires_grad for value in args]
    if "attention" in str(operator) or "rnn" in str(operator):
        return Flops(forward, 2 * forward * any(trained))
    first = _FIRST_FACTOR.get(operator, 0)
    return Flops(forward, forward * sum(trained[first : first + 2]))  # each factor's gradient is such a product


class FlopWatcher(TorchDispatchMode):
    """Hands `found` the FLOPs of each operator that has some. Unlike torch's counter, it lets Dynamo compile."""

    supports_higher_order_operators = True

    def __init__(self, found: Callable[[Flops], None]) -> None:
        super().__init__()
        self._found = found

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, func: OperatorBase, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        # A mode runs with these switched off, and kernels that use conjugate views inside would then be wrong.
        with dispatching(DispatchKey.Conjugate), dispatching(DispatchKey.Negative), dispatching(DispatchKey.ZeroTensor):
            return self._run(func, args, kwargs or {})

    def _run(self, func: OperatorBase, args: tuple, kwargs: dict[str, object]) -> object:
        if not isinstance(func, OpOverload):
            return func(*args, **kwargs)
        operator = func.overloadpacket
        if operator in _FORMULAS or operator in flop_registry:
            output = func(*args, **kwargs)
            self._found(_count(operator, args, kwargs, output))
            return output
        if torch.is_inference_mode_enabled() and _is_composite(func, args):
            with self:  # inference mode hands us `linear` whole, and not the matmul inside it
                return func._op_dk(_COMPOSITE, *args, **kwargs)  # noqa: SLF001
        return func(*args, **kwargs)


def _is_composite(func: OpOverload, args: tuple) -> bool:
    plain = all(not value.is_nested for value in args if isinstance(value, Tensor))
    return plain and func.namespace == "aten" and has_native_kernel(func.name(), _COMPOSITE)
