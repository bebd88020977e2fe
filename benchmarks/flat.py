"""lit_jit's step time and peak memory on generated SQuAD, and on ten times as much of it, in turns.

python -m benchmarks.flat
"""

import dataclasses
import json
import tempfile
from pathlib import Path

from benchmarks.generated import write_squad
from benchmarks.process import measure
from benchmarks.workload import MODEL, Workload
from lit_jit.train.hardware import choose_accelerator, choose_precision

_SIZES = (1_200, 12_000)


def main() -> None:
    accelerator = choose_accelerator("auto")
    with tempfile.TemporaryDirectory() as folder:
        for questions in _SIZES:
            write_squad(Path(folder, f"{questions}.json"), questions)
        for questions in (*_SIZES, *reversed(_SIZES)):
            work = Workload(MODEL, f"{folder}/{questions}.json", accelerator, choose_precision(accelerator), 20)
            arguments = ("lit_jit", json.dumps(dataclasses.asdict(work)))
            print(questions, measure("benchmarks.contenders", *arguments, scratch=Path(folder, "caches")), flush=True)


if __name__ == "__main__":
    main()
