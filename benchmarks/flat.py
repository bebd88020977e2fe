"""lit_jit's speed and peak memory on generated SQuAD, and on ten times as much of it, in turns.

python -m benchmarks.flat
"""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.contenders import contend
from benchmarks.generated import write_squad
from benchmarks.turns import Arena
from benchmarks.workload import MODEL, Workload
from lit_jit.train.hardware import choose_accelerator, choose_precision

_SIZES = {"small": 1_200, "large": 12_000}


def main() -> None:
    accelerator = choose_accelerator("auto")
    with tempfile.TemporaryDirectory() as folder, Arena() as arena:
        for name, questions in _SIZES.items():
            write_squad(Path(folder, f"{name}.json"), questions)
            work = Workload(MODEL, f"{folder}/{name}.json", accelerator, choose_precision(accelerator), 5)
            arena.add(name, partial(contend, "lit_jit", work), cache="shared")
        results = arena.take_turns(rounds=4, seconds=5)
        for name, questions in _SIZES.items():
            ratio = results["small"].speed_over(results[name])
            print(f"{questions} questions: {ratio:.2f} times the time a token, {arena.finish(name)['peak_gb']:.1f} GB")


if __name__ == "__main__":
    main()
