import logging

import lightning as L
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lit_jit import JitTransform
from tests.helpers import assert_same_state, trainer
from tests.jit.test_auto import TiedHead, headed
from tests.jit.zoo import VECTORS, ZOO, Block, Plain, Task, cheap, fit, fit_zoo, loader, own_warnings, stack


def counted_share(module, batch, paths):
    """By torch's own counter on an eager forward and backward: all FLOPs, and those of each part run by itself."""
    calls = []
    for path in paths:
        module.get_submodule(path).register_forward_pre_hook(
            lambda part, args, kwargs: calls.append((part, args, kwargs, torch.is_grad_enabled())), with_kwargs=True
        )
    with sdpa_kernel(SDPBackend.MATH):  # the counter does not know the CPU's fused attention
        with FlopCounterMode(display=False) as whole:
            module.training_step(batch, 0).backward()
        inside = 0
        for part, args, kwargs, gradients in list(calls):
            args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
            with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(gradients):
                output = part.forward(*args, **kwargs)
                output = output[0] if isinstance(output, tuple) else output  # in transformers 4
                if output.requires_grad:
                    output.sum().backward()
            inside += counter.get_total_flops()
    return inside / whole.get_total_flops()


def bert():
    module = ZOO["bert"][0](0.0)
    module.model.config.use_cache = False
    return module


CASES = {
    "head": (lambda: Task(headed()), VECTORS, "@blocks"),
    "own-code": (TiedHead, VECTORS, "@blocks"),
    "teacher": (lambda: ZOO["distillation"][0](0.0), VECTORS, "@blocks"),
    "teacher-alone": (lambda: ZOO["distillation"][0](0.0), VECTORS, "teacher"),
    "convolutions": (lambda: ZOO["resnet"][0](0.0), (4, 3, 8, 8), "1.*"),
    "attention-left-eager": (lambda: ZOO["vit"][0](0.0), (4, 3, 32, 32), "layers.*.linear*"),
    "attention-compiled": (lambda: ZOO["vit"][0](0.0), (4, 3, 32, 32), "layers.0"),
    "bert": (bert, None, "@blocks"),
}


@pytest.mark.parametrize("name", CASES)
def test_coverage_agrees_with_an_independent_count(name):
    build, shape, selector = CASES[name]
    with own_warnings() as messages:
        fit(build, transform := cheap(selector, torch_kwargs={"backend": "eager"}), shapes=[shape] * 2)
    paths = [path for module in transform.report.modules for path in module.calls]
    expected = counted_share(build(), next(iter(loader([shape]))), paths)
    assert transform.report.coverage == pytest.approx(expected, abs=0.01) and 0.05 < expected < 0.9
    assert len(messages) == (expected < 0.5)


def test_low_coverage_names_the_part_and_the_setting(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    with pytest.warns(UserWarning, match=r"coverage is 1\d%.*teacher, 8\d% \(set module_selector='@auto'\)"):
        fit_zoo("distillation", cheap())
    first_line, table = (text for text in caplog.messages if "graph(s)" in text)
    assert "1 of 1 step(s) compiled; coverage 1" in first_line and "Left eager: teacher" in first_line
    assert "3 of 3 step(s) compiled; coverage 1" in table and "Left eager: teacher" in table


def test_training_that_bypasses_the_graph_of_validation():
    build, shape = ZOO["vae"]
    data, transform = loader([shape] * 3), cheap()
    with pytest.warns(UserWarning, match="training bypasses what was compiled"):
        trainer(callbacks=[transform], num_sanity_val_steps=1).fit(build(0.0), data, data)
    report = transform.report
    assert (report.graphs, report.steps, report.compiled_steps, report.coverage) == (1, 3, 0, 0)


def test_parameters_count_where_there_are_no_flops():
    class Lookup(Plain):
        def __init__(self):
            super().__init__()
            self.model = nn.LayerNorm(8)
            self.table = nn.Embedding(50, 8)

        def training_step(self, ids, batch_idx):
            return self.model(self.table(ids)).sin().mean()

    with own_warnings():
        fit(Lookup, transform := cheap(), shapes=[None])
    assert transform.report.coverage == pytest.approx(16 / 416, abs=1e-5)
    fit(Lookup, transform := cheap("@auto"), shapes=[None] * 2)
    assert transform.report.coverage == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_does_not_change_the_share(reentrant):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for part in list(self)[1:]:
                x = checkpoint(part, x, use_reentrant=reentrant)
            return x

    def layers():
        return [*stack(), nn.Linear(8, 50)]

    fit(lambda: Recomputing(*layers()), actual := cheap())
    fit(lambda: nn.Sequential(*layers()), expected := cheap())
    assert actual.report.coverage == expected.report.coverage < 0.9


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_teacher_on_torchs_fused_path_counts(mode):
    class Taught(Plain):
        def __init__(self):
            super().__init__()
            self.model = Block()
            self.teacher = nn.TransformerEncoderLayer(8, 2, 64, batch_first=True).eval()
            self.projection = nn.Linear(8, 8)

        def training_step(self, x, batch_idx):
            with mode():
                target = self.projection(self.teacher(x))
            return (self.model(x) - target.clone()).square().mean()

    with own_warnings():
        fit(Taught, transform := cheap(), shapes=[(2, 5, 8)])
    student = 5 * 8 * 16  # two layers forward; backward for both weights and one input
    teacher = 4 * 8 * 8 + 2 * 5 * 8 + 2 * 8 * 64 + 8 * 8
    assert transform.report.coverage == pytest.approx(student / (student + teacher), abs=1e-5)


@pytest.mark.parametrize("name", ["resnet", "flat-cnn", "gan", "llama"])
def test_measuring_changes_nothing(name, monkeypatch):
    class Counts(L.Callback):
        def on_fit_start(self, trainer, module):
            self.calls = []
            module.register_forward_hook(lambda *_: self.calls.append("forward"))
            next(module.parameters()).register_hook(lambda _: self.calls.append("gradient"))

    def run():
        counts, transform = Counts(), cheap()
        with own_warnings():
            module = fit_zoo(name, transform, counts, dropout=0.3)
        return module, torch.get_rng_state(), counts.calls, transform.report

    module, state, calls, report = run()
    monkeypatch.setattr("lit_jit.jit.engine.coverage.CoverageMonitor.start_step", lambda *_: None)
    expected, expected_state, expected_calls, unmeasured = run()
    assert_same_state(module, expected, 0)
    assert torch.equal(state, expected_state) and calls == expected_calls
    assert (report.graphs, report.compiled_steps) == (unmeasured.graphs, 3)
    assert report.coverage > 0.5 and unmeasured.coverage == 0


def test_steps_are_counted_with_compiling_off():
    from lit_jit import JitConfig, JitReport

    with own_warnings() as messages:
        fit(stack, transform := JitTransform(JitConfig(use_torch=False)))
    assert transform.report == JitReport(steps=3) and not messages


def test_training_gets_its_first_line_after_an_earlier_validation(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    module, data = Task(stack()), loader([VECTORS] * 2)
    runner = trainer(callbacks=[cheap(torch_kwargs={"backend": "eager"})])
    runner.validate(module, data)
    runner.fit(module, data)
    assert sum("1 of 1 step(s) compiled; coverage 92%" in text for text in caplog.messages) == 1
