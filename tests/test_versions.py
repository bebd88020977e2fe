"""What happens beside other versions of torch and transformers."""

import ast
import json
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers

import lit_jit
from lit_jit import CompileError, JitConfig, JitTransform
from lit_jit.jit.compat import canary, support
from tests.helpers import ROOT, assert_same_state, succeeds, tiny_model, tiny_tokenizer
from tests.jit.tuning.script import train, tuned
from tests.jit.zoo import fit, stack

HAS_4 = transformers.__version__.startswith("4.")
JIT = {path: ast.parse(path.read_text()) for path in ROOT.glob("lit_jit/jit/**/*.py")}
# Only a compiled call has these, so the canary meets them. The last three are Python's own.
NOT_LOOKED_UP = {"_forward_cls", "_torchdynamo_orig_backend", "_getframe", "_fields", "_replace"}


def is_private(name):
    return re.match(r"_[^\W_]", name)


def test_each_private_name_is_checked_for():
    listed = support.dotted(support.NAMES) + support.dotted(support.ON_THE_TRAINER)
    checked = {part for name in listed for part in name.split(".")} | NOT_LOOKED_UP
    own_checks = ("thunder.py", "onnxruntime.py", "loops.py", "loaders.py")  # a moved name ends only their feature
    nodes = [node for path, tree in JIT.items() if path.name not in own_checks for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - checked
    used = {node.attr for node in attributes if is_private(node.attr)} - ours
    assert len(used) > 30
    assert used - checked == set()
    paths = {name for name in map(ast.unparse, attributes) if re.fullmatch(r"torch(\.\w+)*\._[^\W_][\w.]*", name)}
    assert [
        name for name in paths if not any(known.startswith(name) for known in listed) and ".aten." not in name
    ] == []


def test_only_compat_and_the_backends_import_private_modules():
    outside = [tree for path, tree in JIT.items() if path.parent.name not in ("compat", "backends")]
    imports = [node for tree in outside for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in map(ast.unparse, imports) if re.search(r"[ .]_[^\W_]", line)] == []


def remove_a_name_of_torch(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")


def remove_a_name_of_lightning(monkeypatch):
    monkeypatch.delattr("lightning.pytorch.loops.training_epoch_loop._TrainingEpochLoop.total_batch_idx")


def rename_in_records(field):
    def rename(monkeypatch):
        original = torch._dynamo.utils.get_compilation_metrics
        copies = {}

        def renamed(record):
            fields = {f"{name}_v2" if name == field else name: value for name, value in vars(record).items()}
            return copies.setdefault(id(record), (record, SimpleNamespace(**fields)))[1]

        monkeypatch.setattr(torch._dynamo.utils, "get_compilation_metrics", lambda: list(map(renamed, original())))

    return rename


def rename_in_breaks(monkeypatch):
    class Reasons(list):
        def __getitem__(self, index):
            return [
                SimpleNamespace(reason=item.reason) for item in torch._dynamo.output_graph.graph_break_reasons[index]
            ]

    monkeypatch.setattr(torch._dynamo.utils, "graph_break_reasons", Reasons())


def break_the_direct_way(monkeypatch):
    monkeypatch.setattr("lit_jit.jit.runtime.backward.direct.Direct.backward", lambda self, node, *_: node.boxed_call)


def add_an_argument(monkeypatch):
    monkeypatch.setattr(torch.nn.modules.module, "_has_any_global_hook", lambda kind: False)


CHANGES = {
    "kind": add_an_argument,
    "boxed_call": break_the_direct_way,
    "_get_sequence_nr": remove_a_name_of_torch,
    "total_batch_idx": remove_a_name_of_lightning,
    "is_forward": rename_in_records("is_forward"),
    "recompile_reason": rename_in_records("recompile_reason"),
    "user_stack": rename_in_breaks,
}


@pytest.fixture(params=CHANGES)
def changed(request, monkeypatch):
    CHANGES[request.param](monkeypatch)
    support._look_up_names.cache_clear()
    canary.check_compiling.cache_clear()
    return request.param


@pytest.mark.parametrize("tune", [False, "blocks + fused optimizer"])
def test_a_changed_private_name_means_eager_training_and_one_warning(changed, tune):
    transform = JitTransform(tune=tune)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same_state(fit(stack, transform), fit(stack), 0)
    (warning,) = [str(warning.message) for warning in caught if "JitTransform" in str(warning.message)]
    assert re.search(f"everything runs eagerly.*{changed}", warning)
    report = transform.report
    assert (report.graphs, report.fallbacks, report.steps, report.plan) == (0, 1, 3, None)
    with pytest.raises(CompileError, match=changed):
        fit(stack, JitTransform(JitConfig(on_error="raise"), tune=tune))


@pytest.mark.parametrize("changed", ["is_forward"], indirect=True)
def test_a_search_meets_the_canary_only_when_it_first_compiles(changed):
    transform = JitTransform(tune=True)
    train(transform, batches=5)
    assert transform.report.fallbacks == 0
    clock, transform = tuned()
    clock.on_train_batch_end = lambda *_: setattr(clock, "now", clock.now + 100)
    with pytest.warns(UserWarning, match="everything runs eagerly") as caught:
        module = train(clock, transform)
    assert sum("JitTransform" in str(warning.message) for warning in caught) == 1
    assert_same_state(module, train(), 1e-5)
    assert module.seen == list(range(130))
    assert transform.report.steps == 130


def test_the_canary_passes_under_the_users_settings_and_draws_nothing():
    state = torch.get_rng_state()
    canary.check_compiling.cache_clear()
    with torch._dynamo.error_on_graph_break(True), torch.inference_mode():
        canary.check_compiling()
    assert torch.equal(state, torch.get_rng_state())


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
    from lit_jit.lm.export.folders import add_older_names

    model = tiny_model(kind, rope_parameters=rope | {"rope_theta": 123.0})
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    add_older_names(tmp_path)
    assert older.items() <= json.loads((tmp_path / "config.json").read_text()).items()
    assert transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters == model.config.rope_parameters
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a<end>") == tiny_tokenizer().encode("a<end>")
