"""The same data with and without workers, on two ranks that search for them."""

import json
import sys
import time
from pathlib import Path

import torch

from lit_jit import JitConfig, JitTransform
from tests.jit.feeding.seen import WORKERS, Numbers, fit, shuffled
from tests.jit.feeding.test_workers import Augmented


class SlowOnRankOne(Numbers):
    def value(self, index):
        time.sleep(0.01 * torch.distributed.get_rank())
        return index


if __name__ == "__main__":
    options = {"devices": 2, "strategy": "ddp"}
    searching = JitTransform(JitConfig(use_torch=False), tune=True, allow="loader workers")
    runs = {
        "eager": fit(None, shuffled(Numbers(400)), **options),
        "named": fit(WORKERS, shuffled(Numbers(400)), **options),
        "searched": fit(searching, shuffled(SlowOnRankOne(400)), **options),
        "augmented": fit(WORKERS, shuffled(Augmented()), **options),
    }
    result = {name: [run.column("value"), len(run.workers())] for name, run in runs.items()}
    Path(sys.argv[1], f"{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
