"""Max pooling with the channels innermost, the only layout in which torch's kernel uses vector instructions."""

import torch
from torch import Tensor

from lit_jit.kernels.override import Kernel, Override

_LEAST_CHANNELS = 8
_LEAST_ELEMENTS = 2**14


def fast_pooling() -> Override:
    return Override({"max_pool2d_with_indices": _max_pool})


def _max_pool(original: Kernel, images: Tensor, *settings: object) -> tuple[Tensor, ...]:
    is_large = images.dim() == 4 and images.shape[1] >= _LEAST_CHANNELS and images.numel() >= _LEAST_ELEMENTS
    is_plain = images.is_contiguous() and not images.is_contiguous(memory_format=torch.channels_last)
    if not is_large or not is_plain or not images.is_floating_point():  # that kernel counts pixels in a narrow integer
        return tuple(original(images, *settings))
    results = original(images.contiguous(memory_format=torch.channels_last), *settings)
    return tuple(result.clone(memory_format=torch.contiguous_format) for result in results)
