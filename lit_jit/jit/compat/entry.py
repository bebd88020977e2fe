"""The only functions of the callback that Dynamo may compile. All its other code runs as it is written."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Forward = Callable[..., object]  # takes a module first


def enter(forward: Forward, module: nn.Module, args: tuple, kwargs: dict[str, object]) -> object:
    """Entering here makes Dynamo trace stock `torch.nn` layers, which it skips as outermost frames."""
    return forward(module, *args, **kwargs)


def own_forward(module: nn.Module) -> Forward:
    """The module's forward as a function of the module, so that equal modules pass Dynamo the same one."""
    return _instance_forward if "forward" in vars(module) else type(module).forward


def _instance_forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    return module.forward(*args, **kwargs)


def call_function(module: nn.Module, function: Forward, /, *args: object, **kwargs: object) -> object:
    """A forward for code that is no method of the module."""
    return function(*args, **kwargs)


class Canary(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        torch._dynamo.graph_break()  # noqa: SLF001  (so that Dynamo keeps a record of a break too)
        return values * values
