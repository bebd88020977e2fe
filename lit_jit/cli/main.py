"""Runs a recipe from the command line."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fiddle as fdl

from lit_jit import formats
from lit_jit.cli.keys import Keys, keys_of
from lit_jit.cli.parser import fail, make_parser
from lit_jit.cli.values import gather_values
from lit_jit.errors import LitJitError
from lit_jit.train.errors import RunError
from lit_jit.train.json_files import read_json, to_json

Recipe = Callable[..., fdl.Buildable]
_DIGITS = {"examples": 0, "val_loss": 3}


def run_recipe(recipe: Recipe, argv: Sequence[str] | None = None) -> Any:  # noqa: ANN401  (whatever the recipe builds)
    """Read the command line into `recipe`'s keyword arguments, and build the fiddle config that it returns.

    A user's mistake ends the process with one message and status 2.
    """
    keys = keys_of(recipe)
    arguments = make_parser(recipe, keys).parse_intermixed_args(argv)
    try:
        return _carry_out(recipe, keys, arguments)
    except BrokenPipeError:  # `--preview 1000 | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    except (LitJitError, OSError) as error:
        fail(str(error))


def _carry_out(recipe: Recipe, keys: Keys, arguments: argparse.Namespace) -> object:
    values = gather_values(arguments, keys)
    if (arguments.preview or 0) < 0:
        raise RunError(f"--preview is {arguments.preview}. Give a number of examples.")
    saved = {"recipe": recipe.__name__, "settings": values}
    if arguments.print_config:
        print(to_json(saved, formats.CONFIG))
        return None
    from lit_jit.cli import build

    with warnings.catch_warnings():
        build.tidy_output()
        if arguments.preview is not None:
            build.preview(recipe(**values), arguments.preview, values)
            return None
        result = build.run(recipe(**values), saved)
    if isinstance(result, Path) and build.is_leader() and (result / "summary.json").exists():
        summary = read_json(result / "summary.json", formats.SUMMARY)
        print(*_score_lines(summary), *_speed_lines(summary), f"Run folder: {result}", sep="\n")
    return result


def _score_lines(summary: dict) -> list[str]:
    before = summary["before"] or {}
    after = summary["after"] or {}
    lines = [f"\n{'':14}{'before':>9}{'after':>9}"] if before or after else []
    for name in before | after:
        digits = _DIGITS.get(name, 1)
        cells = ["-" if side.get(name) is None else f"{side[name]:.{digits}f}" for side in (before, after)]
        lines.append(f"{name:14}{cells[0]:>9}{cells[1]:>9}")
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
