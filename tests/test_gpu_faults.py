"""Faults of the GPU path that show on a CPU."""

import ctypes
import inspect
import json
import os
import pickle
import signal
import time
import warnings
from collections import Counter
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import fiddle as fdl
import lightning as L
import psutil
import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.utilities import rank_zero_only
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import lit_jit
from lit_jit import CausalLM, JitConfig, JitTransform, RunError, SquadDataModule, finetune
from lit_jit.cli import build
from lit_jit.data.order import OrderedDataModule
from lit_jit.jit.errors import JitConfigError
from lit_jit.lm import lora
from lit_jit.lm.attention import function, kernels
from lit_jit.lm.generation import answering
from lit_jit.lm.weights import precision
from lit_jit.train import batch_size, hardware
from recipes.squad import squad
from tests.helpers import (
    ADAPTED_EXPERTS,
    COMPILED_EXPERTS,
    assert_same_state,
    full,
    pairs,
    questions,
    tiny_model,
    tiny_tokenizer,
    trainer,
)
from tests.jit.zoo import Task, cheap, stack
from tests.lm.test_exact import assert_exact, data_for, one_step, reference
from tests.lm.test_using import greedy
from tests.train.jobs import finish, forked, job, start, wait_for, weights


class HostReads(TorchFunctionMode):
    READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in self.READS:
            caller = next(frame for frame in inspect.stack(0)[1:] if frame.function != "__torch_function__")
            self.counts[f"{func.__name__} in {Path(caller.filename).name}"] += 1
        return func(*args, **kwargs or {})


class Watch(L.Callback):
    """Counts from the end of the second step to the end of the fourth, which log nothing."""

    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, runner, *args):
        if runner.global_step == 2:
            self.counts = Counter()
            self.barrier = torch.distributed.barrier
            torch.distributed.barrier = lambda *a, **k: self.counts.update(["barrier"]) or self.barrier(*a, **k)
            self.mode = HostReads(self.counts).__enter__()
        elif runner.global_step == 4:
            self.mode.__exit__(None, None, None)
            torch.distributed.barrier = self.barrier
            Path(f"{self.path}{runner.global_rank}").write_text(json.dumps(self.counts))


@pytest.mark.parametrize("fsdp", [False, full(True)])
def test_a_step_on_two_ranks_has_no_barrier_and_no_host_read(fsdp, tmp_path):
    options = {"max_steps": 5, "log_every_n_steps": 50, "limit_val_batches": 0, "gradient_clip_val": 1.0, "fsdp": fsdp}
    finish(start(tmp_path / "run", 2, extra=[Watch(tmp_path / "counts")], attention="sdpa", **options))
    for rank in range(2):
        # The ranks agree on signals through a tensor that lives on the host.
        assert json.loads((tmp_path / f"counts{rank}").read_text()) == {"tolist in callback.py": 2}


class NoFloat64(TorchDispatchMode):
    """As on Apple's GPUs."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert not isinstance(result, torch.Tensor) or result.dtype != torch.float64, function
        return result


def test_nothing_on_the_device_is_float64(tokenizer):
    class OnDevice(CausalLM):
        def training_step(self, *arguments):
            with NoFloat64():
                return super().training_step(*arguments)

        def validation_step(self, *arguments):
            with NoFloat64():
                return super().validation_step(*arguments)

        def on_validation_epoch_end(self):
            with NoFloat64():
                return super().on_validation_epoch_end()

    runner = trainer()
    runner.fit(OnDevice(tiny_model(), tokenizer, max_new_tokens=2, attention="sdpa"), SquadDataModule(questions()))
    assert {"val_loss", "val_f1"} <= runner.callback_metrics.keys()


@pytest.mark.parametrize("kind", ["mistral", full("gemma2")])
def test_long_rows_train_through_flex_attention(kind, tokenizer, monkeypatch):
    flex = function.flex_attention
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    monkeypatch.setattr(kernels, "trains_flex", lambda device: True)
    assert [kernels.choose_kernel("auto", torch.device("cuda"), n, None) for n in (2048, 2112)] == ["sdpa", "flex"]
    monkeypatch.setattr(kernels, "_LONGEST_DENSE_ROW", 128)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = tiny_model(kind, head_dim=16, sliding_window=20)
    expected, transform = reference(model, tokenizer), cheap(torch_kwargs={"backend": backend}, on_error="raise")
    assert_exact(one_step(CausalLM(model), data_for(tokenizer), transform), expected)
    assert graphs and all(flex.__name__ in code and "scaled_dot_product" not in code for code in graphs)


@pytest.mark.parametrize(
    ("length", "packing", "allowed"), [(576, "shared", False), (512, "shared", True), (512, "padded", False)]
)
def test_cudnn_is_off_where_it_gives_nan_or_meets_many_shapes(length, packing, allowed, tokenizer, monkeypatch):
    sdpa, seen = F.scaled_dot_product_attention, []

    def spy(*arguments, **options):
        if torch.is_grad_enabled():
            seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    model = tiny_model()
    model.config._attn_implementation = "sdpa"
    module = CausalLM(model, attention="sdpa", activation_checkpointing=True)
    trainer(max_steps=1).fit(module, data_for(tokenizer, seq_length=length, packing=packing))
    assert (
        seen == [allowed] * 4 and torch.backends.cuda.cudnn_sdp_enabled()
    )  # each layer forward, and again in backward


@pytest.mark.parametrize("fault", ["gradient", "error", None])
def test_a_kernel_that_fails_its_check_is_replaced(fault, tokenizer, monkeypatch, recwarn):
    sdpa = F.scaled_dot_product_attention

    def fused(query, *arguments, **options):
        is_fused = torch.backends.cuda.flash_sdp_enabled() and torch.is_grad_enabled()
        if is_fused and fault == "error":
            raise RuntimeError("no kernel image")
        return sdpa(query.detach() + 0 * query if is_fused and fault else query, *arguments, **options)

    monkeypatch.setattr(kernels, "checks_on", lambda device: True)
    model = tiny_model()
    expected = reference(model, tokenizer)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fused)
    assert_exact(one_step(CausalLM(model, attention="sdpa"), data_for(tokenizer)), expected)
    told = [str(warning.message) for warning in recwarn if "failed its check" in str(warning.message)]
    words = {"gradient": "query gradient is off", "error": "no kernel image"}
    assert [words[fault] in text and "uses plain attention" in text for text in told] == [True] * bool(fault)


def test_many_questions_decode_together_in_few_shapes(tokenizer, monkeypatch):
    rows, model = questions(60), tiny_model("mistral", sliding_window=30).eval()
    sdpa, shapes = F.scaled_dot_product_attention, Counter()
    module = CausalLM(model, tokenizer, max_new_tokens=8)
    module.data_needs().why_not_packed(999)
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda q, k, *a, **o: shapes.update([(q.shape, k.shape)]) or sdpa(q, k, *a, **o),
    )
    monkeypatch.setattr(answering, "_MOST_QUESTIONS", 100)
    trainer().validate(module, SquadDataModule(rows, val_source=rows, seq_length=256), verbose=False)
    assert len(shapes) <= 12 and shapes.total() <= 2 * (2 * 8 + 2)  # two layers, two groups, and the check's
    found = {line["id"]: line["prediction"] for line in module.last_evaluation.predictions}
    for row, (prompt, _) in list(zip(rows, pairs(rows), strict=True))[::17]:
        assert found[row["id"]] == greedy(model, tokenizer, prompt, 8)


def test_prefetched_batches_resume_exactly(tmp_path, monkeypatch):
    class Workers(L.Callback):
        def on_train_start(self, runner, module):
            assert runner.train_dataloader.num_workers == 1

    straight = job(
        tmp_path / "straight", max_epochs=2, limit_val_batches=0, optim=lit_jit.optim.pytorch_adam_with_flat_lr(1e-2)
    )
    monkeypatch.setattr(OrderedDataModule, "_prefetches", True)
    for length in ({"max_epochs": -1, "max_steps": 5}, {"max_epochs": 2}):
        options = {"limit_val_batches": 0, "optim": lit_jit.optim.pytorch_adam_with_flat_lr(1e-2)} | length
        resumed = job(tmp_path / "resumed", Workers(), resume=True, **options)
    assert_same_state(weights(resumed), weights(straight), 0)


def test_loaders_under_autocast_and_torchs_newer_precision_switch(tokenizer, request):
    for backend, value in ((torch.backends.cuda.matmul, "tf32"), (torch.backends.cudnn.conv, "ieee")):
        request.addfinalizer(partial(setattr, backend, "fp32_precision", backend.fp32_precision))
        backend.fp32_precision = value
    assert lit_jit.tolerances.rounds_fp32(torch.device("cuda"), convolutions=True)
    transform = cheap(verify=True, on_error="raise")
    runner = trainer(precision="bf16-mixed", max_steps=1, callbacks=[transform])
    runner.fit(CausalLM(tiny_model()), data_for(tokenizer).train_dataloader())
    assert transform.report.modules[0].verify["result"] == "matches eager"


@pytest.mark.parametrize("limit", [1, 5, 40, 100])
def test_the_batch_size_that_is_found_was_tried(limit):
    tried = []
    found = batch_size._largest(lambda size: tried.append(size) or size <= limit, most=70)
    assert found in tried and 0.9 * min(limit, 70) <= found <= min(limit, 70)


@pytest.mark.full
def test_the_search_runs_compiled(tokenizer):
    graphs = []
    transform = cheap(torch_kwargs={"backend": lambda graph, inputs: graphs.append(inputs) or graph.forward})
    data = SquadDataModule(questions(2), seq_length=128, val_fraction=0)
    finetune(CausalLM(tiny_model(), tokenizer), data, trainer(callbacks=[transform]), find_batch_size=True)
    rows = {tensor.shape[0] for inputs in graphs for tensor in inputs if getattr(tensor, "shape", ())[1:] == (128,)}
    assert {1, 2, data.micro_batch_size} <= rows and transform.report.compiled_steps == 1


def test_fsdp_on_a_card_without_bf16(monkeypatch):
    monkeypatch.setattr(hardware, "choose_precision", lambda accelerator: "16-mixed")
    with pytest.warns(UserWarning, match="no bf16"):
        assert squad(strategy="fsdp").trainer.precision == "32-true"
    with pytest.raises(RunError, match="cannot train in 16-mixed"):
        squad(strategy="fsdp", precision="16-mixed")


@pytest.mark.full
def test_cuda_graphs_and_8_bit_state_are_refused_under_fsdp():
    finish([forked(_fit_sharded_with_cuda_graphs)])


def _fit_sharded_with_cuda_graphs():
    transform = JitTransform(JitConfig(torch_kwargs={"mode": "reduce-overhead"}))
    runner = trainer(strategy=hardware.make_strategy("fsdp", 1), callbacks=[transform])
    with pytest.raises(JitConfigError, match="cannot be used with FSDP2"):
        runner.fit(CausalLM(tiny_model()), data_for(tiny_tokenizer()))
    module = CausalLM(tiny_model(), optim=squad(optimizer="adam8bit").optim)
    with pytest.raises(lit_jit.LitJitError, match="adam8bit cannot be used with FSDP"):
        trainer(strategy=hardware.make_strategy("fsdp", 1)).fit(module, data_for(tiny_tokenizer()))


class Largest(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.bytes = max(self.bytes, result.untyped_storage().nbytes())
        assert self.bytes < 2**26, function
        return result


@pytest.mark.parametrize("packing", ["shared", full("padded")])
def test_the_kernel_check_on_a_long_row_is_small_and_still_finds_a_fault(packing, monkeypatch):
    sdpa = F.scaled_dot_product_attention

    def wrong_in_a_last_half_block(query, *arguments, **options):
        is_wrong = torch.backends.cuda.flash_sdp_enabled() and query.shape[2] % 128 == 64
        return sdpa(query, *arguments, **options) * (2 if is_wrong else 1)

    monkeypatch.setattr(kernels, "checks_on", lambda device: True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", wrong_in_a_last_half_block)
    for length, failed in ((32_768, set()), (32_768 + 64, {"sdpa"})):
        slots = torch.arange(length)[None]
        tree = {"ends": torch.full_like(slots, length), "position_ids": slots} if packing == "shared" else {}
        checked = kernels.Kernels("sdpa")
        with Largest(), warnings.catch_warnings(action="ignore"):
            checked.check(tiny_model(), {"input_ids": slots} | tree, {0, 4096}, None)
        assert checked.failed == failed


class Gloo(L.Callback):
    def __init__(self, path):
        self.path = path

    def on_train_batch_end(self, runner, *args):
        backend = runner.checkpoint_callback._cpu_group._get_backend(torch.device("cpu"))
        self.path.write_text(str(backend.options._timeout / timedelta(hours=1)))


def test_ranks_wait_for_a_signals_verdict_as_long_as_for_a_compile(tmp_path):
    finish(start(tmp_path / "run", 2, extra=[Gloo(tmp_path / "hours")], max_steps=1, limit_val_batches=0))
    assert float((tmp_path / "hours").read_text()) == 2


class OwnWorkers(L.LightningDataModule):
    def __init__(self, context):
        super().__init__()
        self.context = context

    def train_dataloader(self):
        options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": self.context}
        return torch.utils.data.DataLoader(torch.ones(400, 8), 2, **options)


class WaitsForASignal(L.Callback):
    def on_train_batch_start(self, runner, module, batch, index):
        if index == 2:  # both workers are up
            Path("waiting").touch()
            wait_for(Path("signalled").exists, [])


def _fit_in_a_group_of_its_own(context, folder):
    os.setpgid(0, 0)
    os.chdir(folder)
    runner = trainer(callbacks=[WaitsForASignal()], enable_checkpointing=True, accumulate_grad_batches=20)
    finetune(Task(stack()), OwnWorkers(context), runner, "run")


@pytest.mark.parametrize(
    ("number", "context"),
    [
        (signal.SIGTERM, "fork"),
        (signal.SIGINT, "fork"),
        full(signal.SIGTERM, "spawn"),
        full(signal.SIGTERM, "forkserver"),
    ],
)
def test_a_signal_to_the_group_spares_the_users_own_workers_until_the_run_has_saved(number, context, tmp_path):
    ranks = [forked(_fit_in_a_group_of_its_own, context, tmp_path)]
    wait_for(Path("waiting").exists, ranks)
    workers = psutil.Process(ranks[0].pid).children(recursive=True)
    os.killpg(ranks[0].pid, number)
    time.sleep(0.3)
    Path("signalled").touch()
    finish(ranks, 128 + number)
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-00000001.ckpt"]
    assert len(workers) >= 2
    assert not any(worker.is_running() for worker in workers if context == "fork")


@pytest.fixture
def four_gpus(monkeypatch):
    """Returns the devices to which weights were sent for quantizing. They stay on the CPU."""
    bnb = pytest.importorskip("bitsandbytes")
    import peft  # noqa: F401  (while there is no GPU)

    devices = set()
    move = bnb.nn.Params4bit.to
    monkeypatch.setattr(bnb.nn.Params4bit, "to", lambda weight, to: devices.add(str(to)) or move(weight, "cpu"))
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 4, is_bf16_supported=lambda **_: True)
    monkeypatch.setattr(precision, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr("lightning.pytorch.accelerators.cuda.num_cuda_devices", lambda: 4)
    monkeypatch.setattr("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    return devices


def test_quantizing_takes_no_gpu_that_the_trainer_may_not_use(four_gpus, saved, caplog):
    with caplog.at_level("INFO"):
        CausalLM(saved / "model", quantize="nf4")
    assert four_gpus == {"cpu"}
    assert "trainer.init_module()" in caplog.text


def test_quantizing_takes_the_default_device(four_gpus, saved):
    precision.torch.get_default_device = lambda: torch.device("cuda", 3)  # as `init_module` sets it
    CausalLM(saved / "model", quantize="nf4")
    assert four_gpus == {"cuda:3"}


def test_a_recipe_quantizes_on_its_ranks_own_gpu(four_gpus, saved):
    config = fdl.Config(
        lambda model, trainer: None,
        model=fdl.Config(CausalLM, saved / "model", quantize="nf4"),
        trainer=fdl.Config(L.Trainer, accelerator="cuda", devices=[2, 3]),
    )
    with patch.object(rank_zero_only, "rank", 0):  # which that Trainer changes
        build.run(config, {"settings": {}})
    assert four_gpus == {"cuda:3"}


@ADAPTED_EXPERTS
@COMPILED_EXPERTS
def test_wrappers_compile_and_equal_pefts_own(tokenizer):
    def experts():
        model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
        model = lora.add_adapters(model, lit_jit.LoRA(4), tokenizer)
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(weight, std=0.1)
        return model

    model = experts()
    assert any("experts" in name for name, weight in model.named_parameters() if weight.requires_grad)
    expected = reference(model, tokenizer)
    transform = cheap(on_error="raise")
    assert_exact(one_step(CausalLM(experts()), data_for(tokenizer), transform), expected)
    assert (transform.report.graph_breaks, transform.report.compiled_steps) == (0, transform.report.steps)


@pytest.mark.parametrize(("precision", "quantize"), [("bf16-mixed", None), ("32-true", "nf4")])
def test_tuned_plans_compile_in_mixed_precision_and_on_a_quantized_base(precision, quantize, tokenizer, tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path / "base")
    module = CausalLM(tmp_path / "base", tokenizer, quantize=quantize, peft=lit_jit.LoRA() if quantize else None)
    transform = JitTransform(JitConfig(torch_kwargs={"backend": "aot_eager"}), tune="blocks")
    trainer(max_steps=2, precision=precision, callbacks=[transform]).fit(module, data_for(tokenizer))
    assert (transform.report.compiled_steps, transform.report.fallbacks) == (2, 0)
    assert not any("not checked" in note for note in transform.report.modules[0].notes)


class StuckInNativeCode(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index > 0:  # a second lock of one mutex, which no signal interrupts
            mutex = ctypes.create_string_buffer(64)
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
            Path("stuck").touch()
            ctypes.PyDLL(None).pthread_mutex_lock(mutex)
        return index


def _leave_a_stuck_worker(folder):
    os.chdir(folder)
    lit_jit.Checkpoints().setup(None, None, "fit")
    globals()["kept"] = iter(torch.utils.data.DataLoader(StuckInNativeCode(), num_workers=1))
    wait_for(Path("stuck").exists, [])


@pytest.mark.full
def test_a_stuck_worker_does_not_hold_up_the_exit(tmp_path):
    process = forked(_leave_a_stuck_worker, tmp_path)
    process.join(60)
    assert process.exitcode == 0


class SentToAWorker(L.LightningDataModule):
    """A spawned worker is sent `collate_fn=self.collate`, and with it the datamodule and its Trainer."""

    copy = None

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 8), 2)

    def on_before_batch_transfer(self, batch, index):
        self.copy = self.copy or pickle.dumps(self)
        return batch


def test_a_running_trainer_can_be_sent_to_a_spawned_worker():
    finetune(Task(stack()), data := SentToAWorker(), trainer(enable_checkpointing=True), "run")
    assert isinstance(pickle.loads(data.copy).trainer.checkpoint_callback, lit_jit.Checkpoints)


def _signal_a_worker_that_is_starting():
    lit_jit.Checkpoints().setup(None, None, "fit")
    batches = iter(torch.utils.data.DataLoader(range(3), num_workers=1, multiprocessing_context="spawn"))
    os.kill(batches._workers[0].pid, signal.SIGTERM)
    assert list(batches) == [0, 1, 2]


@pytest.mark.full
def test_a_spawned_worker_is_sheltered_while_it_imports():
    finish([forked(_signal_a_worker_that_is_starting)])


def test_the_scales_of_8_bit_layers_move_with_the_model(saved, tmp_path):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved / "model", quantization_config=config)
    module = CausalLM(model, peft=lit_jit.LoRA())
    layers = [layer for layer in module.modules() if precision.is_quantized_layer(layer)]
    before = [layer.weight.data for layer in layers]
    module._apply(lambda tensor: tensor.data.clone())  # as a move to another device makes copies
    assert layers
    for layer, old in zip(layers, before, strict=True):
        assert layer.weight.CB.data_ptr() == layer.weight.data_ptr() != old.data_ptr()


def test_a_fit_in_fp16_leaves_a_frozen_base_as_it_found_it(tokenizer):
    pytest.importorskip("bitsandbytes")
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    module = CausalLM(model, tokenizer, quantize="nf4", peft=lit_jit.LoRA(target_modules=["q_proj"]))

    def types():
        layers = [layer.compute_dtype for layer in module.modules() if precision.is_quantized_layer(layer)]
        return layers + [weight.dtype for weight in module.parameters()]

    before = types()
    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=64))
    trainer(max_steps=1, plugins=plugin).fit(module, data_for(tokenizer))
    assert types() == before
