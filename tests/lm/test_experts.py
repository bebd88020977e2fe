"""A mixture's routed experts, in 4 bits and with adapters."""

import copy
import gc
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from lit_jit import CausalLM, LoRA, ModelError, finetune
from lit_jit.lm.weights import experts, precision
from lit_jit.tolerances import distance
from lit_jit.train import memory
from tests.helpers import ADAPTED_EXPERTS, full, needs, trainer
from tests.jit.zoo import cheap
from tests.lm import families
from tests.lm.test_exact import data_for, one_step, reference

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:.*epoch has only")
WHOLE_GRAPH = needs("torch", "2.11", "transformers reads the experts' address on a CPU, which breaks the graph")


def adapted_parts(model):
    names = [name for name, weight in model.named_parameters() if "lora_A" in name]
    return {part for part in ("experts", "gate", "router", "q_proj") if any(f".{part}." in name for name in names)}


def test_quantizing_in_parts_gives_bitsandbytes_own_result(monkeypatch):
    monkeypatch.setattr(experts, "_VALUES_AT_ONCE", 256)
    model = families.build("qwen3_moe", moe_intermediate_size=9, hidden_size=18)
    layer = model.model.layers[0].mlp.experts
    values = layer.gate_up_proj.detach().bfloat16()
    packed, state = bnb.functional.quantize_4bit(values, quant_type="nf4", compress_statistics=True)
    experts.quantize_experts(model, torch.device("cpu"))
    assert layer.gate_up_proj.data.equal(packed)
    assert experts.values_of(layer, "gate_up_proj").equal(bnb.functional.dequantize_4bit(packed, state))


@pytest.mark.parametrize("width", [16, 64, 96])
def test_there_is_a_warning_just_where_bitsandbytes_reads_weights_wrongly(width, recwarn):
    model = families.build("qwen3_moe", hidden_size=width, moe_intermediate_size=width, head_dim=width)
    values = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    CausalLM(model, quantize="nf4", peft=LoRA(2, experts=False))
    is_wrong = distance(experts.values_of(model.model.layers[0].mlp.experts, "down_proj"), values) > 0.15
    assert any("bitsandbytes>=0.51" in str(warning.message) for warning in recwarn) == is_wrong


def test_each_layer_is_quantized_before_the_next_is_read(tmp_path, monkeypatch):
    base = families.save("mixtral", tmp_path, num_hidden_layers=4)
    quantized = experts._quantized
    held = []

    def counting(*arguments):
        tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
        stacks = {value.data_ptr() for value in tensors if value.shape == (3, 32, 16) and not value.is_meta}
        held.append(len(stacks))
        return quantized(*arguments)

    gc.collect()
    monkeypatch.setattr(experts, "_quantized", counting)
    model = CausalLM(base, quantize="nf4", peft=LoRA(experts=False)).model
    assert len(held) == 8
    assert max(held) - min(held) == 1
    assert all(map(precision.is_packed, experts.expert_weights(model).values()))


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=WHOLE_GRAPH)])
@pytest.mark.parametrize("adapts", [False, True])
def test_a_step_keeps_no_experts_for_the_backward_pass(adapts, compiles, tokenizer):
    class Watched(CausalLM):
        def training_step(self, *arguments):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
                return super().training_step(*arguments)

    saved = []
    model = families.build("qwen3_moe", num_experts=7, moe_intermediate_size=24)
    module = Watched(model, tokenizer, quantize="nf4", peft=LoRA(2, experts=adapts))
    transform = cheap(use_torch=compiles, torch_kwargs={"backend": "aot_eager"}, on_error="raise")
    trainer(max_steps=1, callbacks=[transform]).fit(module, data_for(tokenizer))
    assert saved
    assert not [x.shape for x in saved if sorted(x.shape) in ([7, 16, 48], [7, 16, 24])]
    assert (transform.report.compiled_steps, transform.report.graph_breaks) == (compiles, 0)


@pytest.mark.parametrize("name", ["qwen3_moe", full("gpt_oss"), "llama4"])
def test_gradients_through_quantized_experts_are_those_of_pefts_own_on_their_values(name, tokenizer):
    lora = LoRA(2, target_modules=["q_proj"], experts=True, frozen_bf16=True)
    quantized = families.build(name)
    plain = copy.deepcopy(quantized)
    experts.quantize_experts(quantized, torch.device("cpu"))
    for key, weight in experts.expert_weights(plain).items():
        path, _, own = key.rpartition(".")
        weight.data = experts.values_of(quantized.get_submodule(path), own)
    module = CausalLM(quantized, tokenizer, peft=lora)
    for key, weight in module.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(weight, std=0.02)
    theirs = peft.get_peft_model(plain.bfloat16(), module.model.active_peft_config)
    theirs.load_state_dict({key: value for key, value in module.model.state_dict().items() if "lora_" in key}, False)

    def of_adapters(model, gradient):
        sizes = [weight.numel() for weight in model.parameters()]
        parts = zip(model.parameters(), gradient.split(sizes), strict=True)
        return torch.cat([part.float() for weight, part in parts if weight.requires_grad])

    expected = of_adapters(theirs, reference(theirs, tokenizer)[1])
    assert distance(of_adapters(module.model, one_step(module, data_for(tokenizer))[1]), expected) < 0.1


@pytest.mark.parametrize("adapts", [True, False])
@pytest.mark.parametrize("name", families.WITH_EXPERTS)
@pytest.mark.filterwarnings("error:.*adapter keys")
def test_lora_experts_means_the_same_on_every_family_and_after_saving(name, adapts, tmp_path):
    model = CausalLM(families.build(name, num_hidden_layers=2), peft=LoRA(2, experts=adapts)).model
    assert adapted_parts(model) == {"q_proj", "experts"} if adapts else adapted_parts(model) == {"q_proj"}
    assert ("have adapters" if adapts else "are frozen") in next(memory._parts(model))
    model.save_pretrained(tmp_path)
    assert (
        peft.PeftModel.from_pretrained(families.build(name), tmp_path).state_dict().keys() == model.state_dict().keys()
    )


def test_frozen_experts_stay_frozen_beside_a_shared_one_in_a_deep_model(tmp_path):
    deep = {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4}
    CausalLM(families.build("qwen3_next", **deep), peft=LoRA(2, experts=False)).model.save_pretrained(tmp_path)
    assert adapted_parts(peft.PeftModel.from_pretrained(families.build("qwen3_next", **deep), tmp_path)) == {"q_proj"}


@ADAPTED_EXPERTS
@pytest.mark.parametrize(
    ("name", "parts"), [("qwen3_moe", {"experts", "gate"}), ("gpt_oss", set()), ("qwen3_5_moe", set())]
)
def test_none_keeps_the_choice_of_0_3_0(name, parts):
    assert adapted_parts(CausalLM(families.build(name), peft=LoRA()).model) == {"q_proj", *parts}


@ADAPTED_EXPERTS
@pytest.mark.parametrize("options", [{"dropout": 0.05}, {"dora": True}])
def test_what_wrappers_cannot_do_names_the_setting(options):
    with pytest.raises(ModelError, match="lora_experts=false"):
        CausalLM(families.build("mixtral"), peft=LoRA(**options))
    CausalLM(families.build("mixtral"), peft=LoRA(**options, experts=False))


def test_the_estimate_counts_quantized_experts_and_one_layers_copy(tokenizer):
    def estimate(count):
        model = families.build("qwen3_moe", num_experts=count, moe_intermediate_size=64)
        module = CausalLM(model, tokenizer, quantize="nf4", peft=LoRA(experts=False))
        return memory.estimate(module, trainer(), 64)

    few, many = estimate(4), estimate(36)
    in_a_layer = 32 * 3 * 16 * 64
    assert many.weights - few.weights == pytest.approx(2 * in_a_layer * 0.515, rel=0.03)
    assert many.activations - few.activations == 2 * in_a_layer


def mxfp4(folder, tokenizer):
    """Random blocks of 32 four-bit values, each with a power of two as its scale."""
    families.save("gpt_oss", folder, tokenizer, hidden_size=32, intermediate_size=32)
    stored = load_file(folder / "model.safetensors")
    for key in [key for key, value in stored.items() if value.dim() == 3]:
        count, inputs, outputs = stored.pop(key).shape
        stored[f"{key}_blocks"] = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        stored[f"{key}_scales"] = torch.full((count, outputs, inputs // 32), 122, dtype=torch.uint8)
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("options", [{}, full({"peft": LoRA(2)}), {"peft": LoRA(2), "quantize": "nf4"}])
def test_an_mxfp4_checkpoint_trains_and_exports_plain_weights(options, tokenizer, tmp_path):
    from transformers import Mxfp4Config

    base = mxfp4(tmp_path / "base", tokenizer)
    module = CausalLM(base, **options)
    is_packed = {precision.is_packed(weight) for weight in experts.expert_weights(module.model).values()}
    assert is_packed == {"quantize" in options}
    folder = finetune(module, data_for(tokenizer), trainer(max_steps=1), "run")
    assert "quantization_config" not in json.loads((folder / "model/config.json").read_text())
    original = AutoModelForCausalLM.from_pretrained(base, quantization_config=Mxfp4Config(dequantize=True))
    ours, theirs = (
        model.model.layers[1].mlp.experts.down_proj
        for model in (AutoModelForCausalLM.from_pretrained(folder / "model"), original)
    )
    assert distance(ours, theirs) < (0.15 if "quantize" in options else 1e-3)
