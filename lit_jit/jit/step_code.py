"""What a step's code mentions, read from its bytecode without running it.

This is how the first step can already be compiled in the right form. The reading follows calls by name, so it may see
too much, and it misses what is reached through other objects.
"""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

_TAKE_GRADIENTS = {"retain_grad", "register_hook", "create_graph"}
_LIBRARIES = {"torch", "torchmetrics", "transformers", "numpy", "pytorch_lightning", *sys.stdlib_module_names}


@dataclass
class StepCode:
    names: set[str] = field(default_factory=set)  # attributes and globals, in the LightningModule's own methods
    chains: set[tuple[str, str]] = field(default_factory=set)  # `a.b`, with "" where no attribute follows `a`
    takes_gradients: bool = False  # of or by its activations, as in a gradient penalty

    def only_appends_to(self, name: str) -> bool:
        return {following for first, following in self.chains if first == name} == {"append"}


def read_step(pl_module: nn.Module, step: str) -> StepCode:
    found = StepCode()
    own = list(_reached([pl_module], getattr(pl_module, step, None)))
    for function in own:
        for code in _codes(function.__code__):
            found.names.update(code.co_names)
            found.chains.update(_chains(code))
    found.takes_gradients = any(map(_takes_gradients, _reached(list(pl_module.modules()), *own, also="forward")))
    return found


def _reached(owners: list[nn.Module], *start: object, also: str = "") -> Iterator[types.FunctionType]:
    """The user's functions that `start` names: globals, and methods of `owners` and of their base classes."""
    classes = {base for owner in owners for base in type(owner).__mro__ if _is_users(base.__module__)}
    waiting = [*start, *(vars(kind).get(also) for kind in classes)]
    seen = set()
    while waiting:
        function = _function_of(waiting.pop())
        if function is None or function in seen or not _is_users(function.__module__ or ""):
            continue
        seen.add(function)
        yield function
        names = {name for code in _codes(function.__code__) for name in code.co_names}
        if "forward" not in names and len(owners) == 1:
            names.add("forward")  # `self(x)` names nothing
        for name in names:
            waiting += [vars(kind).get(name) for kind in classes]
            waiting.append(value := function.__globals__.get(name))
            if isinstance(value, types.ModuleType) and _is_users(value.__name__):
                waiting += [vars(value).get(inner) for inner in names]


def _function_of(value: object) -> types.FunctionType | None:
    if isinstance(value, property):
        value = value.fget
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        value = value.__func__
    if isinstance(value, types.FunctionType):
        value = inspect.unwrap(value)
    return value if isinstance(value, types.FunctionType) else None


def _is_users(module: str) -> bool:
    package = module.partition(".")[0]
    return ".demos." in module or (package not in _LIBRARIES and not package.startswith("lightning"))


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _chains(code: types.CodeType) -> Iterator[tuple[str, str]]:
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        if first.opname.endswith(("_ATTR", "LOAD_METHOD", "LOAD_GLOBAL")):
            follows = first.opname.startswith("LOAD") and second.opname in ("LOAD_ATTR", "LOAD_METHOD")
            yield first.argval, second.argval if follows else ""


def _takes_gradients(function: types.FunctionType) -> bool:
    for code in _codes(function.__code__):
        keywords = {name for constant in code.co_consts if isinstance(constant, tuple) for name in constant}
        if _TAKE_GRADIENTS & {*code.co_names, *keywords} or ("autograd", "grad") in _chains(code):
            return True
        if any(function.__globals__.get(name) is torch.autograd.grad for name in code.co_names):
            return True
    return False
