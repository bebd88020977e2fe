"""Runs of 0.3.0 go on with the model that they began with. `freeze_families.py` wrote them."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_jit import CausalLM, finetune
from lit_jit.tolerances import distance
from tests.helpers import ADAPTED_EXPERTS, needs
from tests.lm import families
from tests.released.freeze_families import RUNS, STEPS, parts, trained

pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:.*epoch has only")
TRUE_WEIGHTS = needs("bitsandbytes", "0.51", "weights of these widths are read wrongly")
MARKS = {"experts": [ADAPTED_EXPERTS, TRUE_WEIGHTS], "towers": [TRUE_WEIGHTS]}


def case(name, *values, is_full=False):
    return pytest.param(name, *values, marks=[*MARKS.get(name, []), *[pytest.mark.full] * is_full])


@pytest.fixture(autouse=True)
def _frozen_files(_in_scratch):
    shutil.copytree(Path(__file__).parent / "0.3.0/families", ".", dirs_exist_ok=True)


def assert_ends_as_it_did(module, name):
    begun = torch.load(f"{name}/begun.ckpt")["state_dict"]
    expected = torch.load(f"{name}/end.pt")
    assert list(trained(module)) == list(expected)
    ours, theirs = (
        torch.cat([(end[key] - begun[key]).flatten() for key in end]) for end in (trained(module), expected)
    )
    assert distance(ours, theirs) < (0.05 if RUNS[name][2] else 1e-3)  # CPUs differ in how they sum bf16


@pytest.mark.parametrize(
    ("name", "is_an_object"),
    [
        *(case(name, False) for name in RUNS),
        case("experts", True),
        case("towers", True),
        case("whole", True, is_full=True),
    ],
)
def test_a_run_resumes_twice_and_exports(name, is_an_object):
    family = RUNS[name][0]
    resume = f"{name}/begun.ckpt"
    for steps in (STEPS[0] + 1, STEPS[1]):
        model = families.auto_class(family).from_pretrained(family) if is_an_object else family
        module, data, trainer = parts(name, model, steps)
        folder = finetune(module, data, trainer, "run", resume)
        resume = True
    assert_ends_as_it_did(module, name)
    assert data.prepared_data.packing == ("padded" if name == "hybrid" else "shared")
    assert (folder / "model/model.safetensors").exists()


@pytest.mark.parametrize("name", ["hybrid", case("experts", is_full=True)])
def test_a_plain_trainer_resumes_it_too(name):
    module, data, trainer = parts(name, RUNS[name][0], STEPS[1])
    trainer.fit(module, data, ckpt_path=f"{name}/begun.ckpt")
    assert_ends_as_it_did(module, name)


@pytest.mark.parametrize("name", ["hybrid", "towers"])
def test_an_adapter_loads_whole(name):
    loaded = {
        key.replace(".default", ""): value for key, value in CausalLM(f"{name}/adapter").model.state_dict().items()
    }
    saved = load_file(f"{name}/adapter/adapter_model.safetensors")
    assert len(saved) == sum("lora_" in key for key in loaded)
    ours = sorted(float(value.sum()) for key, value in loaded.items() if "lora_" in key)
    assert ours == sorted(float(value.sum()) for value in saved.values())
