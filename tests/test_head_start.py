import pytest

from tests.helpers import succeeds

_RUN = """
import os, pathlib, tempfile
from lit_jit.cli.head_start import head_start

def headers():
    return list(pathlib.Path(tempfile.gettempdir()).rglob("*.gch"))

def starts_a_process(values):
    with head_start(values | {"accelerator": "cpu"}):
        try:
            return os.wait()[1] == 0
        except ChildProcessError:
            return False

assert not starts_a_process({"jit": "off"}) and not starts_a_process({"jit": "torch", "tune": True})
assert starts_a_process({"jit": "torch"}) and len(headers()) == 1
assert not starts_a_process({"jit": "torch"})

import torch
from lit_jit import JitConfig, JitTransform
from tests.helpers import trainer
from tests.jit.zoo import VECTORS, Task, loader

transform = JitTransform(JitConfig("", on_error="raise"))
trainer(callbacks=[transform]).fit(Task(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())), loader([VECTORS]))
assert transform.report.graphs == 1 and len(headers()) == 1
"""


@pytest.mark.full
def test_the_run_uses_the_header_that_was_built_beside_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    succeeds("-c", _RUN)
