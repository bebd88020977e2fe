"""Runs the manual's examples and commands, with a tiny model in place of the named one."""

import importlib
import inspect
import json
import os
import re
import shlex
import subprocess

import pytest

import lit_jit
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples(page, saved):
    from tests.jit.zoo import VECTORS, Task, loader, stack

    names = {"model": Task(stack()), "loader": loader([VECTORS])}  # the README's reader has their own
    for block in blocks(page, "python"):
        exec(block.replace("HuggingFaceTB/SmolLM2-135M", str(saved / "model")), names)
    assert {"lit_jit", "JitTransform", "Layout"} & names.keys()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "bash")], ids=lambda page: page.name)
def test_commands(page, saved, tmp_path):
    (tmp_path / "questions.csv").write_text("question,answer\nWhy?,So.\nHow?,Thus.\n")
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    pair = {"prompt": "Why?", "chosen": " So.", "rejected": " No."}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    for line in "".join(blocks(page, "bash")).splitlines():
        words = shlex.split(re.sub(r"(HuggingFaceTB|meta-llama)/[\w-]+", str(saved / "model"), line), comments=True)
        if words[0] == "make":  # expanded only: run, they would install packages or start this test again
            command = ["make", "-n", "--no-print-directory", *words[1:]]
            env = {"PATH": os.environ["PATH"]}  # without the ARGS of the make that started this test
            plan = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True).stdout
            words = shlex.split(plan.splitlines()[-1])
        if "-m" not in words:
            assert words[:2] == ["pip", "install"]
            continue
        name, *arguments = words[words.index("-m") + 1 :]
        module = importlib.import_module(name)
        if "recipes" not in name:
            continue
        if "generate" in name:
            arguments = [str(saved / "data.jsonl") if word == "sample" else word for word in arguments] + [
                "max_new_tokens=2"
            ]
        elif "smoke" not in name:
            arguments = ["--model", str(saved / "model"), *arguments, "--jit", "off", "eval_examples=2"]
            arguments += [] if "--epochs" in arguments else ["max_steps=1"]
        if "--devices" in words or words[0] in ("torchrun", "srun"):  # test_recipes.py launches ranks
            arguments.append("--print-config")
        lit_jit.run_recipe(getattr(module, name.rpartition(".")[2]), arguments)


def test_links_lead_somewhere_and_every_setting_is_described():
    for page in PAGES:
        assert all(
            (page.parent / target).exists() for target in re.findall(r"\]\((?!https:)([\w./-]+)", page.read_text())
        )
    text = (ROOT / "docs/recipes.md").read_text()
    for key in list(inspect.signature(lit_jit.finetune_config).parameters)[2:]:
        assert f"`{key}`" in text or f"`--{key.replace('_', '-')}`" in text
