"""Puts Python functions in the place of torch's own CPU kernels."""

import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

# It gets torch's own kernel, and then the operator's arguments.
Kernel = Callable[..., Tensor]
AnyKernel = Callable[..., Tensor | tuple[Tensor, ...]]

# Another thread may be about to run a kernel that is being removed, and torch would free it.
_REMOVED: deque[object] = deque(maxlen=256)


class Override:
    """Its kernels run inside `active`, on that thread. Everywhere else torch's own get the call.

    torch has one table of kernels for the process. Changing it is not free, so the entries stay until `remove`.
    """

    def __init__(self, kernels: Mapping[str, AnyKernel]) -> None:
        self._kernels = kernels
        self._library: torch.library.Library | None = None
        self._thread: int | None = None

    @contextmanager
    def active(self) -> Iterator[None]:
        if self._library is None:
            self._install()
        before = self._thread
        self._thread = threading.get_ident()
        try:
            yield
        finally:
            self._thread = before

    def remove(self) -> None:
        if self._library is not None:
            _REMOVED.extend(torch.library.get_kernel(f"aten::{name}", "CPU") for name in self._kernels)
        self._library = None  # its finalizer puts torch's own back

    def _install(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in self._kernels.items():
                entry = self._entry(kernel, torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed)
                self._library.impl(name, entry, "CPU", with_keyset=True, allow_override=True)

    def _entry(self, kernel: AnyKernel, original: AnyKernel) -> AnyKernel:
        @torch.compiler.disable  # or Dynamo would trace it, where a compiled function runs the operator eagerly
        def entry(keys: object, *args: object, **kwargs: object) -> Tensor | tuple[Tensor, ...]:
            if self._thread != threading.get_ident():
                return original(keys, *args, **kwargs)
            return kernel(partial(original, keys), *args, **kwargs)

        return entry
