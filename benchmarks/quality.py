"""One epoch of the whole SQuAD command for each packing, with empty caches: held-out scores, wall time and peak memory.

python -m benchmarks.quality DATA [packing=lr ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.process import cold_environment


def main(data: str, runs: list[str]) -> None:
    for packing, lr in (run.split("=") for run in runs):
        with tempfile.TemporaryDirectory() as folder:
            out, start = Path(folder, "run"), time.perf_counter()
            command = [sys.executable, "-m", "recipes.squad", "--data", data, "--epochs", "1", "--out", str(out)]
            command += [f"packing={packing}", f"lr={lr}"]
            with subprocess.Popen(command, env=cold_environment(Path(folder)), stdout=sys.stderr) as process:
                _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit(f"The run with packing={packing} failed. Its messages are above.")
            seconds, summary = time.perf_counter() - start, json.loads((out / "summary.json").read_text())
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        figures = {key: summary[key] for key in ("before", "after", "steps", "examples", "examples_per_second")}
        whole = {"whole_command_seconds": seconds, "whole_command_examples_per_second": summary["examples"] / seconds}
        print(json.dumps({"packing": packing, "lr": lr, "peak_gb": peak} | figures | whole), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:] or ["shared=1e-4", "padded=5e-5"])
