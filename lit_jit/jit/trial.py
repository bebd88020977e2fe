"""Runs a module eagerly and compiled, on throwaway copies of it and its inputs, and compares the results."""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_jit.jit import dynamo
from lit_jit.jit.random_state import RandomState
from lit_jit.matmuls import rounds_fp32

Runner = Callable[[nn.Module, tuple, dict[str, object]], object]
Result = dict[str, Tensor]
Change = Callable[[Tensor], Tensor]
Value = TypeVar("Value")

_TOLERANCE_FULL = 2e-3
_TOLERANCE_HALF = 3e-2
_HALF = (torch.float16, torch.bfloat16)
_NUDGE = 5e-5  # far above rounding, so that it is sure to flip more ReLUs than rounding does
_STEADY_SIZE = 256  # the norm of a smaller tensor's noise is itself too noisy to go by


class Trial:
    def __init__(self, module: nn.Module, args: tuple, kwargs: dict[str, object], eager: Runner) -> None:
        self.original = (module, args, kwargs)
        self.eager = eager
        tensors = tensors_in([list(module.parameters()), args, kwargs])
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.half = torch.is_autocast_enabled(self.device.type) or any(t.dtype in _HALF for t in tensors)
        self.dropout = True
        self.random = False  # whether eager draws random numbers
        self.draws_alike = True  # whether the compiled code leaves the same random state

    def forked_rng(self) -> AbstractContextManager[None]:
        return RandomState([self.device]).restored()

    def mismatch(self, compiled: Runner, slack: Mapping[str, float] | None = None) -> str | None:
        """`slack` widens the tolerance for each result, as a share of its size."""
        before = RandomState([self.device])
        with before.restored():
            expected = self._run(self.eager)[0]
            self.random = not before.is_current()
            after = RandomState([self.device])
        with before.restored():
            actual = self._run(compiled)[0]
            self.draws_alike = after.is_current()
        exact = expected
        tolerance = _TOLERANCE_FULL
        if self.half or rounds_fp32(self.device, convolutions=True):
            # Rounding differs between the two, so each is measured against full precision.
            with self.forked_rng(), torch.autocast(self.device.type, enabled=False):
                exact = self._run(self.eager, _widened)[0]
            tolerance = _TOLERANCE_HALF
        if actual.keys() != expected.keys():
            return f"{', '.join(sorted(actual.keys() ^ expected.keys()))} exists in only one of eager and compiled"
        scales = _scales(exact)
        for name, value in exact.items():
            if actual[name].shape != value.shape:
                return f"{name} has shape {tuple(actual[name].shape)}, and {tuple(value.shape)} in eager"
            error = _norm(actual[name] - value) / scales[name]
            eagers_error = _norm(expected[name] - value) / scales[name]
            allowed = tolerance + 3 * eagers_error + (slack or {}).get(name, 0.0)
            finite = torch.equal(actual[name].isfinite(), expected[name].isfinite())
            if not finite or error > allowed:
                return f"{name} differs from eager by {error:.2g} of its size"
        return None

    def noise(self, other_draws: bool) -> dict[str, float]:
        """How far eager's own results move under slightly other rounding, and under other random numbers if asked."""
        generator = torch.Generator().manual_seed(0)

        def nudged(tensor: Tensor) -> Tensor:
            if tensor.is_floating_point() and tensor.layout == torch.strided and tensor.is_contiguous():
                tensor.mul_(1 + _NUDGE * torch.randn(tensor.shape, generator=generator).to(tensor))
            return tensor

        before = RandomState([self.device])
        with before.restored():
            first = self._run(self.eager)[0]
            with nullcontext() if other_draws else before.restored():
                second = self._run(self.eager, nudged)[0]
        moved = {name: _norm(second[name] - first[name]) / scale for name, scale in _scales(first).items()}
        most = max(moved.values(), default=0.0)
        return {name: moved[name] if value.numel() >= _STEADY_SIZE else most for name, value in first.items()}

    def seconds(self, runner: Runner) -> float:
        return min(self._run(runner)[1] for _ in range(3))

    def _run(self, runner: Runner, change: Change | None = None) -> tuple[Result, float]:
        copies: dict[int, object] = {}
        module, args, kwargs = _clone(self.original, copies, change)
        if not self.dropout:
            for part in module.modules():
                part.training &= hasattr(part, "running_mean")  # batch statistics are not random
        leaves = {f"gradient of input {i}": t for i, t in enumerate(tensors_in([args, kwargs]))}
        leaves |= {f"gradient of {name}": p for name, p in module.named_parameters()}
        leaves = {name: t for name, t in leaves.items() if t.requires_grad}
        start = self._now()
        outputs = tensors_in(runner(module, args, kwargs))
        seconds = self._now() - start
        result = {f"output {i}": t for i, t in enumerate(outputs)}
        outputs = [t for t in outputs if t.requires_grad]
        if outputs and leaves:
            generator = torch.Generator().manual_seed(0)
            directions = [torch.randn(t.shape, generator=generator).to(t) for t in outputs]
            start = self._now()
            with torch.autocast(self.device.type, enabled=False):
                gradients = torch.autograd.grad(outputs, list(leaves.values()), directions, materialize_grads=True)
            seconds += self._now() - start
            result |= zip(leaves, gradients, strict=True)
        result |= {f"buffer {name}": t for name, t in module.named_buffers()}
        # A graph gets the buffers that it updates as inputs.
        inputs = enumerate(tensors_in([args, kwargs]))
        result |= {f"input {i}": t for i, t in inputs if not isinstance(t, nn.Parameter)}
        return {name: _comparable(tensor) for name, tensor in result.items()}, seconds

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def _scales(results: Result) -> dict[str, float]:
    """A result that is zero in theory is all rounding, as a running mean behind another batch norm is.

    So a gradient is judged against the other gradients, and a buffer against numbers of an ordinary size.
    """
    norms = {name: max(_norm(value), 1e-30) for name, value in results.items()}
    for name, value in results.items():
        if name.startswith(("buffer", "input")):
            norms[name] = max(norms[name], 1e-2 * value.numel() ** 0.5)
    gradients = {name: norm for name, norm in norms.items() if name.startswith("gradient")}
    floor = 1e-2 * max(gradients.values(), default=0.0)
    return norms | {name: max(norm, floor) for name, norm in gradients.items()}


def _comparable(tensor: Tensor) -> Tensor:
    """Dense, and in fp32 or wider."""
    return tensor.detach().to_dense().to(torch.result_type(tensor, torch.ones(1)))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


def tensors_in(tree: object) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in(vars(leaf))
    return found


def _clone(value: Value, copies: dict[int, object], change: Change | None) -> Value:
    """Copy tensors and whatever holds them. `deepcopy` refuses activations and FSDP modules, and copies configs."""
    if id(value) in copies:
        return cast(Value, copies[id(value)])
    if isinstance(value, Tensor):
        wanted = value.requires_grad
        data = dynamo.copy_with_strides(value.detach())
        data = change(data) if change else data
        if isinstance(value, nn.Parameter):
            copies[id(value)] = nn.Parameter(data, wanted)
        else:  # not a leaf, so that the module may change it in place
            copies[id(value)] = dynamo.copy_with_strides(data.requires_grad_()) if wanted else data
    elif isinstance(value, tuple):
        items = [_clone(item, copies, change) for item in value]
        kind = type(value)
        is_named = hasattr(value, "_fields")
        copies[id(value)] = kind(*items) if is_named else kind(items)
    elif isinstance(value, list):
        copies[id(value)] = [_clone(item, copies, change) for item in value]
    elif isinstance(value, dict):
        copies[id(value)] = mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _clone(item, copies, change)
    elif _is_stateful(value):
        copies[id(value)] = twin = object.__new__(type(value))
        vars(twin).update({key: _clone(item, copies, change) for key, item in vars(value).items()})
        vars(twin).pop("_compiled_call_impl", None)
    else:
        return value
    return cast(Value, copies[id(value)])


def _is_stateful(value: object) -> bool:
    if isinstance(value, nn.Module):
        return not hasattr(type(value), "trainer")  # a reference back to the LightningModule is not part of the block
    if isinstance(value, type) or not hasattr(value, "__dict__") or callable(value):
        return False
    is_cache = hasattr(value, "update") and not hasattr(value, "to_dict")  # a config has both
    return is_cache or bool(tensors_in(vars(value)))
