"""From a file to answers, through the command line."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lit_jit import run_recipe
from recipes.generate import generate
from recipes.sft import sft
from tests.helpers import full


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def tuned(saved, capsys):
    def run(rows, *arguments):
        settings = ["--jit", "off", "precision=32-true", "max_steps=2", "max_new_tokens=4", "--out", "run"]
        run_recipe(sft, ["--model", str(saved / "model"), "--data", write("rows.jsonl", rows), *settings, *arguments])
        return capsys.readouterr()

    return run


def plain_answer(prompt):
    tokenizer, model = AutoTokenizer.from_pretrained("run/model"), AutoModelForCausalLM.from_pretrained("run/model")
    ids = torch.tensor([tokenizer.encode(prompt)])
    new = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()
    return tokenizer.decode(new[:-1] if new[-1] in (0, 3) else new).strip()


@pytest.mark.parametrize(
    ("columns", "arguments", "prompt"),
    [
        (("instruction", "output"), [], "### Instruction:\n{}\n\n### Response:\n"),
        (("instruction", "output"), ["chat_template=true"], "<start>user\n{}<end>\n<start>assistant\n"),
        full(("q", "a"), ["--prompt", r"Q: {q}\n", "--completion", "{a}"], "Q: {}\n"),
    ],
)
def test_generate_answers_in_the_trained_format(columns, arguments, prompt, tuned, capsys):
    rows = [dict(zip(columns, (f"Why {n}?", f"So {n}."), strict=True)) for n in range(120)]
    printed = tuned(rows, *arguments)
    assert len(lines(Path("run/predictions.jsonl").read_text())) == 8
    assert json.loads(Path("run/config.json").read_text())["prompt_format"]["is_chat"] == ("<start>" in prompt)
    command = shlex.split(printed.out.splitlines()[-2].removeprefix("Try it: "))
    assert command[2].endswith("recipes.generate") and command[-2] == "--prompt"
    run_recipe(generate, [*command[3:-1], r"C:\new", "max_new_tokens=6"])
    assert capsys.readouterr().out == plain_answer(prompt.format(r"C:\new")) + "\n"

    expected = [{"id": str(n), "prediction": plain_answer(prompt.format(f"Why {n}?"))} for n in range(2)]
    run_recipe(generate, ["--model", "run", "--data", write("same.jsonl", rows[:2]), "max_new_tokens=6"])
    assert lines(capsys.readouterr().out) == expected
    bare = ["--model", "run/model", "--data", write("bare.jsonl", [{"prompt": f"Why {n}?"} for n in range(2)])]
    run_recipe(generate, [*bare, "max_new_tokens=6", "--out", "answers.jsonl"])
    assert lines(Path("answers.jsonl").read_text()) == expected
    with pytest.raises(SystemExit, match="2"):
        run_recipe(generate, [*bare, "--out", "rows.jsonl"])
    assert "is not replaced" in capsys.readouterr().err


def test_with_nothing_to_train_the_whole_file_is_scored_with_room_for_its_answers(tuned):
    rows = [{"context": "c", "question": f"q{n}", "answer": "x" * 20 * n} for n in range(1, 5)]
    printed = tuned(rows, "max_steps=0", "max_new_tokens=none")
    assert json.loads(Path("run/summary.json").read_text())["before"]["examples"] == 4
    assert max(len(line["prediction"]) for line in lines(Path("run/predictions.jsonl").read_text())) > 50
    assert "drops punctuation" in printed.err


def test_preview_shows_the_loss_and_trainings_warnings(saved, capsys):
    turns = [{"role": role, "content": text} for role, text in (("user", "Größe<eos>?"), ("assistant", "大"))]
    arguments = ["--model", str(saved / "model"), "--preview", "1", "lora_rank=4", "schedule=flat", "min_lr=0"]
    rows = [{"messages": turns}, {"messages": turns * 9, "response": "r"}]
    run_recipe(sft, [*arguments, "--data", write("rows.jsonl", rows), "seq_length=64", "val_fraction=0"])
    printed = capsys.readouterr()
    asked = "<start>user\nGröße<eos>?<end>\n<start>assistant\n"
    segments = [{"text": asked, "loss": False}, {"text": "大<end>", "loss": True}]
    assert lines(printed.out) == [{"prompt": asked, "completion": "大", "segments": segments}] and "大" in printed.out
    for text in (
        "spells a special",
        "'response'",
        "later turns",
        "lora_rank has no effect without --lora",
        "min_lr has",
    ):
        assert printed.err.count(text) == 1
