from functools import partial

import pytest
import torch

from lit_jit import JitConfig, JitReport, JitTransform
from lit_jit.jit.report import ModuleReport
from tests.helpers import assert_same_state, full
from tests.jit import zoo
from tests.jit.zoo import cheap, fit, fit_zoo, stack


def wrong_output(graph, inputs):
    return lambda *args: [out + 0.1 for out in graph(*args)]


def wrong_gradient(graph, inputs):
    return lambda *args: [1.2 * out - 0.2 * out.detach() for out in graph(*args)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize(("backend", "word"), [(wrong_output, "output 0"), (wrong_gradient, "gradient of")])
def test_wrong_backend_is_caught(backend, word, dropout, precision):
    options = {"torch_kwargs": {"backend": backend}, "verify": True}
    with pytest.warns(UserWarning, match=f"mismatch: {word}"):
        module = fit(lambda: stack(dropout=dropout), cheap(**options), precision=precision)
    assert_same_state(module, fit(lambda: stack(dropout=dropout), precision=precision), 0)
    with pytest.raises(RuntimeError, match="mismatch"):
        fit(stack, cheap(**options, on_error="raise"))


@pytest.mark.filterwarnings("ignore:JitTransform.*no graph")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize(
    "name", ["mlp", "resnet", full("vit"), "lstm", full("gan"), full("bert"), "llama", full("llama-checkpointed")]
)
def test_no_false_alarm_and_no_trace_left(name, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its bf16 LSTM needs a CPU with native bf16
    # Inductor's decompositions, and so its rounding and its own dropout masks.
    cheap = partial(zoo.cheap, torch_kwargs={"backend": "aot_eager_decomp_partition"})
    expected, state = fit_zoo(name, cheap(), dropout=0.2, precision=precision), torch.get_rng_state()
    transform = cheap(verify=True, on_error="raise")
    assert_same_state(fit_zoo(name, transform, dropout=0.2, precision=precision), expected, 0)
    assert torch.equal(torch.get_rng_state(), state)
    assert transform.report.modules[0].verify["result"].startswith("not checked" if name == "lstm" else "matches")


def test_inductors_own_random_numbers_raise_no_alarm():
    own = {"torch_kwargs": {"options": {"fallback_random": False}}}
    transform = JitTransform(JitConfig(verify=True, on_error="raise", **own))
    expected = fit_zoo("mlp", JitTransform(JitConfig(**own)), dropout=0.5)
    assert_same_state(fit_zoo("mlp", transform, dropout=0.5), expected, 0)
    assert transform.report.modules[0].verify["result"] == "matches eager with dropout off"
    assert transform.report.to_dict()["verify"]["speedup"] > 0 and "x eager speed" in str(transform.report)


@pytest.mark.parametrize(
    ("compiled_seconds", "sentence"),
    [
        (0.5, "2.00x eager speed; compiling pays for itself at step 20."),
        (2.0, "0.50x eager speed; compiling never pays"),
    ],
)
def test_break_even_step(compiled_seconds, sentence):
    module = ModuleReport("Block", "inductor", compile_seconds=10.0)
    module.verify = {
        "result": "matches eager",
        "eager_seconds": 1.0,
        "compiled_seconds": compiled_seconds,
        "calls_per_step": 1,
    }
    assert sentence in str(JitReport(modules=[module]))
