"""Runs one measurement in a process of its own."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any


def measure(module: str, *arguments: str, scratch: Path, timeout: float | None = None) -> dict[str, Any]:
    """The JSON on the module's last line. Every cache lives under `scratch`, so a new one means a cold start."""
    scratch.mkdir(parents=True, exist_ok=True)
    env = {
        key: value for key, value in os.environ.items() if key not in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
    }
    env |= {"TMPDIR": str(scratch), "HF_DATASETS_CACHE": str(scratch / "datasets")}
    try:
        done = subprocess.run(
            [sys.executable, "-m", module, *arguments], env=env, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return {"error": f"stopped after {timeout:.0f} s"}
    if done.returncode:
        return {"error": f"exit status {done.returncode}: {done.stderr[-1500:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def environment() -> dict[str, Any]:
    import torch

    cpu = platform.processor()
    with suppress(OSError, StopIteration):
        cpu = next(line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line).split(": ")[
            1
        ]
    found = {"cpu": cpu, "simd": torch.backends.cpu.get_cpu_capability(), "threads": torch.get_num_threads()}
    found |= {
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
    }
    for name in ("torch", "lightning", "transformers", "lightning-thunder", "trl"):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
