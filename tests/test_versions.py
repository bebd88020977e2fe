"""What happens beside other versions of torch and transformers."""

import json
import re

import pytest
import torch
import transformers

import lit_jit
from lit_jit import CompileError, JitConfig, JitTransform
from lit_jit.jit import support
from tests.helpers import ROOT, assert_same_state, succeeds, tiny_model, tiny_tokenizer
from tests.jit.zoo import fit, stack

HAS_4 = transformers.__version__.startswith("4.")


def test_each_private_name_of_torch_is_checked_for():
    files = [path for path in ROOT.glob("lit_jit/jit/**/*.py") if path.name != "support.py"]
    lines = [
        line for path in files for line in path.read_text().splitlines() if not re.match(r"\s*(from|import) ", line)
    ]
    used = {name for line in lines for name in re.findall(r'(?<![\w".])torch(?:\.\w+)*\._[^\W_][\w.]*', line)}
    listed = support.NAMES.split()
    assert len(used) > 15 and support.what_is_missing() is None
    assert [name for name in used if not any(known.startswith(name) for known in listed)] == []


@pytest.fixture
def moved(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    support.what_is_missing.cache_clear()
    yield
    support.what_is_missing.cache_clear()


@pytest.mark.parametrize("tune", [False, True])
def test_a_moved_name_means_eager_training_and_one_warning(moved, tune):
    transform = JitTransform(tune=tune)
    with pytest.warns(UserWarning, match="everything runs eagerly.*_get_sequence_nr"):
        assert_same_state(fit(stack, transform), fit(stack), 0)
    assert (transform.report.graphs, transform.report.fallbacks, transform.report.steps) == (0, 1, 3)
    with pytest.raises(CompileError, match="_get_sequence_nr"):
        fit(stack, JitTransform(JitConfig(on_error="raise"), tune=tune))


@pytest.mark.full
def test_a_moved_import_does_not_fail_at_import():
    script = """
import lightning, torch._dynamo
del torch._dynamo.types.ConvertFrameReturn
from lit_jit import JitTransform
from tests.jit.zoo import fit, stack
fit(stack, JitTransform())
"""
    assert re.search("everything runs eagerly.*ConvertFrameReturn", succeeds("-c", script).stderr)


@pytest.mark.skipif(not HAS_4, reason="make test-oldest runs this")
def test_fine_tuning_names_the_transformers_that_it_needs(saved):
    with pytest.raises(lit_jit.ModelError, match="needs transformers 5.17"):
        lit_jit.CausalLM(saved / "model")


@pytest.mark.skipif(HAS_4, reason="it writes what version 5 saves")
@pytest.mark.parametrize(
    ("kind", "rope", "older"),
    [
        ("llama", {"rope_type": "default"}, {"rope_theta": 123.0}),
        ("llama", {"rope_type": "linear", "factor": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
        (
            "gpt_neox",
            {"rope_type": "default", "partial_rotary_factor": 0.5},
            {"rotary_emb_base": 123, "rotary_pct": 0.5},
        ),
    ],
)
def test_an_export_has_the_names_of_transformers_4_too(tmp_path, kind, rope, older):
    from lit_jit.lm.older_readers import add_older_names

    model = tiny_model(kind, rope_parameters=rope | {"rope_theta": 123.0})
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    add_older_names(tmp_path)
    assert older.items() <= json.loads((tmp_path / "config.json").read_text()).items()
    assert transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters == model.config.rope_parameters
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a<end>") == tiny_tokenizer().encode("a<end>")
