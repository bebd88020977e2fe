"""A run on the result of another."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_jit import run_recipe
from recipes.dpo import dpo
from recipes.evaluate import evaluate
from recipes.generate import generate
from recipes.sft import sft
from recipes.squad import squad
from tests.chain.conftest import chats, read, table, write
from tests.helpers import full, questions, succeeds
from tests.train.jobs import weights

PAIRS = table("prompt", "chosen", "rejected")
TEMPLATES = ["--prompt", r"Q: {question}\nA:", "--completion", " {answer}"]
HEADED = "### Instruction:\n{}\n\n### Response:\n"


def first_example(recipe, model, rows, capsys, *arguments):
    """Its prompt, its answer and the warnings."""
    capsys.readouterr()
    run_recipe(recipe, ["--model", model, "--data", write("next.jsonl", rows), "--preview", "1", *arguments])
    printed = capsys.readouterr()
    segments = json.loads(printed.out)["segments"]
    return *("".join(part["text"] for part in segments if part["loss"] == loss) for loss in (False, True)), printed.err


def rate_of(folder):
    return torch.load(max((folder / "checkpoints").iterdir()))["lit_jit"]["settings"]["lr"]


def test_dpo_keeps_the_chat_format_the_adapter_and_the_quantized_base(train, capsys):
    first = train(sft, "first", chats(), "quantize=nf4")
    shutil.copytree(first / "adapter", "copied")
    second = train(dpo, "second", PAIRS, model=first)
    assert "was trained: quantize=nf4 chat_template=true. Give a setting" in capsys.readouterr().err
    assert read(second / "model/prompt_format.json")["is_chat"]
    assert rate_of(second) == 5e-5
    before, after = (load_file(run / "adapter/adapter_model.safetensors") for run in (first, second))
    assert 0 < max((after[name] - value).abs().max() for name, value in before.items()) < 2e-4

    def settings(*arguments):
        run_recipe(dpo, ["--data", "second.jsonl", "--print-config", *arguments])
        printed = json.loads(capsys.readouterr().out)["settings"]
        return printed["quantize"], printed["chat_template"]

    assert settings("--model", "copied") == ("nf4", True)
    assert settings("--model", "first/model") == (None, True)
    assert settings("--model", "second", "quantize=none", "chat_template=false") == (None, False)
    Path("mine.yaml").write_text("model: first\nquantize: none\n")
    assert settings("--config", "mine.yaml") == (None, True)
    for given, is_kept in (([], True), (["quantize=none"], False)):
        run_recipe(evaluate, ["--model", "copied", "--data", "first.jsonl", *given])
        assert ("quantize=nf4" in capsys.readouterr().err) == is_kept
    run_recipe(generate, ["--model", "copied", "--prompt", "Why?", "max_new_tokens=1"])
    assert "quantize=nf4" in capsys.readouterr().err


def test_a_resume_keeps_what_its_run_took_over(train):
    first = train(sft, "first", table("prompt", "completion"), "--lora", "chat_template=true")
    whole = train(dpo, "whole", PAIRS, "max_steps=4", "schedule=flat", model=first)
    halves = train(dpo, "halves", PAIRS, "schedule=flat", model=first)
    run_recipe(dpo, ["--out", "halves", "--resume", "max_steps=4"])
    torch.testing.assert_close(weights(halves), weights(whole), atol=0, rtol=0)


@pytest.mark.parametrize("recipe", [sft, dpo])
def test_a_preview_of_pairs_says_where_training_would_refuse_them(recipe, saved, capsys):
    _, answer, warnings = first_example(recipe, str(saved / "model"), PAIRS, capsys)
    assert PAIRS[0]["chosen"] in answer
    assert ("Training would stop" in warnings) == (recipe is sft)


def test_the_users_templates_are_kept(train, capsys):
    train(sft, "first", table("question", "answer"), *TEMPLATES)
    for recipe, rows, prompt, answer in [
        (sft, table("question", "answer"), "Q: q0\nA:", " a0<eos>"),
        (sft, table("prompt", "completion"), "Q: p0\nA:", " c0<eos>"),
        (dpo, PAIRS, "Q: p0\nA:", " c0<eos>"),
    ]:
        assert first_example(recipe, "first", rows, capsys)[:2] == (prompt, answer)
    train(dpo, "second", PAIRS, model="first")
    assert first_example(sft, "second", table("question", "answer"), capsys)[:2] == ("Q: q0\nA:", " a0<eos>")
    told = first_example(dpo, "first", PAIRS, capsys, "--prompt", "{prompt}!")
    assert told[:2] == ("p0!", "c0<eos>")
    prompt, _, warned = first_example(sft, "first", table("instruction", "output"), capsys)
    assert prompt == HEADED.format("i0")
    assert "keeps its own format" in warned
    for recipe, rows in [
        (sft, [row | {"context": "earlier a0"} for row in table("question", "answer")]),
        (dpo, [row | {"history": [["earlier", "so"]]} for row in PAIRS]),
    ]:
        prompt, _, warned = first_example(recipe, "first", rows, capsys)
        assert "earlier" in prompt
        assert "keeps its own format" in warned


def test_the_headings_of_instructions_are_kept(train, capsys):
    train(sft, "first", table("instruction", "output"))
    with_input = HEADED.format("i0\n\n### Input:\nx")
    for recipe, rows, expected in [
        (dpo, PAIRS, HEADED.format("p0")),
        (dpo, [row | {"input": "x"} for row in table("instruction", "chosen", "rejected")], with_input),
        (sft, [row | {"input": "x"} for row in table("instruction", "output")], with_input),
        (sft, table("prompt", "completion"), HEADED.format("p0")),
    ]:
        prompt, _, warned = first_example(recipe, "first", rows, capsys)
        assert prompt == expected
        assert "its own format" not in warned


@pytest.mark.parametrize("arguments", [[], full(["chat_template=true"])])
def test_squad_follows_squad(arguments, train, capsys):
    first = train(squad, "first", questions(8), *arguments)
    capsys.readouterr()
    second = train(squad, "second", questions(8), model=first)
    assert "its own format" not in capsys.readouterr().err
    assert read(second / "summary.json")["before"] == pytest.approx(read(first / "summary.json")["after"], abs=1e-5)


def test_a_recipes_function_takes_a_run_folder_too(train):
    first = train(sft, "first", chats(), "--lora")
    config = dpo(model=str(first), data="pairs.jsonl")
    assert (config.model.model, config.optim.lr) == (str(first / "adapter"), 5e-5)


def test_a_run_that_has_not_finished_is_refused(train, capsys):
    shutil.rmtree(train(sft, "first", chats()) / "model")
    shutil.copytree("first", "runs/first")
    for model, message in (("first", "has no model/ yet"), ("runs/frist", "There is no folder runs/frist")):
        with pytest.raises(SystemExit, match="2"):
            train(dpo, "second", PAIRS, model=model)
        assert message in capsys.readouterr().err


def test_a_hub_id_is_looked_up_in_a_process_that_has_imported_nothing():
    printed = succeeds("-m", "recipes.sft", "--data", "rows.jsonl", "--print-config").stdout
    assert json.loads(printed)["settings"]["model"] == "HuggingFaceTB/SmolLM2-135M"
