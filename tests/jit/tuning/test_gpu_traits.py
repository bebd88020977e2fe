"""The search on a CPU that behaves as a GPU does, or under the strategies that GPU users run."""

import json
import math
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.utils._python_dispatch import TorchDispatchMode

from lit_jit import JitTransform
from lit_jit.jit.tuning import stopwatch
from lit_jit.jit.tuning.options import compiler, fused_optimizer
from lit_jit.jit.tuning.options.base import CUDA
from tests.helpers import assert_same_state, succeeds
from tests.jit.tuning.script import outcomes, train, tuned
from tests.jit.two_ranks import Sharded
from tests.jit.zoo import VECTORS, Task, stack


class Queue(L.Callback):
    """A scripted device. In each step the host works for a while, and then gives it some work and goes on."""

    def __init__(self, transform, times):
        self.transform = transform
        self.times = times
        self.host = 0.0
        self.device = 0.0  # when it will be idle
        self.waits = 0

    def on_train_batch_end(self, *args):
        host, device = self.times["fused optimizer" in self.transform._engine._runner.plan.name]
        self.host += host
        self.device = max(self.device, self.host) + device

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda end: 1000 * (end.time - event.time))
        event.record = lambda: setattr(event, "time", max(self.device, self.host))
        event.synchronize = lambda: self.wait_until(event.time)
        return event

    def wait_until(self, time):
        self.waits += time > self.host
        self.host = max(self.host, time)


def test_a_device_with_a_queue_is_timed_by_its_throughput(monkeypatch):
    """From an empty queue, eager takes 10 + 2 and the other plan 8 + 8. In a steady run they take 10 and 8."""
    others = ["heap kept", "fast matmul", "fast indexing", "fast pooling", "channels_last"]
    clock, transform = tuned(use_torch=False, skip=others)
    clock.on_train_batch_end = lambda *args: None
    queue = Queue(transform, {False: (10, 2), True: (8, 8)})
    monkeypatch.setattr(stopwatch, "has_queue", lambda device: True)
    monkeypatch.setattr(torch.cpu, "Event", queue.Event)
    module = train(clock, queue, transform, build=lambda: Task(stack()), shape=VECTORS, batches=290)
    assert transform.report.plan.startswith("eager + fused optimizer")
    assert [trial["seconds"] for trial in transform.report.trials] == pytest.approx([10, 8])
    assert transform.report.speedup == pytest.approx(1.25)
    assert queue.waits == (36 + 20) / 2  # in every second step of the search, and of the audit at step 256
    assert_same_state(module, train(build=lambda: Task(stack()), shape=VECTORS, batches=290), 1e-5)


def test_step_counts_go_to_the_device_in_one_copy():
    class Copies(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += function is torch.ops.aten._to_copy.default
            return function(*args, **kwargs or {})

    weights = list(stack().parameters())
    optimizer = torch.optim.Adam(weights)
    for weight in weights:
        optimizer.state[weight]["step"] = torch.tensor(3.0)
    with Copies() as copies:
        for _ in range(2):
            fused_optimizer._move_counts(optimizer, weights, torch.device("meta"))
    assert copies.count == 1
    assert all(state["step"].is_meta and state["step"].dim() == 0 for state in optimizer.state.values())


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Returns what sets the free memory. A step's activations take 1,000 bytes."""
    option = compiler.CUDA_GRAPHS
    needs = [need for need in option.needs if need not in (CUDA, compiler.DEFAULT_COMPILER)]
    monkeypatch.setitem(vars(option), "needs", needs)
    weights = sum(weight.nbytes for weight in stack().parameters())
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: weights + 1000)
    return lambda free: monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, math.inf))


@pytest.mark.parametrize("free", [900, 1100])
def test_cuda_graphs_race_only_where_a_second_pool_fits(free, as_on_cuda):
    as_on_cuda(free)
    clock, transform = tuned(skip="whole step")
    train(clock, transform, build=lambda: Task(stack()), shape=VECTORS)
    assert any("CUDA graphs" in name for name in outcomes(transform)) == (free > 1000)
    assert ("second pool" in transform.report.not_tried.get("CUDA graphs", "")) == (free < 1000)


def test_no_cuda_graphs_under_fsdp2(as_on_cuda):
    as_on_cuda(math.inf)
    options = {"build": lambda: Sharded(stack()), "shape": VECTORS}
    clock, transform = tuned()
    train(clock, transform, strategy=ModelParallelStrategy(1, 1), **options)
    assert transform.report.plan.startswith("blocks")
    assert transform.report.not_tried["CUDA graphs"] == "the model is sharded"
    with pytest.warns(UserWarning, match="CUDA graphs cannot be used with FSDP2"):
        train(*tuned(tune="blocks + CUDA graphs"), strategy=ModelParallelStrategy(1, 1), batches=2, **options)


def test_buckets_are_for_ddp():
    transform = JitTransform(tune=True)
    train(transform, batches=5)
    assert transform.report.not_tried["whole step by bucket"] == "the run is not under DDP"


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_split_by_bucket_ddp_sends_gradients_during_the_backward_pass(backend, tmp_path):
    succeeds("-m", "tests.jit.tuning.buckets", backend, tmp_path)
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["plan"].startswith("whole step by bucket")
    assert seen["fallbacks"] == 0
    assert seen["from eager"] < 1e-4
    assert seen["sent early"] == {"eager": True, "whole step": False, "whole step by bucket": True}
