"""Trains a model of each public library with the callback, and compares its weights with eager's.

make test-libraries [ARGS="LIBRARY ..."]
"""

import contextlib
import io
import logging
import multiprocessing
import random
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

from lit_jit import JitTransform
from lit_jit.jit.namespaces import Callback
from lit_jit.tolerances import distance
from tests.libraries.models import LIBRARIES

REDRAWS = "fast dropout"
WAYS = {
    "JitTransform()": {},
    "tune=True": {"tune": True},
    f"The same without {REDRAWS}": {"tune": True, "skip": [REDRAWS]},
    "A compiled plan": {"tune": "blocks + fused optimizer + heap kept"},
}
SAMPLES = 3  # of how far other rounding leads, which depends on when a ReLU happens to flip
MARGIN = 3
MARGIN_OF_MASKS = 1.5  # at 3, a GluonTS run that learns nothing would pass
ONE_STEP = 1e-5  # between gradients from the same weights
SEEN = {}  # libraries copy their callbacks


class Witness(Callback):
    """Given a seed, it also changes each gradient by one rounding of its average element. Exact zeros stay."""

    def __init__(self, seed):
        self.seed = seed

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if self.seed is None:
            return
        generator = torch.Generator().manual_seed(1000 * self.seed + trainer.global_step)
        for gradient in (weight.grad for weight in module.parameters() if weight.grad is not None):
            steps = torch.randint(-1, 2, gradient.shape, generator=generator) * (gradient != 0)
            gradient += 2**-24 * gradient.abs().mean() * steps

    def on_train_end(self, trainer, module):
        SEEN["weights"] = torch.cat([weight.detach().flatten() for weight in module.parameters()])
        SEEN["reports"] = [callback.report for callback in trainer.callbacks if isinstance(callback, JitTransform)]


class OtherDraws(Callback):
    """Moves torch's generator on, as dropout that draws its masks elsewhere does."""

    def __init__(self, count):
        self.count = count

    def on_train_batch_start(self, *args):
        torch.rand(self.count)


class Steps(Callback):
    """Notes each step's weights and gradient. Given another run's weights, it starts each step from them."""

    def __init__(self, replays=False):
        self.replays = replays
        SEEN["gradients"] = []
        SEEN["path"] = SEEN["path"] if replays else []

    def on_train_batch_start(self, trainer, module, *args):
        if not self.replays:
            SEEN["path"].append([weight.detach().clone() for weight in module.parameters()])
            return
        for weight, value in zip(module.parameters(), SEEN["path"].pop(0), strict=True):
            weight.data.copy_(value)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        gradients = [weight.grad.flatten() for weight in module.parameters() if weight.grad is not None]
        SEEN["gradients"].append(torch.cat(gradients))


def farthest_gradient(library):
    """Of the run that has just ended, from eager's at the same weights. A kink in the loss does not add up here."""
    gradients = SEEN["gradients"]
    weights_after(library, Steps(replays=True))
    return max(distance(ours, eagers) for ours, eagers in zip(gradients, SEEN["gradients"], strict=True))


def weights_after(library, *callbacks, seed=None):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()):
        LIBRARIES[library]([*callbacks, Witness(seed)])
    return SEEN.pop("weights")


def compare(library):
    """A row of the table, and what is wrong."""
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "(?!JitTransform)")
    eager = weights_after(library)
    rounding = max(distance(weights_after(library, seed=seed), eager) for seed in range(SAMPLES))
    cells = [library, f"{rounding:.0e}"]
    faults = []
    for way, options in WAYS.items():
        apart = distance(weights_after(library, Steps(), JitTransform(**options)), eager)
        (report,) = SEEN["reports"]
        cells.append(f"{apart:.0e}, {report.compiled_steps} of {report.steps}")
        is_near = apart <= MARGIN * rounding
        if not is_near and any(REDRAWS in trial["name"] for trial in report.trials):
            redrawn = max(distance(weights_after(library, OtherDraws(1 + n)), eager) for n in range(SAMPLES))
            cells[-1] += f" (other masks {redrawn:.0e})"
            is_near = apart <= MARGIN_OF_MASKS * redrawn
        elif not is_near:
            farthest = farthest_gradient(library)
            cells[-1] += f" (gradients {farthest:.0e})"
            is_near = farthest <= ONE_STEP
        if not is_near:
            faults.append(f"{library}, {way}: too far from eager")
        if report.fallbacks or (report.plan is None if options.get("tune") is True else not report.compiled_steps):
            faults.append(f"{library}, {way}: {report}")
    return f"| {' | '.join(cells)} |", faults


def main():
    print(f"| Library | Eager with other rounding | {' | '.join(WAYS)} |")
    faults = []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        runs = {library: pool.submit(compare, library) for library in sys.argv[1:] or LIBRARIES}
        for library, run in runs.items():
            row, found = (
                (f"| {library} | failed |", [str(run.exception().__cause__)]) if run.exception() else run.result()
            )
            print(row, flush=True)
            faults += found
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
