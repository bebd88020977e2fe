"""Compares a plan's code with eager, gradients included, on copies of real inputs and before it trains."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from lit_jit.jit import dynamo
from lit_jit.jit.errors import brief
from lit_jit.jit.trial import Runner, Trial, tensors_in

_NOISE_MARGIN = 2


def difference(trial: Trial, candidate: Runner, draws_may_differ: bool) -> str | None:
    """Why the candidate must not train, if there is a reason."""
    try:
        with trial.forked_rng(), dynamo.outside_checkpoints(), _disable_current_modes():
            found = _mismatch(trial, candidate, draws_may_differ)
    except (torch.OutOfMemoryError, MemoryError):
        return "it ran out of memory"
    except Exception as error:
        return f"it failed: {brief(error)}"
    return found and f"it is wrong: {found}"


def _mismatch(trial: Trial, candidate: Runner, draws_may_differ: bool) -> str | None:
    found = trial.mismatch(candidate)
    if found and trial.random and any(trial.original[0].children()):
        trial.dropout = False  # a network can switch it off, which a graph cannot
        found = trial.mismatch(candidate)
    if not found:
        return None
    # In a deep network, another rounding flips a few ReLUs, and eager's own gradients then move as much.
    noise = trial.noise(other_draws=draws_may_differ or not trial.draws_alike)
    return trial.mismatch(candidate, {name: _NOISE_MARGIN * share for name, share in noise.items()})


def check_graph(
    source: GraphModule, compiled: Callable[..., object], inputs: Sequence[object], draws_may_differ: bool
) -> str | None:
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors_in(list(inputs))):
        return "it cannot be checked, since its inputs are sharded or of a tensor subclass"
    if any(map(_is_collective, source.graph.nodes)):
        return "it cannot be checked on one rank alone, since it holds a collective"

    def eager(module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        return source(*args)

    def candidate(module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
        return compiled(*args)

    return difference(Trial(nn.Module(), tuple(inputs), {}, eager), candidate, draws_may_differ)


def _is_collective(node: torch.fx.Node) -> bool:
    return "c10d" in str(node.target)
