"""Puts Python functions in the place of torch's own CPU kernels."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

Kernel = Callable[..., Tensor]
# It gets torch's own kernel, and then the operator's arguments.
StandIn = Callable[..., Tensor | tuple[Tensor, ...]]


class _Active(threading.local):
    stand_ins: Mapping[str, StandIn] = {}


class _Entry:
    """Ours in torch's table, which all threads share. It asks which stand-in the calling thread has."""

    def __init__(self, name: str) -> None:
        original = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed

        @torch.compiler.disable  # or Dynamo would trace it, where a compiled function runs the operator eagerly
        def run(keys: torch.DispatchKeySet, *args: object, **kwargs: object) -> object:
            if stand_in := _active.stand_ins.get(name):
                return stand_in(partial(original, keys), *args, **kwargs)
            return original(keys, *args, **kwargs)

        self.users = 0
        self._library = torch.library.Library("aten", "IMPL")  # its finalizer puts torch's own kernel back
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, run, "CPU", with_keyset=True, allow_override=True)


_active = _Active()
_entries: dict[str, _Entry] = {}
_lock = threading.Lock()
# Another thread may be about to run a kernel that is being removed, and torch would free it.
_removed: deque[object] = deque(maxlen=256)


class Override:
    """Its stand-ins run inside `active`, on that thread. Everywhere else torch's own kernels get the call.

    Changing torch's table is not free, so the entries stay until `remove`.
    """

    def __init__(self, stand_ins: Mapping[str, StandIn]) -> None:
        self._stand_ins = stand_ins
        self._is_installed = False

    @contextmanager
    def active(self) -> Iterator[None]:
        if not self._is_installed:
            self._install()
        before = _active.stand_ins
        _active.stand_ins = {**before, **self._stand_ins}
        try:
            yield
        finally:
            _active.stand_ins = before

    def remove(self) -> None:
        with _lock:
            for name in self._stand_ins if self._is_installed else ():
                _entries[name].users -= 1
                if not _entries[name].users:
                    _removed.append(torch.library.get_kernel(f"aten::{name}", "CPU"))
                    del _entries[name]
            self._is_installed = False

    def _install(self) -> None:
        with _lock:
            _entries.update({name: _Entry(name) for name in self._stand_ins if name not in _entries})
            for name in self._stand_ins:
                _entries[name].users += 1
            self._is_installed = True
