"""Runs the additions that docs/architecture.md shows."""

import dataclasses
import inspect
import re

import pytest
import torch

import lit_jit
from lit_jit import CausalLM, SFTDataModule, SquadDataModule, run_recipe
from lit_jit.cli import settings
from lit_jit.data import layouts
from recipes.squad import squad
from tests.helpers import ROOT, flat_gradient, own_loss, pairs, questions, tiny_model, trainer


def example(name):
    page = (ROOT / "docs/architecture.md").read_text()
    (block,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if f"class {name}(" in block)
    names = {}
    exec(block, names)
    return names[name]


def test_a_layout_needs_only_its_place_in_the_list(tokenizer):
    rows = [{"source": f"one {n}", "translation": f"eins {n}"} for n in range(4)]
    with pytest.raises(lit_jit.DataError, match="no known layout"):
        list(SFTDataModule(rows).preview(1))
    layouts.LAYOUTS.append(example("Translation"))
    try:
        assert list(SFTDataModule(rows).preview(1)) == [{"prompt": "Translate: one 0\n", "completion": "eins 0"}]
        module = CausalLM(tiny_model(), tokenizer, max_new_tokens=2)
        (scores,) = trainer().validate(module, SFTDataModule(rows, val_source=rows), verbose=False)
        assert scores["val_same"] == 0 and scores["val_examples"] == 4
        with pytest.raises(lit_jit.DataError, match=r"source \+ translation"):
            list(SFTDataModule([{"other": "x"}]).preview(1))
    finally:
        layouts.LAYOUTS.pop()


def test_an_objective_is_averaged_over_accumulation_and_its_metrics_are_logged(tokenizer):
    rows, reference = questions(), tiny_model()
    losses = torch.stack([own_loss(reference, tokenizer, [pair]) for pair in pairs(rows)])
    losses.mean().backward()
    module = CausalLM(tiny_model(), tokenizer, optim=lit_jit.optim.pytorch_sgd_with_flat_lr(0.0), max_new_tokens=1)
    module.training_objective = example("MeanOfExamples")()
    data, runner = (
        SquadDataModule(rows, val_source=rows, seq_length=192),
        trainer(accumulate_grad_batches=100, limit_val_batches=0),
    )
    runner.fit(module, data)
    torch.testing.assert_close(flat_gradient(module.model), flat_gradient(reference), atol=1e-6, rtol=1e-4)
    targets = sum(len(tokenizer.encode(answer)) + 1 for _, answer in pairs(rows)) / len(rows)
    logged = runner.callback_metrics | trainer().validate(module, data, verbose=False)[0]
    for stage in ("train", "val"):
        assert float(logged[f"{stage}_loss"]) == pytest.approx(losses.mean().item(), rel=1e-5)
        assert float(logged[f"{stage}_targets"]) == pytest.approx(targets)


def test_a_settings_field_is_a_keyword_a_key_and_a_line_of_help(capsys):
    with pytest.raises(SystemExit):
        run_recipe(squad, ["--help"])
    shown = capsys.readouterr().out
    keywords = inspect.signature(lit_jit.finetune_config).parameters
    fields = [
        field for group in dataclasses.fields(settings.RecipeSettings) for field in dataclasses.fields(group.type)
    ]
    assert len(fields) == len(keywords) - 2
    for field in fields:
        assert keywords[field.name].default == field.default
        assert f"  {field.name}=" in shown and field.metadata["help"] in shown
    with pytest.raises(TypeError, match="max_step"):
        squad(max_step=1)
