"""One call that cannot be compiled leaves the others compiled, and the module usable by other tools."""

import copy

import pytest
import torch
from lightning.pytorch.utilities.model_summary import ModelSummary
from torch import nn
from torch.autograd import forward_ad

from lit_jit import JitConfig, JitTransform
from lit_jit.jit.compat.history import about_recompile
from tests.helpers import assert_same_state, full, succeeds, trainer
from tests.jit.zoo import VECTORS, Block, Task, cheap, fit, fit_zoo, loader, own_warnings, stack

EAGER = {"backend": "eager"}


class Summarised(Task):
    def __init__(self):
        super().__init__(stack())
        self.example_input_array = torch.ones(VECTORS)

    def forward(self, x):
        return self.model(x)


@pytest.mark.skipif(not hasattr(ModelSummary, "total_flops"), reason="Lightning 2.5 counts no FLOPs")
def test_model_summary():
    module = fit(Summarised, transform := cheap(on_error="raise"), enable_model_summary=True)
    assert (transform.report.graphs, transform.report.fallbacks, transform.report.compiled_steps) == (1, 0, 3)
    actual, expected = ModelSummary(module, -1), ModelSummary(Summarised(), -1)
    assert (actual.total_flops, actual.out_sizes) == (expected.total_flops, expected.out_sizes)


class Padded(Task):
    """In evaluation, the stock encoder turns a padded batch into a nested tensor."""

    def __init__(self):
        super().__init__(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2))

    def training_step(self, x, batch_idx):
        return self.model(x, src_key_padding_mask=(torch.arange(5) > 2).expand(len(x), 5))[:, :3].square().mean()


@pytest.mark.parametrize(("selector", "verify"), [("@blocks", True), ("", False), ("@step", False)])
def test_nested_tensors_in_the_sanity_check(selector, verify):
    def run(*callbacks):
        torch.manual_seed(0)
        module, data = Padded(), loader([(4, 5, 8)] * 2)
        trainer(callbacks=list(callbacks), num_sanity_val_steps=2, max_epochs=2).fit(module, data, data)
        return module

    module, eager = run(transform := cheap(selector, verify=verify, on_error="raise")), run()
    assert_same_state(module, eager)
    torch.testing.assert_close(module.trainer.callback_metrics, eager.trainer.callback_metrics)
    untraced = int(not selector and torch.__version__ < "2.10")  # the whole encoder, in evaluation
    assert (transform.report.compiled_steps, transform.report.coverage, transform.report.fallbacks) == (4, 1, untraced)


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


ODD = {
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "forward-mode": tangent,
}


@pytest.mark.parametrize("options", [{"torch_kwargs": {"backend": "aot_eager"}}, {"use_thunder": True}])
@pytest.mark.parametrize("name", ODD)
def test_transformed_call_runs_eagerly_and_the_next_compiled(name, options):
    class Sometimes(Task):
        def training_step(self, x, batch_idx):
            return (self.model(x) if batch_idx % 2 else ODD[name](self.model, x)).square().mean()

    transform = JitTransform(JitConfig("@blocks", **options, on_error="raise"))
    run = {"shapes": [VECTORS] * 6}
    with own_warnings() as messages:
        assert_same_state(fit(lambda: Sometimes(stack()), transform, **run), fit(lambda: Sometimes(stack()), **run))
    report = transform.report
    assert (report.compiled_steps, report.graphs, report.modules[0].eager_calls) == (3, 1, 6)
    assert "some calls ran eagerly" in str(report) and report.coverage > 0.8 and messages == []


class Breaks(Block):
    def forward(self, hidden):
        hidden = self.up(hidden)
        print(end="")
        return self.down(hidden)


def test_sweep_compiles_its_last_fit_as_its_first(request):
    def backend(graph, inputs):
        sizes.append([type(size) for value in inputs for size in getattr(value, "shape", [None])])
        return graph.forward

    seen = []
    # Lower than Dynamo's own limit of 256, so that a few fits show what hundreds would.
    fits = request.config.getoption("--sweep")
    with torch._dynamo.config.patch(accumulated_recompile_limit=min(fits, 256) // 2):
        for number in range(fits):
            sizes = []
            transform = cheap(torch_kwargs={"backend": backend}, on_error="raise")
            fit(lambda: stack(block=Breaks), transform, shapes=[(2 + number, 8)])
            seen.append((transform.report.graphs, transform.report.recompiles, transform.report.coverage > 0.8, sizes))
    assert seen[0][:3] == (2, 0, True) and all(each == seen[0] for each in seen)


def test_frame_that_failed_in_one_fit_compiles_in_the_next():
    class Picky(Breaks):
        def forward(self, hidden):
            for _ in range(2):
                hidden = self.down(self.up(hidden))
                if self.talks:
                    print(end="")
            return hidden

    for Picky.talks, graphs in ((True, 0), (False, 1)):
        with own_warnings():
            fit(lambda: stack(block=Picky), transform := cheap(torch_kwargs=EAGER))
        assert transform.report.graphs == graphs
    compiled = []
    torch.compile(Picky(), backend=lambda graph, inputs: compiled.append(graph) or graph)(torch.ones(VECTORS))
    assert len(compiled) == 1


@pytest.mark.filterwarnings("ignore:.*(deprecated|TorchScript)")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize("method", ["script", "trace"])
def test_torchscript_after_fit(method):
    module, x = fit(Summarised, cheap("@auto")), torch.ones(VECTORS)
    torch.testing.assert_close(module.to_torchscript(method=method)(x), module(x))


def test_export_after_fit():
    module, x = fit(stack, cheap()), torch.ones(VECTORS)
    torch.testing.assert_close(torch.export.export(module.model, (x,)).module()(x), module.model(x))


def test_data_parallel_replica_runs_its_own_weights():
    block = fit(stack, cheap()).model[1]
    other = copy.deepcopy(Block())
    replica = block._replicate_for_data_parallel()
    replica._modules = other._modules
    x = torch.ones(VECTORS)
    torch.testing.assert_close(replica(x), other(x))


@pytest.mark.parametrize("first", [full("lightning.pytorch"), "pytorch_lightning"])
def test_importing_changes_no_logger(first):
    script = f"""
import logging
import {first} as package
logging.getLogger("{first}").setLevel(logging.ERROR)
from lit_jit import JitTransform
package.Trainer(callbacks=JitTransform())
"""
    assert "GPU available" not in succeeds("-c", script).stderr


@pytest.mark.parametrize("precision", ["64-true", full("bf16-true"), full("16-true"), "bf16-mixed"])
@pytest.mark.parametrize(("name", "selector"), [("resnet", "@blocks"), ("flat-cnn", "@step")])
def test_verify_in_any_precision(name, selector, precision):
    transform = cheap(selector, verify=True, on_error="raise")
    assert_same_state(
        fit_zoo(name, transform, precision=precision), fit_zoo(name, cheap(selector), precision=precision), 0
    )
    assert transform.report.modules[0].verify["result"] == "matches eager"


def test_verify_on_a_module_that_cannot_be_copied():
    class Registered(Block):
        def forward(self, hidden):
            return super().forward(hidden) * scales[self.up.weight]

    def build():
        model = nn.Sequential(Registered())
        scales[model[0].up.weight] = 2
        return model

    scales = {}
    assert_same_state(fit(build, transform := cheap(verify=True, on_error="raise")), fit(build))
    assert transform.report.modules[0].verify["result"].startswith("not checked, because it does not run on copies")


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda step: step, "Python number"),
        (lambda step: "a" * step, "string"),
        (lambda step: [0] * step, "list or dict"),
        (lambda step: torch.ones(step), "pad it"),
    ],
)
def test_advice_fits_the_recompile(value, words):
    class Reads(nn.Linear):
        def forward(self, x, setting):
            return super().forward(x) * (setting if isinstance(setting, int) else len(setting))

    class Varies(Task):
        def training_step(self, x, batch_idx):
            return self.model(x, value(batch_idx + 2)).mean()

    transform = cheap(torch_kwargs=EAGER | {"dynamic": False})
    fit(lambda: Varies(Reads(8, 8)), transform, shapes=[VECTORS] * 2)
    (cause,) = transform.report.modules[0].recompiles
    assert "setting" in cause and words in about_recompile(cause)
