"""The whole time of a 20-step fit with `tune=True`, over that of an eager one. Each fit has a new process.

python -m benchmarks.short_run [MODEL]
"""

import statistics
import sys
import time
from functools import partial

import torch

from benchmarks.models import MODELS
from benchmarks.turns import Arena, Baton, Repeated, endless_trainer
from lit_jit import JitTransform

_STEPS = 20
_ROUNDS = 5


def fit(model: str, tunes: bool, baton: Baton) -> dict:
    torch.manual_seed(0)
    module, batch = MODELS[model]()
    start = time.perf_counter()
    trainer = endless_trainer(*([JitTransform(tune=True)] if tunes else []), max_steps=_STEPS)
    trainer.fit(module, torch.utils.data.DataLoader(Repeated([batch]), batch_size=None))
    return {"seconds": time.perf_counter() - start}


def main() -> None:
    model = sys.argv[1] if sys.argv[1:] else "resnet"
    ratios = []
    with Arena(preload=["benchmarks.models", "transformers.modeling_utils"]) as arena:
        for number in range(_ROUNDS):
            seconds = {}
            for tunes in (False, True)[:: -1 if number % 2 else 1]:
                seconds[tunes] = arena.add("fit", partial(fit, model, tunes))["seconds"]
                arena.remove("fit")
            ratios.append(seconds[True] / seconds[False])
    print(f"{model}: {statistics.median(ratios):.2f} times eager's time ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
