"""What differs on a GPU. Each test runs on the CPU too, as far as it can; `make gpu-check` runs the CUDA half."""

import copy
import json

import fiddle as fdl
import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch._dynamo.utils import counters

import lit_jit
from lit_jit import CausalLM, JitConfig, JitTransform, SquadDataModule
from lit_jit.lm.attention import function, kernels
from lit_jit.lm.attention.tree import Tree
from lit_jit.lm.loss.forward import packed_logits
from lit_jit.train.hardware import choose_precision
from tests.helpers import full, own_loss, pairs, questions, tiny_model, trainer

pytestmark = pytest.mark.filterwarnings("error:The .* attention kernel failed")
CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
ROWS = questions(12)


def model_for_kernels(kind="mistral"):
    return tiny_model(kind, head_dim=16, sliding_window=20)


def half_precision(device):
    """GPUs before Ampere have no bf16."""
    return "bf16-mixed" if device == "cpu" else choose_precision(device)


def half(device):
    return numbers_for(half_precision(device), device)


def numbers_for(precision, device):
    if precision != "16-mixed":
        return {"precision": precision}
    # From its usual start, the scaler skips steps while it finds its level.
    return {"plugins": MixedPrecision(precision, device, torch.amp.GradScaler(device, init_scale=256))}


def losses(device, tokenizer, *callbacks, steps=3, precision="32-true", **options):
    class Keep(L.Callback):
        def on_train_batch_end(self, runner, module, outputs, *args):
            found.append(outputs["loss"])

    found = []
    module = CausalLM(model_for_kernels(), tokenizer, optim=lit_jit.optim.pytorch_adam_with_flat_lr(1e-3), **options)
    runner = trainer(
        accelerator=device,
        devices=1,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=[Keep(), *callbacks],
        **numbers_for(precision, device),
    )
    runner.fit(module, SquadDataModule(ROWS, seq_length=256, micro_batch_size=2, val_fraction=0))
    return torch.stack(found).cpu()


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_flex_forward_equals_the_dense_mask(kind, device, tokenizer):
    model = model_for_kernels(kind).to(device)
    batch = next(iter(SquadDataModule(ROWS, tokenizer, seq_length=256, micro_batch_size=2).train_dataloader()))
    batch = {key: value.to(device) for key, value in batch.items() if torch.is_tensor(value)}
    dense, flex = (Tree(batch["ends"], batch["position_ids"], kernel) for kernel in ("sdpa", "flex"))
    flex.block_masks = {window: flex.block_mask(window) for window in (0, 20)}
    with torch.no_grad():
        torch.testing.assert_close(
            packed_logits(model, batch, flex), packed_logits(model, batch, dense), atol=1e-4, rtol=1e-4
        )


def gradient_gaps(device, tokenizer, transform, data=(), **options):
    """For each weight, how far one step's gradient in half precision is from the separate examples' in fp32."""

    class Keep(L.Callback):
        def on_train_batch_end(self, runner, module, *args):
            if runner.is_last_batch:
                found.update({name: weight.grad.float().cpu() for name, weight in module.model.named_parameters()})

    found, expected = {}, model_for_kernels()
    own_loss(expected, tokenizer, pairs(ROWS[:8])).backward()
    module = CausalLM(model_for_kernels(), tokenizer, optim=lit_jit.optim.pytorch_sgd_with_flat_lr(0.0), **options)
    # Four epochs of one batch, because CUDA graphs are replayed from the third call on.
    runner = trainer(accelerator=device, devices=1, max_epochs=4, callbacks=[Keep(), transform], **half(device))
    settings = {"seq_length": 576, "micro_batch_size": 2, "val_fraction": 0} | dict(data)
    runner.fit(module, SquadDataModule(ROWS[:8], **settings))
    assert runner.global_step == 4
    return {name: float((found[name] - w.grad).norm() / w.grad.norm()) for name, w in expected.named_parameters()}


def assert_right_and_compiled(gaps, transform):
    assert all(gap < 0.1 for gap in gaps.values()), gaps
    report = transform.report
    assert (report.compiled_steps, report.fallbacks, report.graph_breaks) == (4, 0, 0) and report.coverage > 0.5, report


PADDED = {"packing": "padded", "micro_batch_size": 8}
GPU_CASES = {
    "sdpa at 64 past 128": ({}, {}, {"attention": "sdpa"}),
    "sdpa": ({}, {"seq_length": 512}, {"attention": "sdpa"}),
    "flex": ({}, {}, {"attention": "flex"}),
    "long rows": ({}, {"seq_length": 2176}, {}),
    "checkpointed": ({}, {}, {"activation_checkpointing": True}),
    "padded": ({}, PADDED, {}),
    "graphs": ({"torch_kwargs": {"mode": "reduce-overhead"}}, {"seq_length": 512}, {}),
    "thunder": ({"use_thunder": True}, {}, {}),
}


@pytest.mark.parametrize(
    ("device", "case"),
    [full("cpu", "checkpointed"), *(pytest.param("cuda", case, marks=CUDA.marks) for case in GPU_CASES)],
)
def test_gradients_in_half_precision(device, case, tokenizer):
    config, data, options = GPU_CASES[case]
    transform = JitTransform(JitConfig(on_error="raise", **config))
    skips = counters["inductor"]["cudagraph_skips"]
    assert_right_and_compiled(gradient_gaps(device, tokenizer, transform, data, **options), transform)
    if case == "graphs":
        from torch._inductor.cudagraph_trees import get_manager

        manager = get_manager(torch.cuda.current_device(), create_if_none_exists=False)
        assert manager and any(manager.roots.values()) and counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("fault", ["no query and key gradients", "eager"])
def test_the_comparison_can_fail(fault, device, tokenizer, monkeypatch):
    transform = JitTransform(JitConfig(torch_kwargs={"backend": "aot_eager"}, use_torch=fault != "eager"))
    masked = function._masked
    if fault != "eager":
        monkeypatch.setattr(kernels, "checks_on", lambda device: False)
        monkeypatch.setattr(
            function, "_masked", lambda q, k, *rest: masked(q.detach() + 0 * q, k.detach() + 0 * k, *rest)
        )
    gaps = gradient_gaps(device, tokenizer, transform, attention="sdpa")
    assert (max(gaps.values()) < 0.1) == (fault == "eager")
    with pytest.raises(AssertionError):
        assert_right_and_compiled(gaps, transform)


@pytest.mark.parametrize("device", [full("cpu"), CUDA])
@pytest.mark.parametrize(
    "options", [{"quantize": "nf4", "peft": lit_jit.LoRA(4)}, {"dtype": "bf16"}], ids=["nf4", "bf16"]
)
def test_narrow_weights_train_compiled_and_export(options, device, tokenizer, tmp_path):
    pytest.importorskip("bitsandbytes" if "quantize" in options else "torchao")
    tiny_model(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    module = CausalLM(tmp_path / "base", tokenizer, max_new_tokens=2, activation_checkpointing=True, **options)
    transform = JitTransform(JitConfig(on_error="raise"))
    runner = trainer(
        accelerator=device, devices=1, max_steps=4, gradient_clip_val=1, callbacks=[transform], **half(device)
    )
    data = SquadDataModule(ROWS, seq_length=256, micro_batch_size=2)
    run = lit_jit.finetune(module, data, runner, "run", optim=lit_jit.optim.pytorch_adam_with_flat_lr(1e-2))
    summary = json.loads((run / "summary.json").read_text())
    assert summary["after"]["val_loss"] < summary["before"]["val_loss"] - 0.3
    assert (transform.report.compiled_steps, transform.report.fallbacks) == (4, 0)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_scores(device, tokenizer):
    model = model_for_kernels()
    expected = own_loss(copy.deepcopy(model), tokenizer, pairs(ROWS)).item()
    module, data = CausalLM(model, tokenizer, max_new_tokens=3), SquadDataModule(ROWS, val_source=ROWS)
    (scores,) = trainer(accelerator=device, devices=1).validate(module, data, verbose=False)
    assert scores["val_loss"] == pytest.approx(expected, rel=1e-3) and "val_f1" in scores


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("precision", ["16-mixed", "half"])
def test_clipping_and_fused_adam(precision, device, tokenizer):
    actual = losses(device, tokenizer, steps=4, precision=half_precision(device) if precision == "half" else precision)
    torch.testing.assert_close(actual, losses("cpu", tokenizer, steps=4), atol=0.05, rtol=0)


@pytest.mark.parametrize("device", [CUDA])
def test_the_search_for_a_batch_size(device, tokenizer):
    data = SquadDataModule(ROWS, seq_length=256, val_fraction=0)
    runner = trainer(accelerator=device, devices=1, max_steps=1)
    lit_jit.finetune(CausalLM(model_for_kernels(), tokenizer), data, runner, find_batch_size=True)
    assert data.micro_batch_size == len(data.train_dataloader().dataset)


@pytest.mark.parametrize("device", [CUDA])
def test_no_host_sync_in_the_recipes_unlogged_steps(device, tokenizer, tmp_path):
    class Strict(L.Callback):
        """Watches steps 3 to 5 whole, with their copies to the device and the other callbacks."""

        def on_train_batch_end(self, runner, *args):
            torch.cuda.set_sync_debug_mode("error" if 2 <= runner.global_step < 5 else "default")

    for part in (model_for_kernels(), tokenizer):
        part.save_pretrained(tmp_path / "base")
    settings = {"accelerator": device, "max_steps": 6, "seq_length": 256, "micro_batch_size": 1, "val_fraction": 0}
    settings["precision"] = "bf16-mixed" if half_precision(device) == "bf16-mixed" else "32-true"
    data = fdl.Config(SquadDataModule, questions(40))
    config = lit_jit.finetune_config(str(tmp_path / "base"), data, out=str(tmp_path / "run"), **settings)
    config.trainer.callbacks = [Strict(), *config.trainer.callbacks]
    try:
        summary = json.loads((fdl.build(config) / "summary.json").read_text())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (summary["steps"], summary["jit"]["graphs"], summary["jit"]["fallbacks"]) == (6, 1, 0)
