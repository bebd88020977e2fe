"""Compiles and differentiates a tiny module the way a model's code will be, before that code depends on it."""

from functools import cache

import torch

from lit_jit.jit.compat.entry import Canary
from lit_jit.jit.compat.internals import without_modes
from lit_jit.jit.compat.support import Unsupported
from lit_jit.jit.config import JitConfig
from lit_jit.jit.measure.meter import Meter
from lit_jit.jit.runtime.group import Group
from lit_jit.jit.runtime.install import install
from lit_jit.jit.runtime.policy import FailurePolicy, Mode
from lit_jit.jit.runtime.tracker import Tracker


@cache
def check_compiling() -> None:
    """Raises `Unsupported`. Once it has passed, it does nothing."""
    try:
        with without_modes(), torch.inference_mode(False), torch.enable_grad(), torch.compiler.set_stance("default"):
            _compile_and_differentiate()
    except Exception as error:
        raise Unsupported(error) from error


def _compile_and_differentiate() -> None:
    """Two calls, because the first takes a fork and the second the direct way."""
    module = Canary()
    meter = Meter(module)
    tracker = Tracker(policy=FailurePolicy(Mode.TRIAL), meter=meter)
    group = Group(JitConfig(torch_kwargs={"backend": "aot_eager"}, check=False), "canary", "canary", tracker)
    group.rules.is_step = True  # a step's settings include a module's
    install(module, "canary", group)
    values = torch.tensor([1.0, 2.0], device="cpu", requires_grad=True)
    with meter.watching(), torch._dynamo.error_on_graph_break(False):  # noqa: SLF001  (the user may set it)
        loss = (module(values) + module(values)).sum()
    meter.add_loss(loss)
    (gradient,) = torch.autograd.grad(loss, values)
    meter.eager_work()
    if tracker.policy.faults or gradient.tolist() != [4.0, 8.0]:
        raise RuntimeError(next(iter(tracker.policy.faults), "a compiled function gave a wrong gradient"))
