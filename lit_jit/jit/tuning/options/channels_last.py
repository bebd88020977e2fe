"""`channels_last`: images enter a network with their channels innermost, and leave it as they would have.

Convolutions follow the layout of their input. So the weights stay as they are, and the step's own code, the optimizer,
other callbacks and checkpoints never meet another layout.
"""

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_jit.jit.checks.copies import Uncheckable, tensors_in
from lit_jit.jit.compat.internals import OpOverload, TorchDispatchMode, tree_map_only
from lit_jit.jit.tuning.options.base import Need, Option
from lit_jit.jit.tuning.options.networks import Call, NetworkOption, networks_in


def _has_convolutions(module: nn.Module) -> bool:
    return sum(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in module.modules()) > 1


_NETWORK = Need(
    lambda run: bool(networks_in(run.model, _has_convolutions)),
    "the LightningModule holds no network of convolutions that is free of hooks",
)


class ChannelsLast(NetworkOption):
    """Converts the images at the edges of each network."""

    leak = "in that layout"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, networks_in(trainer.lightning_module, _has_convolutions))
        if not self._networks:
            self.fault = _NETWORK.otherwise

    def changed(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        return _in_channels_last(call, args, kwargs)

    def unchanged(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        with _NoFrozenGroupNorm():
            return call(*args, **kwargs)

    def takes(self, tensor: Tensor) -> bool:
        return _is_image(tensor)

    def form_of(self, tensor: Tensor) -> object:
        return tensor.is_contiguous()


def _is_image(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor and tensor.layout == torch.strided and tensor.dim() == 4 and tensor.is_floating_point()
    )


def _in_channels_last(call: Call, args: tuple, kwargs: dict[str, object]) -> object:
    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(memory_format=torch.channels_last) if _is_image(tensor) else tensor

    def convert_back(tensor: Tensor) -> Tensor:
        is_converted = _is_image(tensor) and tensor.is_contiguous(memory_format=torch.channels_last)
        return tensor.contiguous() if is_converted else tensor

    args, kwargs = tree_map_only(Tensor, convert, (args, kwargs))
    output = call(*args, **kwargs)
    # Rebuilding a container would lose any attribute that is no field of it.
    needs_converting = any(_is_image(tensor) and not tensor.is_contiguous() for tensor in tensors_in(output))
    return tree_map_only(Tensor, convert_back, output) if needs_converting else output


class _NoFrozenGroupNorm(TorchDispatchMode):
    """On a CPU, GroupNorm's backward crashes the process on a channels_last input that needs no gradient.

    No check would survive that, so the eager pass, which comes first, looks out for it. We know of no upstream report.
    Remove this once `test_group_norm_behind_a_frozen_layer` passes without it.
    """

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if func is torch.ops.aten.native_group_norm.default and args[0].is_cpu and not args[0].requires_grad:
            has_backward = any(weight is not None and weight.requires_grad for weight in args[1:3])
            if has_backward and torch.is_grad_enabled():
                raise Uncheckable("a GroupNorm gets an input with no gradient, which would crash in that layout")
        return func(*args, **(kwargs or {}))


_LAYOUT = {"layout_optimization": True}  # which converts the layout in a graph of the whole step
CHANNELS_LAST = Option(
    "channels_last",
    30,
    [_NETWORK],
    shortens=lambda shares: (shares.convolution + shares.pointwise) / 3 + shares.pooling,
    runtime=ChannelsLast,
    in_compiled_step=False,
    in_evaluation=True,
    inductor=_LAYOUT,
)
