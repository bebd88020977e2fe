"""Puts a compiled forward on a module in place, leaving its identity, class, keys and hooks alone."""

import threading
from typing import Any

import torch
from torch import nn

from lit_jit.jit import dynamo, kv_cache
from lit_jit.jit.group import Group
from lit_jit.jit.verify import verify_once


class CompiledCall:
    """A module's `_compiled_call_impl`: runs its hooks eagerly and its forward compiled.

    Tracing the hooks too would skip them on the blocks that share the graph, and capture nothing under FSDP2.
    """

    def __init__(self, module: nn.Module, name: str, group: Group) -> None:
        self.module, self.name, self.group = module, name, group
        self._slot = kv_cache.slot_index(module)
        self._lock = threading.RLock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or dynamo.stands_aside():
            return module._call_impl(*args, **kwargs)
        # `_call_impl` looks up `forward` before its hooks. Ours stands there only until it starts, under a lock.
        attributes, swapped = vars(module), True

        def restore() -> None:
            nonlocal swapped
            if swapped:
                swapped = False
                del attributes["forward"]
                attributes.update(original)
                self._lock.release()

        def forward(*args: Any, **kwargs: Any) -> Any:
            restore()
            return self._forward(args, kwargs)

        self._lock.acquire()
        original = {"forward": attributes["forward"]} if "forward" in attributes else {}
        attributes["forward"] = forward
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            restore()

    def _forward(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        group = self.group
        group.report.calls[self.name] += 1
        if self._slot is not None:
            args = tuple(kv_cache.bind(value, self._slot) for value in args)
            kwargs = {key: kv_cache.bind(value, self._slot) for key, value in kwargs.items()}
        if group.config.verify and not group.eager:
            verify_once(group, self.module, args, kwargs)
        return group.run(self.module, args, kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # Some modules copy this attribute along. It becomes None, or the copy would run the original's weights.
        return type(None), ()


def installed(root: nn.Module) -> list[CompiledCall]:
    calls = (module._compiled_call_impl for module in root.modules())
    return [call for call in calls if isinstance(call, CompiledCall)]


def install(module: nn.Module, name: str, group: Group) -> None:
    group.report.calls.setdefault(name, 0)
    module._compiled_call_impl = CompiledCall(module, name, group)


def uninstall(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module._compiled_call_impl, CompiledCall):
            del module._compiled_call_impl
