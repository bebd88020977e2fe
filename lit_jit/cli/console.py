"""Keeps a recipe's output to what concerns its run. It imports no torch, so it can come before the noisy imports."""

import logging
import os
import re
import sys
import warnings
from typing import TextIO

# Advice that does not apply: batches are laid out ahead of time, and the folder is the user's choice.
_NOISY_WARNINGS = (
    r".*(many workers|LeafSpec|smaller than the logging interval|exists and is not empty|have no `validation_step`"
    r"|Total length of `list`|transformer_engine module not found)"
)
# By logger: advertisements, and what the recipe's own lines say better.
_NOISY_LOGS = {
    "lightning.pytorch.utilities.rank_zero": (
        r"Tip:|PU available: |Automatic Mixed Precision|to estimate number of stepping|`Trainer.fit` stopped"
        r"|Restor(ing|ed all) states from"
    ),
    "huggingface_hub.utils._http": "unauthenticated requests",
    "torchao": "Failed to load|Skipping import of cpp",  # its kernels for other Pythons and devices
    "bitsandbytes.backends.cpu.ops": "Failed to load CPU gemm",  # an optional kernel from the hub
    "kernels._internals.hf_hub": "Skipping publisher trust",  # for that kernel, offline
    "torch.utils._pytree": "register_constant",  # as torchao is imported
    "bs4.dammit": "REPLACEMENT CHARACTER",  # about a file that is then refused as empty or undecodable
    "": "No Buildables found",  # fiddle's
}


def tidy_output() -> None:
    """One line a warning, from rank zero. The caller restores the warning settings."""
    warnings.filterwarnings("ignore", _NOISY_WARNINGS)
    warnings.showwarning = _show_warning
    for name in _NOISY_LOGS:
        logging.getLogger(name).addFilter(_is_news)


def warn(text: object) -> None:
    """The launcher's variables tell the rank."""
    ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if all(rank in (None, "0") for rank in ranks) and os.environ.get("NODE_RANK", "0") == "0":
        print(f"warning: {text}", file=sys.stderr)


def _is_news(record: logging.LogRecord) -> bool:
    return not re.search(_NOISY_LOGS.get(record.name, _NOISY_LOGS[""]), record.getMessage())


def _show_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    warn(message)
