"""One epoch of the whole SQuAD command for each packing: held-out scores, wall time and peak memory.

python -m benchmarks.quality DATA [packing=lr ...]
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(data: str, runs: list[str]) -> None:
    for packing, lr in (run.split("=") for run in runs):
        with tempfile.TemporaryDirectory() as folder:
            command = [
                "-m",
                "recipes.squad",
                "--data",
                data,
                "--epochs",
                "1",
                "--out",
                folder,
                f"packing={packing}",
                f"lr={lr}",
            ]
            start = time.perf_counter()
            subprocess.run([sys.executable, *command], check=True, stdout=sys.stderr)
            seconds, summary = time.perf_counter() - start, json.loads(Path(folder, "summary.json").read_text())
            with Path(folder, "metrics.csv").open() as file:
                peak = max(float(row["peak_memory_gb"] or 0) for row in csv.DictReader(file))
        figures = {key: summary[key] for key in ("before", "after", "steps", "examples_per_second")}
        whole = {"whole_command_seconds": seconds, "whole_command_examples_per_second": summary["examples"] / seconds}
        print(json.dumps({"packing": packing, "lr": lr, "peak_gb": peak} | figures | whole), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or ["shared=1e-4", "padded=5e-5"])
