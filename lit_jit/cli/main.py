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
from lit_jit.cli.console import tidy_output
from lit_jit.cli.keys import Keys, keys_of
from lit_jit.cli.output import closing_lines
from lit_jit.cli.parser import fail, parse_arguments
from lit_jit.cli.values import gather_values
from lit_jit.errors import LitJitError
from lit_jit.stopping import exit_statuses
from lit_jit.train.errors import RunError
from lit_jit.train.json_files import to_json

Recipe = Callable[..., fdl.Buildable]


def run_recipe(recipe: Recipe, argv: Sequence[str] | None = None) -> Any:  # noqa: ANN401  (whatever the recipe builds)
    """Read the command line into `recipe`'s keyword arguments, and build the fiddle config that it returns.

    A user's mistake ends the process with one message and status 2.
    """
    keys = keys_of(recipe)
    arguments = parse_arguments(recipe, keys, argv)
    try:
        with exit_statuses():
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
    with warnings.catch_warnings():
        tidy_output()
        from lit_jit.cli import build

        tidy_output()  # again, since imports put their own warning filters first
        if arguments.preview is not None:
            build.preview(recipe(**values), arguments.preview, values)
            return None
        result = build.run(recipe(**values), saved)
    if isinstance(result, Path) and build.is_leader() and (result / "summary.json").exists():
        print(*closing_lines(result, values), sep="\n")
    return result
