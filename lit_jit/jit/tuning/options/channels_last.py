"""`channels_last`: images enter a network with their channels innermost, and leave it as they would have.

Convolutions follow the layout of their input. So the weights stay as they are, and the step's own code, the optimizer,
other callbacks and checkpoints never meet another layout.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lit_jit.jit.checks.comparison import Comparison, Execute, Failed, aside
from lit_jit.jit.checks.copies import Uncheckable, tensors_in
from lit_jit.jit.compat import internals
from lit_jit.jit.compat.internals import OpOverload, TorchDispatchMode, tree_map_only
from lit_jit.jit.errors import brief
from lit_jit.jit.random_state import RandomState
from lit_jit.jit.selection import selectors
from lit_jit.jit.tuning.options.base import Need, Option, RuntimeOption
from lit_jit.swap import replaced

_MOST_CHECKS = 4  # of one network, where the images' size keeps changing
_LARGE_BUFFER = 10_000


def convolutional_networks(parent: nn.Module) -> list[nn.Module]:
    """The outermost modules with several convolutions that can run on copies without anyone noticing."""
    found = []
    for child in parent.children():
        parts = list(child.modules())
        if not selectors.is_callable(child):
            found += convolutional_networks(child)
        elif sum(isinstance(part, nn.Conv2d | nn.ConvTranspose2d) for part in parts) > 1:
            found += [] if any(map(_is_watched, parts)) else [child]
    return list(dict.fromkeys(found))


def _is_watched(module: nn.Module) -> bool:
    is_special = isinstance(module, nn.SyncBatchNorm | torch.jit.ScriptModule) or internals.compiled_by_user(module)
    is_shared = hasattr(type(module), "trainer")  # a check's copies would share a LightningModule with the original
    return is_special or is_shared or internals.has_hooks(module)


_NETWORK = Need(
    lambda run: bool(convolutional_networks(run.model)),
    "the LightningModule holds no network of convolutions that is free of hooks",
)


class ChannelsLast(RuntimeOption):
    """Converts the images at the edges of each network, once a check on copies has passed for their shape."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        # What has been checked, for each network and each pattern of tensors that need gradients.
        networks = convolutional_networks(trainer.lightning_module)
        self._networks = {network: dict[tuple, set[tuple]]() for network in networks}
        self._parameters = {network: list(network.parameters()) for network in self._networks}
        if not self._networks:
            self.fault = _NETWORK.otherwise

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        with ExitStack() as stack:
            for network in self._networks:
                stack.enter_context(replaced(network, "_compiled_call_impl", self._entry(network)))
            yield

    def _entry(self, network: nn.Module) -> Callable[..., object]:
        usual = network._compiled_call_impl or network._call_impl  # noqa: SLF001

        def call(*args: object, **kwargs: object) -> object:
            images = [tensor for tensor in tensors_in([args, kwargs]) if _is_image(tensor)]
            if self.fault or not images or internals.stands_aside() or internals.obstacle():
                return usual(*args, **kwargs)
            trained = tuple(tensor.requires_grad for tensor in (*images, *self._parameters[network]))
            checked = self._networks[network].setdefault((torch.is_grad_enabled(), trained), set())
            kind = (network.training, *(image.shape for image in images))
            if kind not in checked and len(checked) < _MOST_CHECKS:
                checked.add(kind)
                with self.standing_down_on_error():
                    self.fault = _check(network, args, kwargs)
            if not self.fault:
                with self._undone_on_error(network, images[0].device):
                    return _in_channels_last(usual, args, kwargs)
            return usual(*args, **kwargs)

        return call

    @contextmanager
    def _undone_on_error(self, network: nn.Module, device: torch.device) -> Iterator[None]:
        """For a branch that no check has met. If the error is not the layout's, the usual call raises it again."""
        random = RandomState([device])
        # Statistics and counters. A large buffer is a table or a mask, and too costly to copy at every call.
        statistics = [buffer.data for buffer in network.buffers() if buffer.numel() <= _LARGE_BUFFER]
        before = [statistic.clone() for statistic in statistics]
        try:
            yield
        except RuntimeError as error:
            self.fault = f"it does not suit the model's code: {brief(error)}"
            random.apply()
            for statistic, value in zip(statistics, before, strict=True):
                statistic.copy_(value)


def _is_image(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor and tensor.layout == torch.strided and tensor.dim() == 4 and tensor.is_floating_point()
    )


def _in_channels_last(call: Callable[..., object], args: tuple, kwargs: dict[str, object]) -> object:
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


def _check(network: nn.Module, args: tuple, kwargs: dict[str, object]) -> str | None:
    layouts = set()

    def note_layouts(twin: nn.Module, output: object) -> object:
        kept = [value for part in twin.modules() for value in vars(part).values()]
        tensors = [t for t in tensors_in([output, kept]) if t.layout == torch.strided]
        layouts.add(tuple(tensor.is_contiguous() for tensor in tensors))
        return output

    def eager(twin: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        with _NoFrozenGroupNorm():
            return note_layouts(twin, twin(*args, **kwargs))

    def converted(twin: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        return note_layouts(twin, _in_channels_last(twin, args, kwargs))

    comparison = Comparison(network, args, kwargs, eager)
    with isolate_rng(include_cuda=False), aside(comparison.device):
        fault = _difference(comparison, converted)
    if not fault and len(layouts) > 1:
        return "it does not suit the model's code, which hands out activations in that layout"
    return fault


def _difference(comparison: Comparison, converted: Execute) -> str | None:
    try:
        found = comparison.mismatch(converted, other_draws=False)
        if found and comparison.random:  # masks are drawn in memory order
            comparison.dropout = False
            found = comparison.mismatch(converted, other_draws=True)
    except Uncheckable as reason:
        return f"it cannot be checked, since {reason}"
    except Failed as error:
        return f"it failed: {error}"
    except (torch.OutOfMemoryError, MemoryError):
        return "it ran out of memory"
    return found and f"it is wrong: {found}"


_LAYOUT = {"layout_optimization": True}  # which converts the layout in a graph of the whole step
CHANNELS_LAST = Option("channels_last", 30, [_NETWORK], runtime=ChannelsLast, in_compiled_step=False, inductor=_LAYOUT)
