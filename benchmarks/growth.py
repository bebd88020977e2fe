"""How CPU time and memory grow when the data is ten times the size. Linux only.

python -m benchmarks.growth
"""

import json
import multiprocessing
import random
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.process import measure

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 3


def chat(exchanges: int, folder: Path) -> Callable[[], object]:
    """Twenty chats, since one of 50 exchanges is too quick to time."""
    from lit_jit import SFTDataModule
    from lit_jit.data.encoding.vocabulary import load_tokenizer

    def turns(number: int) -> list[dict]:
        texts = (f"Chat {number} has turn {turn}, which says a little." for turn in range(2 * exchanges))
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    tokenizer = load_tokenizer(MODEL)
    tokenizer.__class__ = type("Uncached", (type(tokenizer),), {})  # or hashing the vocabulary would hide the growth
    SFTDataModule([{"messages": turns(0)[:2]}], tokenizer, val_fraction=0).setup()
    rows = [{"messages": turns(number)} for number in range(20)]
    return SFTDataModule(rows, tokenizer, val_fraction=0, seq_length=50 * exchanges).setup


def packing(examples: int, folder: Path) -> Callable[[], object]:
    from lit_jit.data.encoding.tokens import Tokens
    from lit_jit.data.example import Example
    from lit_jit.data.prepare.prepared import RowSettings
    from lit_jit.data.prepare.store import TableStats, TokenTable, write_table

    rng = random.Random(0)
    lengths = (rng.randint(10, 60) for _ in range(examples))
    sequences = ([1, 2, 3, *rng.choices(range(50_000), k=length)] for length in lengths)
    tokens = (Tokens(ids, [(5, len(ids))], Example("", "", "")) for ids in sequences)
    # In another process, or a small case would fit into the memory that writing has freed.
    writer = multiprocessing.get_context("fork").Process(target=write_table, args=(folder / "t.arrow", tokens))
    writer.start()
    writer.join()
    tables = {"train": TokenTable(folder / "t.arrow", TableStats())}
    return lambda: RowSettings("shared", (), None, 0).pack(tables, None)


def columns(count: int, folder: Path) -> Callable[[], object]:
    from lit_jit import SFTDataModule

    header = ["prompt", "completion", *(f"column{number}" for number in range(count))]
    lines = [header, *([f"{row}"] * len(header) for row in range(50))]
    (folder / "wide.csv").write_text("\n".join(map(",".join, lines)))
    return lambda: list(SFTDataModule(folder / "wide.csv").preview(50))


def merged_column(size: int, folder: Path) -> Callable[[], object]:
    import openpyxl

    from lit_jit import DataError, SFTDataModule

    book = openpyxl.Workbook()
    book.active.append(["prompt", "completion"])
    book.active.append(["a", "b"])
    book.active.merged_cells.ranges.add(openpyxl.worksheet.cell_range.CellRange(f"A2:A{size}"))
    book.save(folder / "merged.xlsx")

    def read() -> object:
        try:
            return list(SFTDataModule(folder / "merged.xlsx").preview(1))
        except DataError as error:
            return error

    return read


CASES = {chat: (50, 500), packing: (100_000, 1_000_000), columns: (2_000, 20_000), merged_column: (100_000, 1_048_576)}


def _megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def one(name: str, size: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        work = next(case for case in CASES if case.__name__ == name)(size, Path(folder))
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        memory = _megabytes("VmRSS")
        start = time.process_time()
        work()
        return {"seconds": time.process_time() - start, "megabytes": _megabytes("VmHWM") - memory}


def main(names: list[str]) -> None:
    for case, sizes in CASES.items():
        if names and case.__name__ not in names:
            continue
        runs: dict[int, list[dict]] = {size: [] for size in sizes}
        for size in sizes * ROUNDS:  # the sizes take turns
            with tempfile.TemporaryDirectory() as scratch:
                runs[size].append(
                    measure("benchmarks.growth", "--one", case.__name__, str(size), scratch=Path(scratch))
                )
        for unit in ("seconds", "megabytes"):
            small, large = (statistics.median(run[unit] for run in runs[size]) for size in sizes)
            print(f"{case.__name__} {sizes}: {small:.3g} and {large:.3g} {unit}, {large / max(small, 1e-9):.1f} times")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(one(sys.argv[2], int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
