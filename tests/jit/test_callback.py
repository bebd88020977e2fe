import copy
import json
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import lightning as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_jit import JitConfig, JitTransform
from tests.helpers import QUIET, assert_same_state, full, succeeds, trainer
from tests.jit.two_ranks import wide
from tests.jit.zoo import VECTORS, ZOO, Block, Task, cheap, fit, fit_zoo, loader, stack


def all_compiled(transform):
    modules = transform.report.modules
    return modules and all(m.graphs and not m.eager_calls and all(m.calls.values()) for m in modules)


@pytest.mark.parametrize("build", [stack, lambda count: ZOO["llama"][0](0.0, layers=count)])
def test_equal_blocks_share_their_graph(build):
    two, twelve, shapes = cheap(), cheap(), [VECTORS if build is stack else None] * 2
    fit(lambda: build(2), two, shapes=shapes)
    assert_same_state(fit(lambda: build(12), twelve, shapes=shapes), fit(lambda: build(12), shapes=shapes))
    assert twelve.report.graphs == two.report.graphs == 1 and all_compiled(twelve)


def test_shared_graph_fills_every_slot_of_the_cache():
    module = fit_zoo("llama", cheap())
    ids = torch.randint(50, (1, 5))
    eager = copy.deepcopy(module)
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(
        module.model.generate(ids, **options).logits, eager.model.generate(ids, **options).logits
    )


def test_twelve_classes_all_compile():
    classes = [type(f"Block{i}", (Block,), {}) for i in range(12)]
    fit(lambda: nn.ModuleDict({"net": nn.Sequential(*(kind() for kind in classes))})["net"], transform := cheap("?*"))
    assert transform.report.graphs == 12 and all_compiled(transform)


def test_blocks_that_differ_in_an_attribute_keep_their_own():
    class Scaled(Block):
        def forward(self, hidden):
            return super().forward(hidden) * (2 if self.mode == "double" else 1)

    def build():
        model = stack(block=Scaled)
        model[1].mode, model[2].mode = "double", "plain"
        return model

    assert_same_state(fit(build, cheap()), fit(build))


def test_thirty_lengths_take_few_compiles():
    fit(stack, transform := cheap(), shapes=[(2, length, 8) for length in range(1, 31)])
    assert transform.report.graphs <= 3 and all_compiled(transform)
    assert "'hidden' size mismatch" in transform.report.modules[0].recompiles[0]


@pytest.mark.parametrize("options", [{"torch_kwargs": {"backend": "eager", "dynamic": False}}, {"use_thunder": True}])
def test_storm_of_recompiles_warns_once(options):
    with pytest.warns(UserWarning) as caught:
        fit(stack, transform := JitTransform(JitConfig(**options)), shapes=[(2, length, 8) for length in range(2, 13)])
    (message,) = [str(w.message) for w in caught if "JitTransform" in str(w.message)]
    assert "'hidden' size mismatch" in message and "pad it" in message
    assert transform.report.recompiles == 10


def test_recompile_limit_is_a_fallback(monkeypatch):
    monkeypatch.setattr("lit_jit.jit.runtime.group._LIMIT", 2)
    transform = cheap(torch_kwargs={"backend": "eager", "dynamic": False})
    with pytest.warns(UserWarning, match="too many recompiles"):
        fit(stack, transform, shapes=[(n, 8) for n in range(2, 7)])
    assert (transform.report.graphs, transform.report.fallbacks) == (2, 1)


def test_every_stage_in_any_order():
    module, transform, data = Task(stack()), cheap(), loader([VECTORS] * 2)
    runner = trainer(callbacks=[transform])
    for stage in ("predict", "fit", "test", "validate", "fit"):
        calls = sum(sum(m.calls.values()) for m in transform.report.modules)
        runner.fit_loop.max_epochs += 1
        getattr(runner, stage)(module, data)
        assert sum(transform.report.modules[0].calls.values()) > calls
    assert all_compiled(transform) and transform.report.graphs <= 3


def test_hooks_run_even_when_added_later():
    class AddHooks(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if batch_idx == 0:
                module.model[2].register_forward_hook(lambda m, args, out: out * 2)
                module.model[1].up.register_forward_pre_hook(lambda m, args: args[0] + 1)

    assert_same_state(fit(stack, cheap(), AddHooks()), fit(stack, AddHooks()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
@pytest.mark.parametrize(("name", "selector"), [("mlp", ""), ("lstm", "lstm")])
@pytest.mark.filterwarnings("ignore:JitTransform")
def test_copies_are_eager_and_run_their_own_weights(duplicate, name, selector):
    module = fit_zoo(name, transform := cheap(selector))
    twin = duplicate(module)
    assert all(part._compiled_call_impl is None and "forward" not in vars(part) for part in twin.modules())
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.zero_()
    assert not twin.model(torch.ones(ZOO[name][1])).any()
    assert duplicate(transform).report.to_dict() == transform.report.to_dict()


def test_checkpoint_loads_without_the_callback(tmp_path):
    module = fit(stack, cheap())
    module.trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert_same_state(Task.load_from_checkpoint(tmp_path / "a.ckpt", model=stack()), module, 0)


def test_later_transform_replaces_or_removes():
    module, second = fit(stack, cheap()), cheap("")
    trainer(callbacks=[second]).fit(module, loader([VECTORS]))
    assert all_compiled(second) and module.model[1]._compiled_call_impl is None
    trainer(callbacks=[JitTransform(JitConfig(use_torch=False))]).fit(module, loader([VECTORS]))
    assert module.model._compiled_call_impl is None and not hasattr(module, "_compiled")


def test_module_that_the_user_compiled_is_left_alone():
    def build():
        model = stack()
        model[1].compile(backend="eager")
        return model

    module = fit(build, transform := cheap())
    assert "model.1 is already compiled" in str(transform.report)
    assert list(transform.report.modules[0].calls) == ["model.2"]
    assert hasattr(module.model[1]._compiled_call_impl, "_torchdynamo_orig_callable")


def test_no_global_setting_stays_changed():
    def settings():
        """A copy of an object never equals it, and an older torchao leaves one among inductor's settings."""
        configs = (torch._dynamo.config, torch._functorch.config, torch._inductor.config)
        items = [item for config in configs for item in config.get_config_copy().items()]
        return [(key, type(value) if type(value).__eq__ is object.__eq__ else value) for key, value in items]

    before = settings()
    fit(stack, cheap())
    assert settings() == before


def test_never_called_is_reported_and_warned():
    class Direct(Task):
        def training_step(self, batch, batch_idx):
            return self.model.forward(batch).mean()

    with pytest.warns(UserWarning, match="zero graphs.*selected but never called: model"):
        fit(lambda: Direct(stack()), transform := cheap(""))
    assert transform.report.to_dict()["modules"][0]["never_called"] == ["model"]


def test_graph_break_has_its_reason_and_line_and_totals_are_logged(tmp_path):
    class Talks(Block):
        def forward(self, hidden):
            hidden = self.up(hidden)
            print(end="")
            return self.down(hidden)

    logger = CSVLogger(tmp_path)
    fit(lambda: stack(block=Talks), transform := cheap(), logger=logger)
    (reason,) = json.loads(json.dumps(transform.report.to_dict()))["modules"][0]["graph_breaks"]
    assert f"test_callback.py:{Talks.forward.__code__.co_firstlineno + 2}" in reason and "builtin" in reason
    assert "jit/graphs" in next(tmp_path.rglob("metrics.csv")).read_text() and transform.report.compile_seconds > 0


def broken_forward(graph, inputs):
    raise RuntimeError("no kernel")


def broken_backward(graph, inputs):
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=lambda graph, inputs: graph, bw_compiler=broken_forward)(graph, inputs)


@pytest.mark.parametrize("backend", [broken_forward, broken_backward])
def test_failure_repeats_no_side_effect(backend):
    transform = cheap(torch_kwargs={"backend": backend})
    with warnings.catch_warnings(record=True, action="always") as caught:
        module = fit_zoo("resnet", transform, dropout=0.2)
    assert_same_state(module, fit_zoo("resnet", dropout=0.2), 0)
    assert ["no kernel" in str(w.message) for w in caught if "JitTransform" in str(w.message)] == [True]
    assert (transform.report.graphs, transform.report.fallbacks) == (0, 1)
    with pytest.raises(RuntimeError, match="no kernel.*on_error='eager'"):
        fit_zoo("resnet", cheap(torch_kwargs={"backend": backend}, on_error="raise"))


def test_fullgraph_failure_follows_on_error():
    with pytest.warns(UserWarning, match="runs eagerly"):
        fit_zoo("lstm", cheap(torch_kwargs={"backend": "eager", "fullgraph": True}))
    with pytest.raises(RuntimeError, match="Compiling model"):
        fit_zoo("lstm", cheap(torch_kwargs={"backend": "eager", "fullgraph": True}, on_error="raise"))


@pytest.mark.parametrize("on_error", ["eager", "raise"])
def test_users_exceptions_pass_through_and_spoil_nothing(on_error):
    class Picky(Block):
        def forward(self, hidden):
            if len(hidden) == 3:
                raise KeyError("mine")
            return super().forward(hidden)

    module = fit(lambda: stack(block=Picky), transform := cheap(on_error=on_error))
    with pytest.raises(KeyError, match="mine"):
        module.model(torch.ones(3, 8))
    with pytest.raises(RuntimeError, match="^(addmm: )?mat1 and mat2 shapes"):
        module.model[1](torch.ones(4, 5))
    module.model(torch.ones(5, 8))
    assert all_compiled(transform)


def test_threads():
    module, x = fit(stack, transform := cheap()), torch.ones(VECTORS)
    expected = module.model(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, expected) for y in pool.map(module.model, [x] * 200))
    assert all_compiled(transform) and "forward" not in vars(module.model[1])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_around_blocks(reentrant):
    class Recomputing(nn.Sequential):
        def forward(self, x):
            x = self[0](x)
            for block in list(self)[1:]:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    transform = cheap(verify=True, on_error="raise")
    assert_same_state(fit(lambda: Recomputing(*stack()), transform), fit(lambda: Recomputing(*stack())))
    assert transform.report.graphs > 0 and transform.report.fallbacks == 0


def test_weight_averaging_and_late_adapters():
    class Adapt(L.Callback):
        def on_train_start(self, trainer, module):
            module.model[1] = nn.Sequential(module.model[1], nn.Tanh())

    for make in (Adapt, getattr(L.pytorch.callbacks, "WeightAveraging", Adapt)):  # it came with Lightning 2.6
        assert_same_state(fit(stack, transform := cheap(), make()), fit(stack, make()))
        assert all_compiled(transform)


def test_tuner():
    module, transform, data = Task(stack()), cheap(), loader([VECTORS] * 30)
    module.lr, runner = 0.1, trainer(callbacks=[transform])
    Tuner(runner).lr_find(module, data, num_training=25)
    runner.fit(module, data)
    assert all_compiled(transform)


def test_pytorch_lightning_trainer():
    class Legacy(pytorch_lightning.LightningModule):
        training_step, configure_optimizers = Task.training_step, Task.configure_optimizers

    module, transform = Legacy(), cheap()
    module.model = stack()
    runner = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=transform, logger=False, **QUIET)
    runner.fit(module, loader([VECTORS]))
    assert all_compiled(transform)


class Stacked(Task):
    def __init__(self):
        super().__init__(stack())


def test_lightning_cli_yaml(tmp_path):
    (tmp_path / "a.yaml").write_text("""
trainer:
  max_epochs: 1
  accelerator: cpu
  callbacks:
    - class_path: lit_jit.JitTransform
      init_args:
        config:
          module_selector: "*.up"
          torch_kwargs: {backend: eager}
""")
    cli = LightningCLI(Stacked, args=["--config", str(tmp_path / "a.yaml")], run=False)
    cli.trainer.fit(cli.model, loader([VECTORS]))
    assert list(cli.trainer.callbacks[0].report.modules[0].calls) == ["model.1.up", "model.2.up"]
    assert all_compiled(cli.trainer.callbacks[0])


@pytest.mark.parametrize(
    ("strategy", "selector"), [("ddp", "@step"), full("ddp_spawn", "@auto"), full("fsdp2", "@auto")]
)
def test_two_ranks(strategy, selector, tmp_path):
    succeeds("-m", "tests.jit.two_ranks", strategy, tmp_path, selector)
    expected = fit(wide, shapes=[VECTORS] * 4, accumulate_grad_batches=2)
    for rank in range(2):
        result = torch.load(tmp_path / f"{rank}.pt")
        assert result["graphs"] > 0 and result["fallbacks"] == 0
        assert result["compiled_steps"] == 2 and result["coverage"] > 0.9
        assert_same_state(result["state"], expected)
