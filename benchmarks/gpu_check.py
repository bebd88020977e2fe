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
    "thunder",
    "matplotlib",
    "psutil",
    "pytest",
)
# Whatever hangs, the check ends by this limit.
_LIMIT_SECONDS, _TEST_SECONDS = 460, 220
_CONTENDERS = ["baseline", "torchtune-method", "lit_jit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    arguments = parser.parse_args()
    start, needed = time.perf_counter(), _NEEDED if arguments.rehearse else (*_NEEDED, "triton")
    if missing := [name for name in needed if find_spec(name) is None]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(missing)}. Run: {sys.executable} -m pip install '.[dev]'. "
            "triton comes with a CUDA build of torch. To try the check on a CPU: make gpu-check ARGS=--rehearse"
        )
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    from benchmarks.compare import compare
    from benchmarks.generated import write_model, write_squad
    from benchmarks.turns import ContenderError
    from benchmarks.workload import Workload
    from lit_jit.train.hardware import choose_precision

    if not arguments.rehearse and not torch.cuda.is_available():
        raise SystemExit(
            f"torch {torch.__version__} sees no GPU. To try the check itself: make gpu-check ARGS=--rehearse"
        )
    accelerator = "cpu" if arguments.rehearse else "cuda"
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "tests/test_devices.py", "-k", accelerator]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=_TEST_SECONDS)
        tests = {"passed": done.returncode == 0, "output": done.stdout[-9000:].decode(errors="replace")}
    except subprocess.TimeoutExpired as late:
        so_far = (late.stdout or b"").decode(errors="replace")
        tests = {"passed": False, "output": f"{so_far}\nstopped after {_TEST_SECONDS} s"}
    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "generated.json")
        write_model(model, "tiny" if arguments.rehearse else "135m")
        write_squad(data, 200 if arguments.rehearse else 5000)
        work = Workload(
            str(model), str(data), accelerator, choose_precision(accelerator), 0.5 if arguments.rehearse else 3
        )
        try:
            report = compare(work, _CONTENDERS, 3, deadline=start + _LIMIT_SECONDS)
        except ContenderError as error:
            report = {"results": {"lit_jit": {"error": str(error)[-1500:]}}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(
        json.dumps(report | {"tests": tests, "minutes": (time.perf_counter() - start) / 60}, indent=2)
    )
    print(tests["output"], f"Wrote {arguments.out}", sep="\n")
    if not tests["passed"] or any("error" in result for result in report["results"].values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
