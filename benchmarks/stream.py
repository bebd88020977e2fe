"""The loader's memory along a stream of generated rows.

python -m benchmarks.stream [ROWS]
"""

import random
import sys
import time
from collections.abc import Iterator

import datasets
import psutil

from benchmarks.workload import MODEL
from lit_jit import SFTDataModule


def rows(count: int) -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(count):
        numbers = [rng.randrange(1000) for _ in range(rng.randint(2, 8))]
        yield {"prompt": f"Add these numbers: {' '.join(map(str, numbers))}\n", "completion": str(sum(numbers))}


def main(count: int) -> None:
    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"count": count})
    start = time.perf_counter()
    seen = 0
    tenths = 0
    for batch in SFTDataModule(stream, MODEL).train_dataloader():
        seen += batch["examples"]
        if seen * 10 // count > tenths:
            tenths += 1
            resident = psutil.Process().memory_info().rss / 1e6
            print(f"{seen:,} rows in {time.perf_counter() - start:.0f} s: {resident:.0f} MB resident", flush=True)
    if seen != count:
        raise SystemExit(f"The loader gave {seen:,} of {count:,} rows.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
