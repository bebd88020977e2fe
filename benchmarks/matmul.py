"""The machine's matmul rate, which is the ceiling's numerator."""

import time

import torch

_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def matmul_rate(accelerator: str, precision: str, seconds: float) -> float:
    """GFLOP/s on square matrices: the mean over some seconds, as a run would meet it."""
    size = 2048 if accelerator == "cpu" else 8192
    a, b, out = torch.empty(3, size, size, dtype=_DTYPES.get(precision, torch.float32), device=accelerator)
    generator = torch.Generator(accelerator)
    with torch.autocast(accelerator, enabled=False):
        float(torch.mm(a.uniform_(generator=generator), b.uniform_(generator=generator), out=out)[0, 0])
        start, count = time.perf_counter(), 0
        while time.perf_counter() - start < seconds or not count:
            float(torch.mm(a, b, out=out)[0, 0])
            count += 1
    return count * 2 * size**3 / (time.perf_counter() - start) / 1e9
