"""Puts a compiled forward on a module in place, leaving its identity, class, keys and hooks alone."""

# This stands in for a part of `nn.Module.__call__`, all of which is private.
# ruff: noqa: SLF001

import sys
import threading

import torch
from torch import nn

from lit_jit.jit.checks.graphs import ModuleCall
from lit_jit.jit.checks.verify import verify_once
from lit_jit.jit.compat import internals
from lit_jit.jit.compat.entry import own_forward
from lit_jit.jit.runtime import kv_cache
from lit_jit.jit.runtime.group import Group

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_ATTRIBUTE = "_compiled_call_impl"
_UNSCRIPTED = "__jit_ignored_attributes__"


class CompiledCall:
    """A module's `_compiled_call_impl`: runs its hooks eagerly and its forward compiled.

    Tracing the hooks too would skip them on the blocks that share the graph, and capture nothing under FSDP2.
    """

    def __init__(self, module: nn.Module, name: str, group: Group) -> None:
        self.module = module
        self.name = name
        self.group = group
        self._slot = kv_cache.slot_index(module)
        self._lock = threading.RLock()
        self._own_call_impl = type(module)._call_impl is not nn.Module._call_impl

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        module = self.module
        if torch.compiler.is_compiling():
            return module._call_impl(*args, **kwargs)
        # A DataParallel replica shares this object with the original, and must run its own weights.
        caller = sys._getframe(1)
        called = caller.f_locals["self"] if caller.f_code is _MODULE_CALL else module
        if called is not module or internals.stands_aside():
            return called._call_impl(*args, **kwargs)
        if self.group.tracker.is_resting:
            self.group.counts.add_call(self.name)
            self.group.counts.add_eager_call()
            return module._call_impl(*args, **kwargs)
        if self._own_call_impl or internals.has_hooks(module) or internals.has_global_hooks():
            return self._call_with_hooks(args, kwargs)
        return self._forward(args, kwargs)

    def _call_with_hooks(self, args: tuple, kwargs: dict[str, object]) -> object:
        """`_call_impl` looks up `forward` before its hooks. Ours stands there only until it starts, under a lock."""
        attributes = vars(self.module)
        swapped = True

        def restore() -> None:
            nonlocal swapped
            if swapped:
                swapped = False
                del attributes["forward"]
                attributes.update(original)
                self._lock.release()

        def forward(*args: object, **kwargs: object) -> object:
            restore()
            return self._forward(args, kwargs)

        self._lock.acquire()
        original = {"forward": attributes["forward"]} if "forward" in attributes else {}
        attributes["forward"] = forward
        try:
            return self.module._call_impl(*args, **kwargs)
        finally:
            restore()

    def _forward(self, args: tuple, kwargs: dict[str, object]) -> object:
        group = self.group
        forward = own_forward(self.module)
        if obstacle := internals.obstacle((*args, *kwargs.values()) if kwargs else args):
            group.count_odd_call(self.name, obstacle)
            return forward(self.module, *args, **kwargs)
        group.counts.add_call(self.name)
        slots = None if self._slot is None else kv_cache.Slots(self._slot)
        if slots:
            args = tuple(map(slots.bind, args))
            kwargs = {key: slots.bind(value) for key, value in kwargs.items()}
        if group.config.verify and not group.eager:
            verify_once(group, self.module, args, kwargs)
        output = group.run_checked(self.name, forward, ModuleCall(self.module, args, kwargs))
        if slots:
            slots.write_back()
        return output

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        # Some modules copy this attribute along. It becomes None, or the copy would run the original's weights.
        return type(None), ()


def install(module: nn.Module, name: str, group: Group) -> None:
    module._compiled_call_impl = CompiledCall(module, name, group)
    # TorchScript would try to script the attribute, and reads this list for those to pass over.
    ignored = getattr(module, _UNSCRIPTED, [])
    if _ATTRIBUTE not in ignored:
        vars(module)[_UNSCRIPTED] = [*ignored, _ATTRIBUTE]


def uninstall(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module._compiled_call_impl, CompiledCall):
            del module._compiled_call_impl
            if vars(module).get(_UNSCRIPTED) == [*getattr(type(module), _UNSCRIPTED, []), _ATTRIBUTE]:
                del vars(module)[_UNSCRIPTED]
