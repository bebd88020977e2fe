"""What differs on a GPU. Each test runs on the CPU too, as far as it can; `make gpu-check` runs the CUDA half."""

import copy
import json

import fiddle as fdl
import lightning as L
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

import lit_jit
from lit_jit import CausalLM, JitConfig, JitTransform, SquadDataModule
from lit_jit.lm.attention.tree import Tree
from lit_jit.lm.forward import packed_logits
from lit_jit.train.hardware import choose_precision
from tests.helpers import own_loss, pairs, questions, tiny_model, trainer

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))
ROWS = questions(12)


def model_for_kernels(kind="mistral"):
    return tiny_model(kind, head_dim=16, sliding_window=20)


def half_precision(device):
    """GPUs before Ampere have no bf16."""
    return "bf16-mixed" if device == "cpu" else choose_precision(device)


def losses(device, tokenizer, *callbacks, steps=3, precision="32-true", **options):
    class Keep(L.Callback):
        def on_train_batch_end(self, runner, module, outputs, *args):
            found.append(outputs["loss"])

    found, numbers = [], {"precision": precision}
    if precision == "16-mixed":  # from its usual start, the scaler skips steps while it finds its level
        numbers = {"plugins": MixedPrecision(precision, device, torch.amp.GradScaler(device, init_scale=256))}
    module = CausalLM(model_for_kernels(), tokenizer, optim=lit_jit.optim.pytorch_adam_with_flat_lr(1e-3), **options)
    runner = trainer(
        accelerator=device,
        devices=1,
        max_steps=steps,
        gradient_clip_val=1.0,
        callbacks=[Keep(), *callbacks],
        **numbers,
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


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_mixed_precision_compiled_with_clipping_and_fused_adam(device, tokenizer):
    transform = JitTransform(JitConfig(on_error="raise"))
    actual = losses(device, tokenizer, transform, precision=half_precision(device))
    torch.testing.assert_close(actual, losses("cpu", tokenizer), atol=0.05, rtol=0)
    assert (transform.report.graphs, transform.report.graph_breaks) == (1, 0)


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_scores(device, tokenizer):
    model = model_for_kernels()
    expected = own_loss(copy.deepcopy(model), tokenizer, pairs(ROWS)).item()
    module, data = CausalLM(model, tokenizer, max_new_tokens=3), SquadDataModule(ROWS, val_source=ROWS)
    (scores,) = trainer(accelerator=device, devices=1).validate(module, data, verbose=False)
    assert scores["val_loss"] == pytest.approx(expected, rel=1e-3) and "val_f1" in scores


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"use_torch": False}, {"precision": "16-mixed"}),
        ({}, {"attention": "flex"}),
        ({"torch_kwargs": {"mode": "reduce-overhead"}}, {}),
        ({"use_thunder": True}, {}),
    ],
)
def test_settings_that_need_a_gpu(config, options, device, tokenizer):
    actual = losses(device, tokenizer, JitTransform(JitConfig(on_error="raise", **config)), steps=4, **options)
    torch.testing.assert_close(actual, losses("cpu", tokenizer, steps=4), atol=0.05, rtol=0)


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
