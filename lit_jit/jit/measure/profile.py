"""Where the time of one eager training step goes, by kind of operator.

torch's profiler is not used, since a process can run only one, and that may be the user's.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from lightning.pytorch import Trainer

from lit_jit.jit.compat import internals
from lit_jit.jit.compat.internals import OperatorBase
from lit_jit.jit.measure.flops import FlopWatcher
from lit_jit.swap import replaced

# By a part of the operator's name. A compiler calls the same library for all of these.
_KINDS = {
    "aten.mm.": "matmul",
    "aten.addmm.": "matmul",
    "bmm": "other_products",
    "attention": "other_products",
    "rnn": "other_products",
    "conv": "convolution",
    "aten.index.": "indexing",
    "index_put": "indexing",
    "max_pool2d_with_indices.": "pooling",
    "bernoulli": "masks",
    "native_dropout.": "masks",
}


@dataclass(frozen=True)
class Shares:
    """Of a step's time."""

    matmul: float = 0.0
    convolution: float = 0.0
    other_products: float = 0.0  # batched ones, attention and recurrent layers
    masks: float = 0.0  # drawing dropout's
    indexing: float = 0.0  # by tensors
    pooling: float = 0.0
    optimizer: float = 0.0  # all operators that follow a backward pass without gradients
    pointwise: float = 0.0  # and torch's other operators, such as norms and copies
    host: float = 0.0  # Python, and whatever else is no operator

    @property
    def products(self) -> float:
        return self.matmul + self.convolution + self.other_products

    @property
    def fusable(self) -> float:
        """The most that a compiler saves. It gains only where small operators follow one another, hence the square."""
        return (self.pointwise + self.indexing + self.host) ** 2


# For a step that could not be profiled.
PRESUMED = Shares(matmul=0.15, convolution=0.15, masks=0.1, optimizer=0.1, pointwise=0.3, host=0.2)


class Profiler(FlopWatcher):
    """Times each operator of the forward pass, the backward pass and the update. On a GPU it waits for each."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(lambda flops: None)
        self._device = device
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._had_backward = False

    @contextmanager
    def around_the_step(self, trainer: Trainer) -> Iterator[None]:
        """What other callbacks do at the edges of a batch stays outside."""
        loops = trainer.fit_loop.epoch_loop
        is_automatic = trainer.lightning_module.automatic_optimization
        loop = loops.automatic_optimization if is_automatic else loops.manual_optimization
        run = loop.run

        def watched(*args: object, **kwargs: object) -> object:
            self._had_backward = False
            with self:
                return run(*args, **kwargs)  # type: ignore[arg-type]

        with replaced(loop, "run", watched):
            yield

    def shares(self, step_seconds: float) -> Shares:
        """Watching slows Python down, so the host's share is what an ordinary step takes beyond the operators."""
        in_operators = sum(self._seconds.values())
        whole = max(step_seconds, in_operators)
        return Shares(
            **{kind: seconds / whole for kind, seconds in self._seconds.items() if kind}, host=1 - in_operators / whole
        )

    def __torch_dispatch__(
        self, func: OperatorBase, types: object, args: tuple = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kind = self._kind(str(func))
        start = self._now()
        output = super().__torch_dispatch__(func, types, args, kwargs)
        self._seconds[kind] += self._now() - start
        return output

    def _kind(self, name: str) -> str:
        """Empty for what no option shortens, such as a collective."""
        self._had_backward |= internals.in_backward()
        if not name.startswith("aten."):
            return ""
        if self._had_backward and not internals.in_backward() and not torch.is_grad_enabled():
            return "optimizer"
        return next((kind for part, kind in _KINDS.items() if part in name), "pointwise")

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
