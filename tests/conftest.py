import json
import os
import signal
import tempfile

import pytest

# Before anything imports the hub's client: no test may reach the network or the user's caches.
_CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": _CACHE.name, "MASTER_ADDR": "127.0.0.1"}
if os.path.exists("/sys/class/net/lo"):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# A shell's background job inherits Ctrl-C as ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _leave_this_process_as_it_is(monkeypatch):
    monkeypatch.setattr("lit_jit.train.hardware.tune_process", lambda: None)
    monkeypatch.setattr("lit_jit.jit.tuning.options.heap.keep_freed_memory", lambda: None)


@pytest.fixture(autouse=True)
def _no_ranks_left_over():
    """Lightning leaves its process group and its port behind, and a later test's ranks would wait there for ever."""
    yield
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
    for name in ("MASTER_PORT", "WORLD_SIZE", "NODE_RANK", "LOCAL_RANK"):
        os.environ.pop(name, None)


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """A plot takes longer than a tiny run. Tests that look at one are marked `plots`."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("lit_jit.train.recorder.plot_curves", lambda folder: None)


@pytest.fixture(autouse=True)
def _no_plan_by_the_collectors_timing(request, monkeypatch):
    """Two full collections that happen to come close together would add `fewer collections` to any plan."""
    if request.path.name != "test_trimming.py":
        monkeypatch.setattr("lit_jit.jit.tuning.options.trimming._AFFORDABLE", float("inf"))


@pytest.fixture(scope="session")
def tokenizer():
    from tests.helpers import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def saved(tmp_path_factory, tokenizer):
    """A folder with a tiny `model` and `data.jsonl`."""
    from tests.helpers import questions, tiny_model

    folder = tmp_path_factory.mktemp("saved")
    tiny_model(tie_word_embeddings=True).save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, questions(14))))
    return folder


def pytest_addoption(parser):
    parser.addoption("--kills", type=int, default=2, help="SIGKILLed runs in the single-process resume test")
    parser.addoption("--sweep", type=int, default=8, help="fits in the sweep test")
