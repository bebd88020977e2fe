"""What the user's code mentions, read from its bytecode without running it.

This is how the first step can already be compiled in the right form. The reading follows calls by name, so it may see
too much, and it misses what is reached through other objects.
"""

import dis
import inspect
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

_WATCH_GRADIENTS = {"retain_grad", "register_hook"}
_LIGHTNING = {"lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"}
_LIBRARIES = {"torch", "torchmetrics", "transformers", "peft", "numpy", "lit_jit", *_LIGHTNING}


@dataclass
class StepCode:
    """The names in one step, and in the LightningModule's methods and the functions that it names."""

    names: set[str] = field(default_factory=set)  # attributes and globals
    chains: set[tuple[str, str]] = field(default_factory=set)  # `a.b`, with "" where no attribute follows `a`

    def only_appends_to(self, name: str) -> bool:
        return {following for first, following in self.chains if first == name} == {"append"}


@dataclass
class UserCode:
    """What is found in all the user's code that can reach a step's tensors."""

    takes_gradients_at: str | None = None  # the first function that may take them by activations, as `file:line`
    may_differentiate_twice: bool = False
    untraceable: dict[types.CodeType, str] = field(default_factory=dict)  # what Dynamo would get wrong, and why

    @property
    def takes_gradients(self) -> bool:
        return self.takes_gradients_at is not None


def read_step(pl_module: nn.Module, step: str) -> StepCode:
    found = StepCode()
    classes = _users_classes([pl_module])
    forwards = [vars(kind).get("forward") for kind in classes]  # `self(x)` names nothing
    for code in _codes_of(_reached(classes, [getattr(pl_module, step, None), *forwards])):
        found.names.update(code.co_names)
        found.chains.update(_chains(code))
    return found


def read_user_code(pl_module: nn.Module, callbacks: Iterable[object]) -> UserCode:
    helpers = [value for value in vars(pl_module).values() if _is_users(type(value).__module__)]
    outer = _users_classes([pl_module, *callbacks, *helpers])
    inner = _users_classes(pl_module.modules())
    start = [member for kind in outer for member in vars(kind).values()]
    start += [*vars(pl_module).values(), *(vars(kind).get("forward") for kind in inner)]
    found = UserCode()
    for function in _reached(outer | inner, start):
        for code in _codes_of([function]):
            keywords = {name for constant in code.co_consts if isinstance(constant, tuple) for name in constant}
            calls_grad = ("autograd", "grad") in _chains(code)
            calls_grad |= any(function.__globals__.get(name) is torch.autograd.grad for name in code.co_names)
            names_inputs = "inputs" in keywords and not {"backward", "manual_backward"}.isdisjoint(code.co_names)
            twice = calls_grad or "create_graph" in keywords
            found.may_differentiate_twice |= twice
            if twice or names_inputs or not _WATCH_GRADIENTS.isdisjoint(code.co_names):
                found.takes_gradients_at = found.takes_gradients_at or f"{code.co_filename}:{code.co_firstlineno}"
            if reason := _why_untraceable(code):
                found.untraceable[code] = reason
    return found


def _why_untraceable(code: types.CodeType) -> str | None:
    for first, second in itertools.pairwise(dis.get_instructions(code)):
        if first.opname == "CHECK_EXC_MATCH" or (first.opname, second.opname) == ("PUSH_EXC_INFO", "POP_TOP"):
            return "a graph would raise past its `except`"
        if first.opname == "STORE_ATTR" and first.argval == "grad":
            return "a graph can lose its assignment to `.grad`"
    return None


def _users_classes(objects: Iterable[object]) -> set[type]:
    return {base for item in objects for base in type(item).__mro__ if _is_users(base.__module__)}


def _reached(classes: set[type], start: Iterable[object]) -> Iterator[types.FunctionType]:
    """The user's functions among `start`, and those that they name: globals, and methods of `classes`."""
    waiting = list(start)
    seen = set()
    while waiting:
        function = _function_of(waiting.pop())
        if function is None or function in seen or not _is_users(function.__module__ or ""):
            continue
        seen.add(function)
        yield function
        names = {name for code in _codes_of([function]) for name in code.co_names}
        for name in names:
            value = function.__globals__.get(name)
            waiting += [value, *(vars(kind).get(name) for kind in classes)]
            if isinstance(value, types.ModuleType | type):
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
    if ".demos." in module or module.startswith("lit_jit.lm."):  # their steps are read like a user's
        return True
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def _codes_of(functions: Iterable[types.FunctionType]) -> Iterator[types.CodeType]:
    for function in functions:
        yield from _codes(function.__code__)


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
