"""`bf16` and `tf32`: fewer bits in a network's products, with permission. Its weights and outputs stay fp32."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lit_jit.jit.checks.copies import tensors_in
from lit_jit.jit.compat.internals import autocast_depth, tree_map_only
from lit_jit.jit.measure.user_code import read_user_code
from lit_jit.jit.tuning.options.base import CUDA, Need, Option
from lit_jit.jit.tuning.options.networks import Call, NetworkOption, attribute_tables, networks_in, reachable
from lit_jit.kernels.hardware import has_bf16
from lit_jit.lightning_internals import callbacks_of
from lit_jit.tolerances import rounds_fp32


def _has_fp32_matrices(module: nn.Module) -> bool:
    weights = list(module.parameters())
    is_plain = all(type(weight) is nn.Parameter and weight.dtype == torch.float32 for weight in weights)
    return is_plain and any(weight.dim() > 1 for weight in weights)


_NETWORK = Need(
    lambda run: bool(networks_in(run.model, _has_fp32_matrices)),
    "the LightningModule holds no network that has plain fp32 weights and is free of hooks",
)
_FP32 = Need(lambda run: run.trainer.precision == "32-true", "the Trainer does not run in fp32")


class _FewerBits(NetworkOption):
    rounds = True

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, networks_in(trainer.lightning_module, _has_fp32_matrices))
        self._device_type = trainer.strategy.root_device.type
        if trainer.precision != "32-true":
            self.fault = _FP32.otherwise
        elif not self._networks:
            self.fault = _NETWORK.otherwise

    def watch(self, is_batch_over: bool) -> None:
        if is_batch_over and self._is_training() and not self.was_changed:
            self.fault = self.fault or "the step calls no network through its forward"


class Bf16(_FewerBits):
    """Autocast around each network, whose outputs are widened again."""

    leak = "in bf16"

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._takes_gradients_at = read_user_code(trainer.lightning_module, callbacks_of(trainer)).takes_gradients_at

    def takes(self, tensor: Tensor) -> bool:
        """An autocast block of the step's own decides, also one that switches it off."""
        return not autocast_depth()

    def changed(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        with torch.autocast(self._device_type, torch.bfloat16):
            output = call(*args, **kwargs)
        tensors = tensors_in(output)
        if all(tensor.dtype != torch.bfloat16 for tensor in tensors):
            return output  # rebuilding a container would lose any attribute that is no field of it
        # No other output depends on a widened one.
        if self._takes_gradients_at and sum(tensor.requires_grad for tensor in tensors) > 1:
            raise RuntimeError(f"{self._takes_gradients_at} may take the gradient of one output by another")
        return tree_map_only(Tensor, _widened, output)

    def inspect(self, parts: list[nn.Module], results: object) -> None:
        """A branch that no check has met may let some out."""
        kept = (value for table in attribute_tables(parts) for value in table.values() if isinstance(value, Tensor))
        if any(tensor.dtype == torch.bfloat16 for tensor in (*reachable(results), *kept)):
            raise RuntimeError("an activation would leave the network in bf16")


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


class Tf32(_FewerBits):
    """The setting is the process's, and has to last through the backward pass. So it is put back after the batch."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._usual = "highest"

    @contextmanager
    def applied(self, batch: object) -> Iterator[None]:
        self._usual = torch.get_float32_matmul_precision()
        backends = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
        settings = [backend.fp32_precision for backend in backends]
        try:
            with super().applied(batch):
                yield
        finally:
            torch.set_float32_matmul_precision(self._usual)
            for backend, setting in zip(backends, settings, strict=True):
                backend.fp32_precision = setting

    def changed(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        torch.set_float32_matmul_precision("high")
        return call(*args, **kwargs)

    def unchanged(self, call: Call, args: tuple, kwargs: dict[str, object]) -> object:
        torch.set_float32_matmul_precision(self._usual)
        return call(*args, **kwargs)


_HAS_BF16 = Need(lambda run: has_bf16(run.model.device), "the hardware has no bf16 of its own")
_HAS_TF32 = Need(lambda run: torch.cuda.get_device_capability(run.model.device) >= (8, 0), "the GPU has no TF32")
_TF32_OFF = Need(lambda run: not rounds_fp32(run.model.device), "TF32 is on already")

BF16 = Option(
    "bf16",
    34,
    (_FP32, _HAS_BF16, _NETWORK),
    shortens=lambda shares: 0.6 * shares.products,
    runtime=Bf16,
    needs_permission=True,
    in_evaluation=True,
    in_compiled_step=False,
    changes_graphs=True,
)
TF32 = Option(
    "tf32",
    32,
    (_FP32, CUDA, _HAS_TF32, _TF32_OFF, _NETWORK),
    shortens=lambda shares: 0.5 * (shares.matmul + shares.other_products),  # cuDNN's convolutions use it by default
    runtime=Tf32,
    needs_permission=True,
    in_evaluation=True,
    in_compiled_step=False,
    changes_graphs=True,
)
