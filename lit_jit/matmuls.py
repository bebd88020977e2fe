"""Whether torch is set to compute fp32 in fewer bits."""

import torch


def rounds_fp32(device: torch.device, convolutions: bool = False) -> bool:
    """Through `fp32_precision`, which reflects the older switches too. Those raise once someone has used this one."""
    backends = torch.backends
    if device.type == "cuda":
        settings = [backends.cuda.matmul, *([backends.cudnn.conv] if convolutions else [])]  # type: ignore[attr-defined]
        return any(setting.fp32_precision == "tf32" for setting in settings)
    settings = [backends.mkldnn.matmul, *([backends.mkldnn.conv] if convolutions else [])]  # type: ignore[attr-defined]
    return device.type == "cpu" and any(setting.fp32_precision == "bf16" for setting in settings)
