"""Lets inductor build its C++ header in another process, while a recipe's imports and loading leave cores idle.

That is a third of a cold first compile on a CPU, and does not depend on the model. Inductor keeps the header on disk.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_jit.cli.keys import Values

_HEADERS = "torchinductor_*/precompiled_headers/*.gch"
# At the lowest priority, since a busy core stalls all of the run's OpenMP threads.
_FIRST_COMPILE = """
import os
os.nice(19)
import torch
if not torch.cuda.is_available():
    torch.compile(torch.neg)(torch.ones(64))
"""


@contextmanager
def head_start(values: Values) -> Iterator[None]:
    will_compile = values.get("jit") == "torch" and not values.get("tune")
    is_leader = os.environ.get("LOCAL_RANK", "0") == "0"
    if not (will_compile and is_leader) or any(Path(tempfile.gettempdir()).glob(_HEADERS)):
        yield
        return
    environment = os.environ | {"TORCHINDUCTOR_VEC_ISA_OK": "1"}  # see `trust_vector_instructions`
    silent = subprocess.DEVNULL  # if it fails, the run's own compile says why
    command = [sys.executable, "-c", _FIRST_COMPILE]
    with subprocess.Popen(command, env=environment, stdin=silent, stdout=silent, stderr=silent) as process:
        try:
            yield
        finally:
            process.terminate()
