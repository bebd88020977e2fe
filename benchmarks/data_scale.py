"""Time and memory to get generated SQuAD ready to train, and to refuse files that are past the limits.

python -m benchmarks.data_scale [QUESTIONS ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.generated import write_squad
from benchmarks.process import measure


def prepare(path: str) -> dict[str, Any]:
    """From the datamodule's construction to its first batch, the tokenizer's loading included."""
    import torch
    from transformers import AutoTokenizer  # noqa: F401  (importing is not preparing)

    from lit_jit import SquadDataModule
    from lit_jit.data.errors import DataError
    from lit_jit.train.memory import peak_memory

    start = time.perf_counter()
    data = SquadDataModule(path, "HuggingFaceTB/SmolLM2-135M")
    try:
        data.setup("fit")
        loader = data.train_dataloader()
        next(iter(loader))
        outcome = f"{len(loader):,} batches"
    except DataError as error:
        outcome = f"refused: {str(error).partition(': ')[2]}"
    return {
        "seconds": time.perf_counter() - start,
        "peak_gb": peak_memory(torch.device("cpu")) / 1e9,
        "outcome": outcome,
    }


def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def report(label: str, path: Path) -> None:
            figures = measure("benchmarks.data_scale", "--one", str(path), scratch=Path(folder))
            print(f"{label} ({path.stat().st_size / 1e6:.0f} MB): {figures}", flush=True)

        huge = "x" * 200_000_000
        hostile = {"field.jsonl": f'{{"context": "{huge}", "question": "q", "answer": "a"}}'}
        hostile |= {"field.csv": f"context,question,answer\n{huge},q,a\n", "deep.json": "[" * 100_000 + "]" * 100_000}
        for name, text in hostile.items():
            Path(folder, name).write_text(text)
            report(name, Path(folder, name))
        for size in sizes:
            write_squad(path := Path(folder, f"{size}.json"), size)
            report(f"{size:,} questions, cold", path)
            report(f"{size:,} questions, cached", path)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(prepare(sys.argv[2])))
    else:
        main([int(size) for size in sys.argv[1:]] or [88_000, 880_000])
