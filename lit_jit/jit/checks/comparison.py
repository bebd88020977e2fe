"""Runs a module or a graph eagerly and in another way, on throwaway copies, and compares the results.

`verify=True` uses this, and so does each plan of a tuner before it may train.
"""

import copy
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from lit_jit.jit.compat import internals
from lit_jit.jit.compat.internals import OperatorBase, TorchDispatchMode, tree_leaves, without_modes
from lit_jit.jit.errors import brief
from lit_jit.jit.random_state import RandomState
from lit_jit.tolerances import COMPILED, distance, rounds_fp32

Execute = Callable[[nn.Module, tuple, dict[str, object]], object]
Result = dict[str, Tensor]
Change = Callable[[Tensor], Tensor]
Value = TypeVar("Value")

_HALF = (torch.float16, torch.bfloat16)
_NUDGE = 5e-5  # far above rounding, so that it is sure to flip more ReLUs than rounding does
_STEADY_SIZE = 256  # the norm of a smaller tensor's noise is itself too noisy to go by
_NOISE_MARGIN = 2


class Comparison:
    """One call of a module or a graph, ready to be run in several ways on copies.

    The results are its outputs, the gradients of a random direction, and the buffers and inputs afterwards.

    Attributes:
        original: The module and its arguments, which no run touches.
        eager: The way that the others are compared with.
        dropout: Whether the copies keep their training mode.
    """

    def __init__(self, module: nn.Module, args: tuple, kwargs: dict[str, object], eager: Execute) -> None:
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

    def mismatch(self, compiled: Execute, slack: Mapping[str, float] | None = None) -> str | None:
        """`slack` widens the tolerance for each result, as a share of its size."""
        before = RandomState([self.device])
        # A graph shows its collectives beforehand. A module shows them here, before any other run.
        is_watched = torch.distributed.is_initialized() and type(self.original[0]) is not nn.Module
        with before.restored(), _NoCollectives() if is_watched else nullcontext():
            expected = self._run(self.eager)[0]
            self.random = not before.is_current()
            after = RandomState([self.device])
        with before.restored():
            actual = self._run(compiled)[0]
            self.draws_alike = after.is_current()
        exact = expected
        is_rounded = self.half or rounds_fp32(self.device, convolutions=True)
        if is_rounded:
            # Rounding differs between the two, so each is measured against full precision.
            with self.forked_rng(), torch.autocast(self.device.type, enabled=False):
                exact = self._run(self.eager, _widened)[0]
        if actual.keys() != expected.keys():
            return f"{', '.join(sorted(actual.keys() ^ expected.keys()))} exists in only one of eager and compiled"
        scales = _scales(exact)
        for name, value in exact.items():
            if actual[name].shape != value.shape:
                return f"{name} has shape {tuple(actual[name].shape)}, and {tuple(value.shape)} in eager"
            error = _apart(actual[name], value, scales[name])
            eagers_error = _apart(expected[name], value, scales[name])
            allowed = COMPILED.of(is_rounded) + 3 * eagers_error + (slack or {}).get(name, 0.0)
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
        moved = {name: _apart(second[name], first[name], scale) for name, scale in _scales(first).items()}
        most = max(moved.values(), default=0.0)
        return {name: moved[name] if value.numel() >= _STEADY_SIZE else most for name, value in first.items()}

    def seconds(self, execute: Execute) -> float:
        return min(self._run(execute)[1] for _ in range(3))

    def _run(self, execute: Execute, change: Change | None = None) -> tuple[Result, float]:
        copies: dict[int, object] = {}
        module, args, kwargs = _clone(self.original, copies, change)
        if not self.dropout:
            for part in module.modules():
                part.training &= hasattr(part, "running_mean")  # batch statistics are not random
        leaves = {f"gradient of input {i}": t for i, t in enumerate(tensors_in([args, kwargs]))}
        leaves |= {f"gradient of {name}": p for name, p in module.named_parameters()}
        leaves = {name: t for name, t in leaves.items() if t.requires_grad}
        start = self._now()
        outputs = tensors_in(execute(module, args, kwargs))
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
    norms = {name: float(value.nan_to_num(0, 0, 0).norm()) for name, value in results.items()}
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


def _apart(actual: Tensor, expected: Tensor, size: float) -> float:
    """Where both are finite. Whether they overflow in the same places is asked separately."""
    finite = actual.isfinite() & expected.isfinite()
    return distance(actual.where(finite, 0), expected.where(finite, 0), size)


def of_graph(function: Callable[..., object]) -> Execute:
    """A graph takes all its tensors as arguments, and needs no module."""
    return lambda module, args, kwargs: function(*args)


def tensors_in(tree: object) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += tensors_in(attributes_of(leaf))
    return found


def attributes_of(value: object) -> dict[str, object]:
    """Those in `__slots__` too."""
    state = object.__getstate__(value)
    parts: tuple = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def _clone(value: Value, copies: dict[int, object], change: Change | None) -> Value:
    """Copy tensors and whatever holds them. `deepcopy` refuses activations and FSDP modules, and copies configs."""
    if id(value) in copies:
        return cast(Value, copies[id(value)])
    if isinstance(value, Tensor):
        wanted = value.requires_grad
        data = internals.copy_with_strides(value.detach())
        data = change(data) if change else data
        if isinstance(value, nn.Parameter):
            copies[id(value)] = nn.Parameter(data, wanted)
        else:  # not a leaf, so that the module may change it in place
            copies[id(value)] = internals.copy_with_strides(data.requires_grad_()) if wanted else data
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
        for name, item in attributes_of(value).items():
            if name in getattr(value, "__dict__", ()):
                vars(twin)[name] = None if name == "_compiled_call_impl" else _clone(item, copies, change)
            else:
                object.__setattr__(twin, name, _clone(item, copies, change))
    else:
        return value
    return cast(Value, copies[id(value)])


def _is_stateful(value: object) -> bool:
    if isinstance(value, nn.Module):
        return not hasattr(type(value), "trainer")  # a reference back to the LightningModule is not part of the block
    if callable(value) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return False
    is_cache = hasattr(value, "update") and not hasattr(value, "to_dict")  # a config has both
    return is_cache or bool(tensors_in(attributes_of(value)))


def difference(comparison: Comparison, candidate: Execute, draws_may_differ: bool) -> str | None:
    """Why the candidate must not train, if there is a reason."""
    try:
        with comparison.forked_rng(), internals.outside_checkpoints(), without_modes():
            found = _mismatch(comparison, candidate, draws_may_differ)
    except (torch.OutOfMemoryError, MemoryError):
        return "it ran out of memory"
    except Exception as error:
        return f"it failed: {brief(error)}"
    return found and f"it is wrong: {found}"


def _mismatch(comparison: Comparison, candidate: Execute, draws_may_differ: bool) -> str | None:
    found = comparison.mismatch(candidate)
    if found and comparison.random and any(comparison.original[0].children()):
        comparison.dropout = False  # a network can switch it off, which a graph cannot
        found = comparison.mismatch(candidate)
    if not found:
        return None
    # In a deep network, another rounding flips a few ReLUs, and eager's own gradients then move as much.
    noise = comparison.noise(other_draws=draws_may_differ or not comparison.draws_alike)
    return comparison.mismatch(candidate, {name: _NOISE_MARGIN * share for name, share in noise.items()})


def check_graph(
    source: GraphModule, compiled: Callable[..., object], inputs: Sequence[object], draws_may_differ: bool
) -> str | None:
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors_in(list(inputs))):
        return "it cannot be checked, since its inputs are sharded or of a tensor subclass"
    if holds_a_collective(source):
        return "it cannot be checked on one rank alone, since it holds a collective"
    comparison = Comparison(nn.Module(), tuple(inputs), {}, of_graph(source))
    return difference(comparison, of_graph(compiled), draws_may_differ)


def holds_a_collective(graph: GraphModule) -> bool:
    """Also in the body of a custom autograd function or a checkpoint."""
    parts = [part for part in graph.modules() if isinstance(part, GraphModule)]
    return any("c10d" in str(node.target) for part in parts for node in part.graph.nodes)


class _NoCollectives(TorchDispatchMode):
    """Ranks check at different times, so a collective in a check would find no partner."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: OperatorBase, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if "c10d" in str(func):
            raise RuntimeError("it holds a collective, so one rank alone cannot check it")
        return func(*args, **(kwargs or {}))
