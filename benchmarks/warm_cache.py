"""What a warm `cache_dir` saves at the start of a new process.

python -m benchmarks.warm_cache [MODEL ...]
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.models import MODELS
from benchmarks.turns import Arena, Baton, Repeated, Turns, endless_trainer
from lit_jit import JitConfig, JitTransform


def train(model: str, config: JitConfig, baton: Baton) -> None:
    module, batch = MODELS[model]()
    turns = Turns(baton)
    turns.is_warm = lambda trainer: trainer.global_step >= 2
    loader = torch.utils.data.DataLoader(Repeated([batch]), batch_size=None)
    endless_trainer(turns, JitTransform(config)).fit(module, loader)


def main() -> None:
    for model in sys.argv[1:] or ("resnet", "bert"):
        with tempfile.TemporaryDirectory() as folder, Arena() as arena:
            for label in ("eager", "cold", "warm"):  # each has its own temp folder, so only cache_dir can be warm
                if label == "warm":
                    shutil.move(Path(folder, "cold"), Path(folder, "warm"))
                config = JitConfig("@blocks", use_torch=label != "eager", cache_dir=Path(folder, label))
                seconds = sum(arena.add(label, partial(train, model, config))["warm_up"])
                arena.remove(label)
                print(f"{model}, {label}: the first two steps took {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
