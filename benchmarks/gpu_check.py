"""The GPU tests and a three-way benchmark, with no network, into one JSON file."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

_NEEDED = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "transformers",
    "datasets",
    "fiddle",
    "peft",
    "matplotlib",
    "pytest",
)
_TEST_SECONDS, _CONTENDER_SECONDS = 190, 90  # with three contenders, under 8 minutes whatever hangs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    arguments = parser.parse_args()
    if missing := [name for name in _NEEDED if find_spec(name) is None]:
        raise SystemExit(f"{sys.executable} lacks {', '.join(missing)}. Run: {sys.executable} -m pip install '.[dev]'")
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    from benchmarks.compare import compare
    from benchmarks.generated import write_model, write_squad
    from benchmarks.workload import Workload
    from lit_jit.train.hardware import choose_precision

    if not arguments.rehearse and not torch.cuda.is_available():
        raise SystemExit(
            f"torch {torch.__version__} sees no GPU. To try the check itself: make gpu-check ARGS=--rehearse"
        )
    accelerator, start = "cpu" if arguments.rehearse else "cuda", time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_devices.py", "-k", accelerator]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TEST_SECONDS)
        tests = {"passed": done.returncode == 0, "output": done.stdout[-6000:]}
    except subprocess.TimeoutExpired as late:
        tests = {"passed": False, "output": f"stopped after {_TEST_SECONDS} s: {late.stdout!r}"}
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "generated.json")
        write_model(model, "tiny" if arguments.rehearse else "135m")
        write_squad(data, 200 if arguments.rehearse else 5000)
        work = Workload(
            str(model), str(data), accelerator, choose_precision(accelerator), 1 if arguments.rehearse else 8
        )
        report = compare(work, ["baseline", "torchtune-method", "lit_jit"], 1, _CONTENDER_SECONDS)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(
        json.dumps(report | {"tests": tests, "minutes": (time.perf_counter() - start) / 60}, indent=2)
    )
    print(tests["output"], f"Wrote {arguments.out}", sep="\n")
    if not tests["passed"] or any("error" in result for result in report["results"].values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
