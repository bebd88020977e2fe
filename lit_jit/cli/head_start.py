"""Lets inductor build its C++ header in another process, while a recipe's imports and loading leave cores idle.

That is a third of a cold first compile on a CPU, and does not depend on the model. Inductor keeps the header on disk.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_jit.cli.keys import Values

_HEADERS = "torchinductor_*/precompiled_headers/*.gch"
_FIRST_COMPILE = "import torch; torch.compile(torch.neg)(torch.ones(64))"


@contextmanager
def head_start(values: Values) -> Iterator[None]:
    if not _is_needed(values):
        yield
        return
    environment = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}  # see `trust_vector_instructions`
    silent = subprocess.DEVNULL  # if it fails, the run's own compile says why
    command = [sys.executable, "-c", _FIRST_COMPILE]
    with subprocess.Popen(
        command, env=environment, stdin=silent, stdout=silent, stderr=silent, process_group=0
    ) as child:
        try:
            yield
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGTERM)  # the C++ compiler too, which removes its unfinished file


def _is_needed(values: Values) -> bool:
    """Asked before torch is imported."""
    will_compile = values.get("jit") == "torch" and not values.get("tune")
    is_on_cpu = values.get("accelerator") == "cpu" or not Path("/dev/nvidiactl").exists()
    is_leader = os.environ.get("LOCAL_RANK", "0") == "0"
    is_cold = not any(Path(tempfile.gettempdir()).glob(_HEADERS))
    return sys.platform == "linux" and will_compile and is_on_cpu and is_leader and is_cold
