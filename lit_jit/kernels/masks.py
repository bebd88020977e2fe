"""Dropout's masks from NumPy's generator, which on a CPU is several times as fast as torch's and inductor's.

Each mask's seed comes from torch's generator. So seeding works as before, and an activation checkpoint's repeat finds
the same mask.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lit_jit.kernels.override import Kernel, Override

WORTH_A_SEED = 10_000  # elements


def new_seed() -> Tensor:
    return torch.randint(2**62, (1,), device="cpu")


def random_integers(seed: Tensor, count: int) -> Tensor:
    """Uniform over all of int32."""
    pairs = np.random.SFC64(int(seed)).random_raw((count + 1) // 2)
    return torch.from_numpy(pairs.view(np.int32)[:count])


def least_kept(rate: float) -> int:
    """The integer below which that share of the draws lies."""
    return min(math.floor(rate * 2**32), 2**32 - 1) - 2**31


def fast_masks() -> Override:
    """All of torch's dropouts draw with `bernoulli_`, also those inside attention and recurrent layers."""
    return Override({"bernoulli_.float": _bernoulli})


def _bernoulli(original: Kernel, mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    is_usual = generator is None and 0 < p < 1 and not mask.is_complex() and 0 not in mask.stride()
    if not is_usual or mask.numel() < WORTH_A_SEED:
        return original(mask, p, generator=generator)
    draws = random_integers(new_seed(), mask.numel()).view(mask.shape)
    return mask.copy_(draws.ge_(least_kept(1 - p)))
