"""What a recipe prints."""

import re
import sys

import pytest

import lit_jit
from recipes.squad import squad
from tests.helpers import succeeds


def arguments(saved):
    sources = ["--model", str(saved / "model"), "--data", str(saved / "data.jsonl")]
    return [*sources, "--jit", "off", "--epochs", "2", "max_new_tokens=1", "--lora"]


def test_a_file_gets_plain_lines_and_nothing_from_dependencies(saved, tmp_path):
    done = succeeds("-m", "recipes.squad", *arguments(saved), "--out", tmp_path / "run", text=False)
    text = (done.stdout + done.stderr).decode()
    assert "\r" not in text and "\x1b" not in text
    assert re.search(r"^Step 1 of \d+: \d+ s, loss=", text, re.MULTILINE) and "val_loss=" in text
    ours = r"Step|Data:|Model:|Scoring|Try it:|Run folder:|(warning: )?The tokenizer|\d+ steps|\w* +\S+ +\S+$"
    assert [line for line in text.splitlines() if line and not re.match(ours, line)] == []


@pytest.mark.parametrize("content", [b"", b"prompt,completion\n\x81\x8d,b\n"])
def test_a_refused_file_is_not_also_called_repaired(content, saved, tmp_path, capsys, caplog):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(SystemExit):
        lit_jit.run_recipe(squad, ["--model", str(saved / "model"), "--data", str(tmp_path / "a.csv")])
    assert re.search("error: .*a.csv", capsys.readouterr().err) and "replaced" not in caplog.text


def test_a_terminal_gets_a_bar_of_100_columns(saved, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "200")
    lit_jit.run_recipe(squad, arguments(saved))
    shown = re.split(r"[\r\n]", capsys.readouterr().out.replace("\x1b[A", ""))
    bars = [line for line in shown if "%|" in line]
    assert max(map(len, bars)) <= 100 and any(re.search(r"loss=.*val_loss=.*ex/s=.*GB=[\d.]+\]$", bar) for bar in bars)


@pytest.mark.parametrize("name", ["sft", "squad", "dpo", "generate", "smoke"])
def test_help_shows_no_internals(name, capsys):
    with pytest.raises(SystemExit):
        lit_jit.run_recipe(getattr(__import__(f"recipes.{name}", fromlist=[name]), name), ["--help"])
    assert not re.search(r"inspect|_empty|<class|typing\.", capsys.readouterr().out)
