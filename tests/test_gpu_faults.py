"""Faults of the GPU path that show on a CPU."""

import inspect
import json
from collections import Counter
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import lit_jit
from lit_jit import CausalLM, JitConfig, JitTransform, RunError, SquadDataModule, finetune
from lit_jit.data.order import OrderedDataModule
from lit_jit.jit.errors import JitConfigError
from lit_jit.lm.attention import function, kernels
from lit_jit.lm.generation import answering
from lit_jit.train import batch_size, hardware
from recipes.squad import squad
from tests.helpers import assert_same_state, full, pairs, questions, tiny_model, tiny_tokenizer, trainer
from tests.jit.zoo import cheap
from tests.lm.test_exact import assert_exact, data_for, one_step, reference
from tests.lm.test_using import greedy
from tests.train.jobs import finish, forked, job, start, weights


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
