"""What a recipe prints on standard output."""

import io
import json
import shlex
import sys
from pathlib import Path

from lit_jit import formats
from lit_jit.data import prompt_format
from lit_jit.train.json_files import read_json

_DIGITS = {"examples": 0, "exact_match": 1, "f1": 1}


def json_line(value: object) -> str:
    """With text as it is, but for the characters that some readers take for line breaks."""
    line = json.dumps(value, ensure_ascii=False)
    return line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


def print_text(text: str) -> None:
    """In UTF-8, which a pipe on Windows does not use by itself."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(encoding="utf-8")
    print(text)


def closing_lines(folder: Path, values: dict) -> list[str]:
    summary = read_json(folder / "summary.json", formats.SUMMARY)
    return [*_score_lines(summary), *_speed_lines(summary), *_how_to_try(folder, values), f"Run folder: {folder}"]


def _how_to_try(folder: Path, values: dict) -> list[str]:
    if not (folder / "model" / prompt_format.FILE_NAME).exists():
        return []
    question = ["--prompt", "Your question"]
    if len(prompt_format.read(folder / "model").columns) > 1:
        source = values.get("val_data") or values.get("data") or "FILE"
        question = ["--data", str(source[0] if isinstance(source, list) else source)]
    trust = ["trust_remote_code=true"] if values.get("trust_remote_code") else []
    weights = ["dtype=bf16"] if values.get("quantize") or values.get("dtype") == "bf16" else []
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    package = "recipes" if main.startswith("recipes.") else "lit_jit.recipes"
    command = ["python", "-m", f"{package}.generate", "--model", str(folder), *question, *weights, *trust]
    return [f"Try it: {shlex.join(command)}"]


def _score_lines(summary: dict) -> list[str]:
    before = summary["before"] or {}
    after = summary["after"] or {}
    width = max([14, *(len(name) for name in before | after)])
    lines = [f"\n{'':{width}}{'before':>9}{'after':>9}"] if before or after else []
    for name in before | after:
        digits = _DIGITS.get(name, 3)
        cells = ["-" if side.get(name) is None else f"{side[name]:.{digits}f}" for side in (before, after)]
        lines.append(f"{name:{width}}{cells[0]:>9}{cells[1]:>9}")
    return lines


def _speed_lines(summary: dict) -> list[str]:
    if not summary["steps"]:
        return []
    report = summary["jit"]
    coverage = f", coverage {report['coverage']:.0%}" if report.get("compiled_steps") else ""
    return [
        f"{summary['steps']} steps on {summary['examples']:,} examples in {summary['train_seconds']:.0f} s: "
        f"{summary['examples_per_second'] or 0:.2f} examples/s, {report['graphs']} compiled graph(s){coverage}."
    ]
