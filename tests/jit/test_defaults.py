"""What plain `JitTransform()` decides without timing."""

import lightning as L
import pytest
import torch
from torch import nn

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.backends.cpu import is_faster_on_one_thread
from lit_jit.jit.measure.sizes import batches_left
from tests.helpers import assert_same_state, trainer
from tests.jit.zoo import CHEAP, VECTORS, Block, Task, fit, loader


class Stop(L.Callback):
    def on_train_batch_end(self, runner, *args):
        runner.should_stop = runner.global_step == 4


@pytest.mark.parametrize(("rows", "steps", "merges"), [(4, 10**5, True), (4, 100, False), (20_000, 10**5, False)])
def test_tiny_blocks_share_one_graph_in_a_long_run(rows, steps, merges):
    options = {"shapes": [(rows, 8)] * 4, "max_epochs": -1, "max_steps": steps}

    def build():
        return nn.Sequential(Block(), Block(), Block())

    transform = JitTransform(JitConfig(torch_kwargs=CHEAP))
    assert_same_state(fit(build, transform, Stop(), **options), fit(build, Stop(), **options))
    calls = {name: count for module in transform.report.modules for name, count in module.calls.items()}
    assert (calls.get("training_step"), calls["model.1"]) == ((3, 1) if merges else (None, 4))


@pytest.mark.parametrize(
    ("function", "threads", "expected"),
    [
        (lambda x, ids: x.index_add(0, ids, x[ids].relu()), 2, True),
        (lambda x, ids: x.index_add(0, ids, x[ids].relu()), 64, False),
        (lambda x, ids: (x[ids[:2]].sum() * x).relu().exp(), 2, False),
        (lambda x, ids: x.detach()[ids].relu(), 2, False),
    ],
)
def test_graphs_that_mostly_scatter_get_one_thread(function, threads, expected, monkeypatch):
    verdicts = []

    def backend(graph, inputs):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "get_num_threads", lambda: threads)
            verdicts.append(is_faster_on_one_thread(graph))
        return graph.forward

    torch.compile(function, backend=backend)(torch.randn(50, 8, requires_grad=True), torch.randint(50, (400,)))
    assert verdicts == [expected]


def test_a_relu_saves_no_mask_on_a_cpu():
    saved = set()

    class Watch(Task):
        def training_step(self, *args):
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: saved.add(tensor.dtype) or tensor, lambda x: x
            ):
                return super().training_step(*args)

    transform = JitTransform(JitConfig("", on_error="raise"))
    trainer(callbacks=[transform]).fit(Watch(nn.Sequential(nn.Linear(8, 8), nn.ReLU())), loader([VECTORS] * 2))
    assert transform.report.graphs == 1 and saved == {torch.float32}


def test_a_convolutions_backward_keeps_its_layout():
    layouts = []

    def note(keys, gradient, images, *rest):
        layouts.append(images.is_contiguous(memory_format=torch.channels_last))
        return original.call_boxed(keys, gradient, images, *rest)

    original = torch.library.get_kernel("aten::convolution_backward", "CPU")
    images = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    transform = JitTransform(JitConfig("", on_error="raise"))
    module = Task(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Tanh()))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("convolution_backward", note, "CPU", with_keyset=True)
        trainer(callbacks=[transform]).fit(module, torch.utils.data.DataLoader([images] * 2, batch_size=None))
    assert transform.report.compiled_steps == 2 and layouts and all(layouts)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(6, *VECTORS))


@pytest.mark.parametrize(
    ("options", "is_sized", "exact_from"),
    [
        ({"max_epochs": 3}, True, 0),
        ({"max_epochs": 3, "max_steps": 4, "accumulate_grad_batches": 1}, True, 0),
        ({"max_epochs": -1, "max_steps": 9}, False, 0),
        ({"max_epochs": 3}, False, 6),
    ],
)
def test_the_batches_left_are_those_that_follow(options, is_sized, exact_from):
    left = []

    class Count(L.Callback):
        def on_train_batch_end(self, runner, *args):
            left.append(batches_left(runner))

    data = loader([VECTORS] * 6) if is_sized else torch.utils.data.DataLoader(Stream(), batch_size=None)
    trainer(callbacks=[Count()], **options).fit(Task(nn.Linear(8, 8)), data)
    assert left[exact_from:] == list(range(len(left)))[::-1][exact_from:] and max(left) < 10_000
