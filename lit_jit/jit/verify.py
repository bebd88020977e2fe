"""`verify=True`: compares a compiled module with eager on a real input, and times both.

Everything runs on throwaway copies of the module and its inputs, so the run itself is not disturbed.
"""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from lit_jit.jit.group import Group, own_forward

Runner = Callable[[nn.Module, tuple, dict[str, Any]], Any]
Result = dict[str, Tensor]

_TOLERANCE_FULL, _TOLERANCE_HALF = 2e-3, 3e-2
_HALF = (torch.float16, torch.bfloat16)


def verify_once(group: Group, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    """Check the group's first call, and its first call with gradients if that comes later."""
    report, gradients = group.report, torch.is_grad_enabled()
    if report.verify and (report.verify["gradients"] or not gradients):
        return
    report.verify = verdict = {"gradients": gradients, "result": "matches eager"}
    if any(type(p) is not nn.Parameter for p in module.parameters()):
        verdict["result"] = "not checked, because its parameters are sharded or not yet built"
        return
    trial = _Trial(module, args, kwargs)
    eager_calls = report.eager_calls
    # The identity hooks keep these passes out of an activation checkpoint around the module.
    with trial.forked_rng(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t):
        mismatch = trial.mismatch(group.run)
        if mismatch and trial.random:
            # Compilers draw other random numbers than eager, so compare a second compile without dropout.
            twin = Group(dataclasses.replace(group.config, dump_dir=None), report.kind, "verify", set())
            trial.dropout = False
            mismatch = trial.mismatch(twin.run)
            trial.dropout = True
            verdict["result"] = "matches eager with dropout off"
            if mismatch and trial.random:
                mismatch, verdict["result"] = None, "not checked, because it draws random numbers even in eval mode"
        if not report.graphs:
            verdict["result"] = "not checked, because it has no graph"
        elif not mismatch:
            verdict |= {"eager_seconds": trial.seconds(_eager), "compiled_seconds": trial.seconds(group.run)}
    report.eager_calls = eager_calls
    if mismatch:
        verdict["result"] = mismatch
        group.give_up(f"verify found a mismatch: {mismatch}")


def _eager(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    return own_forward(module)(module, *args, **kwargs)


class _Trial:
    def __init__(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.original = (module, args, kwargs)
        tensors = _tensors([list(module.parameters()), args, kwargs])
        self.device = tensors[0].device if tensors else torch.device("cpu")
        self.half = torch.is_autocast_enabled(self.device.type) or any(t.dtype in _HALF for t in tensors)
        self.dropout, self.random = True, False

    def forked_rng(self) -> Any:
        accelerators = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(accelerators, device_type=self.device.type if accelerators else "cuda")

    def mismatch(self, compiled: Runner) -> str | None:
        with self.forked_rng():
            before = self._rng_state()
            expected = self._run(_eager)[0]
            self.random = not torch.equal(before, self._rng_state())
        with self.forked_rng():
            actual = self._run(compiled)[0]
        exact, tolerance = expected, _TOLERANCE_FULL
        if self.half or (self.device.type == "cuda" and torch.backends.cudnn.allow_tf32):
            # Rounding differs between the two, so each is measured against full precision.
            with self.forked_rng(), torch.autocast(self.device.type, enabled=False):
                exact, tolerance = self._run(_eager, widen=True)[0], _TOLERANCE_HALF
        if actual.keys() != expected.keys():
            return f"{', '.join(sorted(actual.keys() ^ expected.keys()))} exists in only one of eager and compiled"
        # A gradient that is zero in theory is all rounding, so it is judged against the others.
        floor = 1e-2 * max((_norm(t) for name, t in exact.items() if name.startswith("gradient")), default=0.0)
        for name, value in exact.items():
            if actual[name].shape != value.shape:
                return f"{name} has shape {tuple(actual[name].shape)}, and {tuple(value.shape)} in eager"
            scale = max(_norm(value), floor if name.startswith("gradient") else 0.0, 1e-30)
            error = _norm(actual[name] - value) / scale
            finite = torch.equal(actual[name].isfinite(), expected[name].isfinite())
            if not finite or error > tolerance + 3 * _norm(expected[name] - value) / scale:
                return f"{name} differs from eager by {error:.2g} of its size"
        return None

    def seconds(self, runner: Runner) -> float:
        return min(self._run(runner)[1] for _ in range(3))

    def _rng_state(self) -> Tensor:
        if self.device.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def _run(self, runner: Runner, widen: bool = False) -> tuple[Result, float]:
        copies: dict[int, Any] = {}
        module, args, kwargs = _clone(self.original, copies, widen)
        if not self.dropout:
            for part in module.modules():
                part.training &= hasattr(part, "running_mean")  # batch statistics are not random
        leaves = {f"gradient of input {i}": t for i, t in enumerate(_tensors([args, kwargs]))}
        leaves |= {f"gradient of {name}": p for name, p in module.named_parameters()}
        leaves = {name: t for name, t in leaves.items() if t.requires_grad}
        start = self._now()
        outputs = _tensors(runner(module, args, kwargs))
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
        return {
            name: t.detach().to_dense().to(torch.result_type(t, torch.ones(1))) for name, t in result.items()
        }, seconds

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0, 0, 0).norm())


def _tensors(tree: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += _tensors(vars(leaf))
    return found


def _clone(value: Any, copies: dict[int, Any], widen: bool) -> Any:
    """Copy tensors and whatever holds them. `deepcopy` refuses activations and FSDP modules, and copies configs."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Tensor):
        wanted = value.requires_grad
        data = value.detach().to(torch.float32 if widen and value.dtype in _HALF else value.dtype, copy=True)
        if isinstance(value, nn.Parameter):
            copies[id(value)] = nn.Parameter(data, wanted)
        else:  # not a leaf, so that the module may change it in place
            copies[id(value)] = data.requires_grad_().clone() if wanted else data
    elif isinstance(value, tuple):
        items = [_clone(item, copies, widen) for item in value]
        copies[id(value)] = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, list):
        copies[id(value)] = [_clone(item, copies, widen) for item in value]
    elif isinstance(value, dict):
        copies[id(value)] = mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = _clone(item, copies, widen)
    elif _is_stateful(value):
        copies[id(value)] = twin = object.__new__(type(value))
        vars(twin).update({key: _clone(item, copies, widen) for key, item in vars(value).items()})
        vars(twin).pop("_compiled_call_impl", None)
    else:
        return value
    return copies[id(value)]


def _is_stateful(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return not hasattr(type(value), "trainer")  # a reference back to the LightningModule is not part of the block
    if isinstance(value, type) or not hasattr(value, "__dict__") or callable(value):
        return False
    return (
        hasattr(value, "update") and not hasattr(value, "to_dict") or bool(_tensors(vars(value)))
    )  # caches, not configs
