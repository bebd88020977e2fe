"""Hybrids, mixtures of experts and multimodal checkpoints: exact on shared rows, and whole from load to export."""

import copy
import json
import random
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from lit_jit import CausalLM, JitConfig, JitTransform, LoRA, SFTDataModule, SquadDataModule, finetune, optim
from lit_jit.data.packing.batches import lay_out
from lit_jit.data.packing.paths import paths_of
from lit_jit.lm.attention import kernels, probe
from lit_jit.lm.attention.miniature import miniature
from tests.helpers import (
    COMPILED_EXPERTS,
    assert_same_state,
    flat_gradient,
    full,
    is_before,
    needs,
    own_loss,
    pairs,
    questions,
    tiny_model,
    trainer,
)
from tests.jit.zoo import cheap
from tests.lm import families
from tests.lm.test_exact import ROWS, assert_exact, data_for, one_step, reference
from tests.lm.test_using import greedy
from tests.train.jobs import weights

pytestmark = pytest.mark.filterwarnings("ignore:.*epoch has only", "error:Using packing")
PACKED_LFM2 = needs("transformers", "5.22", "LFM2's convolutions are not handed the tree")


def each_family(*quick, compiled=False):
    def marks(name):
        found = [] if name in quick else [pytest.mark.full]
        if name == "lfm2":
            found.append(PACKED_LFM2)
        if compiled and name in families.WITH_EXPERTS:
            found.append(COMPILED_EXPERTS)
        if compiled and name == "qwen3_5":
            found.append(needs("torch", "2.10", "its backward graph has a view that fails"))
        return found

    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in families.FAMILIES])


def adapted(name, tokenizer, **options):
    """Its adapters start away from zero, so that both of their halves get gradients."""
    module = CausalLM(families.build(name), tokenizer, peft=LoRA(2, experts=name in families.WITH_EXPERTS), **options)
    for key, weight in module.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.02)
    return module


@each_family(*families.FAMILIES)
def test_shared_rows_are_exact(name, tokenizer):
    model = families.build(name)
    expected = reference(model, tokenizer)
    assert_exact(one_step(CausalLM(model), data := data_for(tokenizer)), expected)
    assert data.prepared_data.packing == "shared"


@each_family("gpt_oss", "lfm2", compiled=True)
def test_they_are_exact_with_adapters_compiled_and_checkpointed(name, tokenizer):
    module = adapted(name, tokenizer, activation_checkpointing=True)
    expected = reference(module.model, tokenizer)
    assert_exact(one_step(module, data_for(tokenizer), transform := cheap(on_error="raise")), expected)
    report = transform.report
    assert (report.compiled_steps, report.graph_breaks, report.fallbacks) == (report.steps, 0, 0)


@pytest.mark.skipif(not is_before("transformers", "5.22"), reason="make test-oldest runs this")
@pytest.mark.parametrize(
    ("name", "warning"), [("lfm2", "Using packing='padded'"), ("gpt_oss", "JitTransform: .*eager")]
)
def test_an_older_transformers_costs_speed_with_a_warning_and_stays_exact(name, warning, tokenizer):
    module = adapted(name, tokenizer)
    expected = reference(module.model, tokenizer)
    with pytest.warns(UserWarning, match=warning):
        assert_exact(one_step(module, data_for(tokenizer), cheap()), expected)


@COMPILED_EXPERTS
@pytest.mark.parametrize("kernel", ["sdpa", "flex"])
def test_sinks_under_a_gpus_kernels(kernel, tokenizer, monkeypatch):
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *tensors: None)
    monkeypatch.setattr(kernels, "trains_flex", lambda device: True)
    model = families.build("gpt_oss", head_dim=16)
    expected = reference(model, tokenizer)
    transform = cheap(torch_kwargs={"backend": "aot_eager"}, on_error="raise")
    assert_exact(one_step(CausalLM(model, attention=kernel), data_for(tokenizer), transform), expected)


@PACKED_LFM2
def test_a_hybrid_takes_packed_rows_from_a_loader_that_does_not_know_it(tokenizer):
    model = families.build("lfm2")
    expected = reference(model, tokenizer)
    assert_exact(one_step(CausalLM(model), data_for(tokenizer, packing="packed").train_dataloader()), expected)


@PACKED_LFM2
def test_a_hybrids_paths_stay_in_proportion_to_its_examples(tokenizer):
    rows = [{"prompt": f"{n} " + "a" * length, "completion": "b"} for n, length in enumerate([900, *[70] * 30])]
    data = SFTDataModule(rows, tokenizer, val_fraction=0, seq_length=1024, micro_batch_size=4)
    data.model_needs = CausalLM(families.build("lfm2")).data_needs()
    assert all(batch["paths"][0].numel() <= 2 * batch["tokens"] for batch in data.train_dataloader())


@pytest.mark.parametrize("seed", range(20))
def test_each_slot_finds_its_own_history_in_the_paths(seed):
    rng = random.Random(seed)
    drawn = [[rng.choices([1, 2], k=rng.randint(2, 9)) for _ in range(rng.randint(0, 6))] for _ in range(3)]
    rows = [lay_out([torch.tensor(ids).numpy() for ids in row], 64, share=True) for row in drawn]
    ids, ends, positions = (
        torch.tensor([getattr(row, key).tolist() for row in rows]) for key in ("ids", "ends", "positions")
    )
    slots, places = paths_of(ends, positions)
    unfolded = ids.flatten()[slots]
    for number, row in enumerate(rows):
        for example, path in zip(drawn[number], row.paths, strict=True):
            for depth, slot in enumerate(path):
                way, place = divmod(int(places[number * 64 + slot]), slots.shape[1])
                assert unfolded[way, : place + 1].tolist() == example[: depth + 1]


@pytest.mark.parametrize(("floor", "packing"), [(200, "shared"), (50, "padded")])
def test_llama_4_scales_a_query_by_its_place_in_its_own_example(floor, packing, tokenizer):
    model = families.build("llama4", floor_scale=floor, attn_scale=2.0)
    expected = reference(model, tokenizer)
    with warnings.catch_warnings(action="ignore"):
        assert_exact(one_step(CausalLM(model), data := data_for(tokenizer)), expected)
    assert data.prepared_data.packing == packing


def test_a_first_embedding_of_zeros_does_not_spoil_the_loss(tokenizer):
    sizes = {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 4, "laurel_rank": 2, "head_dim": 8}
    layers = {
        "layer_types": ["full_attention"] * 2,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.0] * 2,
    }
    model = tiny_model("gemma3n_text", **sizes, **layers, eos_token_id=3)
    model.get_input_embeddings().weight.data[0] = 0
    ending = copy.deepcopy(tokenizer)
    ending.eos_token = "<end>"
    expected = reference(model, ending)
    assert_exact(one_step(CausalLM(model), data_for(ending)), expected)


@each_family("granitemoehybrid", "qwen3_5_moe")
def test_a_miniature_stands_for_the_family_at_its_real_size(name):
    layers = {"granitemoehybrid": ["mamba", "attention"], "lfm2": ["conv", "full_attention"]}
    config = type(families.build(name).config)(**{"layer_types": layers[name] * 16} if name in layers else {})
    with torch.device("meta"):
        large = families.auto_class(name).from_config(config)
    assert miniature(large, 12).model.num_parameters() < 200e6
    support = probe.probe(large, 12, is_ready=False)
    assert support.why_not is None
    assert bool(support.mixers) == (name in (*layers, "qwen3_next", "qwen3_5", "qwen3_5_moe"))


@each_family("gpt_oss", "qwen3_5")
def test_scoring_gives_the_models_own_loss_and_answers(name, tokenizer):
    model = families.build(name).eval()
    module = CausalLM(model, tokenizer, max_new_tokens=3)
    rows = ROWS[:5]
    (scores,) = trainer().validate(module, SquadDataModule(rows, val_source=rows, seq_length=256), verbose=False)
    assert scores["val_loss"] == pytest.approx(own_loss(model.eval(), tokenizer, pairs(rows)).item(), rel=1e-5)
    found = {line["id"]: line["prediction"] for line in module.last_evaluation.predictions}
    assert [found[row["id"]] for row in rows] == [greedy(model, tokenizer, prompt, 3) for prompt, _ in pairs(rows)]


@each_family("qwen3_5_moe", "gpt_oss")
def test_qlora_trains_resumes_exports_and_generates(name, tokenizer, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = families.save(name, tmp_path / "base", tokenizer)

    def run(folder, steps):
        torch.manual_seed(0)
        module = CausalLM(base, quantize="nf4", peft=LoRA(2, experts=name in families.WITH_EXPERTS), max_new_tokens=2)
        data = SquadDataModule(questions(3), seq_length=256, micro_batch_size=1, val_fraction=0)
        runner = trainer(max_epochs=-1, max_steps=steps, enable_checkpointing=True)
        return finetune(module, data, runner, folder, True, optim.pytorch_adam_with_flat_lr(0.01))

    run("resumed", 1)
    folder = run("resumed", 2)
    assert_same_state(weights(folder), weights(run("straight", 2)), 0)
    assert weights(folder).keys() == load_file(base / "model.safetensors").keys()
    answers = [
        trainer().predict(CausalLM(model, max_new_tokens=2, **options), SquadDataModule(ROWS[:2]))
        for model, options in ((folder / "model", {}), (folder / "adapter", {"quantize": "nf4"}))
    ]
    assert [len(sum(batches, [])) for batches in answers] == [2, 2]


@pytest.mark.parametrize("has_adapters", [True, False])
@pytest.mark.parametrize("name", [name if name == "qwen3_5" else full(name) for name in families.WITH_TOWERS])
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_a_multimodal_checkpoint_stays_whole(name, has_adapters, tokenizer, tmp_path, caplog):
    base = families.save(name, tmp_path / "base", tokenizer)
    module = CausalLM(base, peft=LoRA(2) if has_adapters else None, optim=optim.pytorch_adam_with_flat_lr(0.01, 0.1))
    with caplog.at_level("INFO"):
        folder = finetune(module, data_for(tokenizer), trainer(max_steps=2), "run")
    assert "Only the language model trains, not " in caplog.text
    assert (folder / "model/preprocessor_config.json").read_text() == families.PROCESSOR
    opened = families.auto_class(name).from_pretrained
    exported, original = opened(folder / "model"), opened(base)
    assert json.loads((folder / "model/config.json").read_text())["architectures"] == [type(original).__name__]
    changed = [key for key, value in exported.state_dict().items() if not value.equal(original.state_dict()[key])]
    assert changed
    assert all("language_model" in key or "lm_head" in key for key in changed)
    if has_adapters:
        ids = torch.arange(10, 30)[None]
        fitted = peft.PeftModel.from_pretrained(original, folder / "adapter")
        assert all("language_model" in key for key in fitted.state_dict() if "lora_" in key)
        torch.testing.assert_close(fitted(input_ids=ids).logits, exported(input_ids=ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gemma3", full("llama4")])
def test_named_targets_stay_in_the_language_model(name, tokenizer):
    module = CausalLM(families.build(name), tokenizer, peft=LoRA(target_modules=["q_proj"]))
    trained = [key for key, weight in module.named_parameters() if weight.requires_grad]
    assert len(trained) == 4
    assert all("language_model" in key for key in trained)


@PACKED_LFM2
def test_a_long_common_prefix_unfolds_to_a_bounded_size(tokenizer):
    rows = [{"prompt": "a" * 200 + str(n), "completion": "b"} for n in range(100)]
    data = SFTDataModule(rows, tokenizer, val_fraction=0, seq_length=512, micro_batch_size=1)
    data.model_needs = CausalLM(families.build("lfm2")).data_needs()
    batches = list(data.train_dataloader())
    assert sum(batch["examples"] for batch in batches) == 100
    assert 4 * 512 < max(batch["paths"][0].numel() for batch in batches) <= 12 * 512


@pytest.mark.full
@PACKED_LFM2
def test_a_hybrid_is_exact_under_thunder(tokenizer):
    model = families.build("lfm2")
    expected = reference(model, tokenizer)
    transform = JitTransform(JitConfig("@blocks", use_thunder=True, on_error="raise"))
    assert_exact(one_step(CausalLM(model), data_for(tokenizer), transform), expected)
    assert transform.report.compiled_steps == transform.report.steps


def test_the_default_adapters_leave_out_what_peft_refuses_on_mamba():
    module = CausalLM(tiny_model("mamba"), peft=LoRA(2))
    adapted = {name.split(".")[-4] for name, weight in module.named_parameters() if weight.requires_grad}
    assert "in_proj" in adapted
    assert "out_proj" not in adapted


def test_a_template_that_only_the_processor_has_and_that_needs_typed_parts(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    template = tokenizer.chat_template.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": [{"type": "text", "text": "So."}]}]
    (shown,) = SFTDataModule([{"messages": turns}], tmp_path).preview(1, segments=True)
    assert [part["text"] for part in shown["segments"]] == ["<start>user\nWhy?<end>\n<start>assistant\n", "So.<end>"]


def test_eager_code_keeps_no_long_paths_for_the_backward_pass(tokenizer):
    texts = [("a" * 100 + str(n), "b") for n in range(12)]
    model = families.build("qwen3_next")
    own_loss(model, tokenizer, texts).backward()
    expected = flat_gradient(model)
    model.zero_grad()
    module = CausalLM(model, tokenizer)
    data = SFTDataModule([{"prompt": p, "completion": c} for p, c in texts], val_fraction=0, seq_length=192)
    data.model_needs = module.data_needs()
    (batch,) = data.train_dataloader()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.shape) or tensor, lambda x: x):
        loss = module.training_step(batch)
    loss.backward()
    assert not [shape for shape in kept if len(shape) > 2 and shape[0] == len(texts)]
    torch.testing.assert_close(F.normalize(flat_gradient(model), dim=0), F.normalize(expected, dim=0))
