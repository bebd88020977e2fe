"""Builds a recipe's config in this process. It is apart from the command line, which must not wait for torch."""

import inspect
import sys
from functools import partial
from typing import TypeVar

import fiddle as fdl
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities import rank_zero_info, rank_zero_only, rank_zero_warn

import lit_jit
from lit_jit.cli.console import json_line, print_text
from lit_jit.cli.keys import Values
from lit_jit.data.errors import DataError
from lit_jit.data.needs import ModelNeeds
from lit_jit.train import hardware
from lit_jit.train.errors import RunError

Built = TypeVar("Built")


def is_leader() -> bool:
    return getattr(rank_zero_only, "rank", 0) == 0


def preview(config: fdl.Buildable, count: int, values: Values) -> None:
    from lit_jit.lm.weights.load import tokenizer_of

    data = _build(config.data) if hasattr(config, "data") else None
    if data is None or not hasattr(data, "preview"):
        raise RunError("This recipe has no SFTDataModule, so there is nothing to preview.")
    model = getattr(config, "model", None)
    objective = getattr(model, "objective", None)
    if isinstance(data, lit_jit.SFTDataModule) and objective is not None:
        data.model_needs = ModelNeeds(pairs=_build(objective).takes_pairs)
    has_segments = "segments" in inspect.signature(data.preview).parameters  # a user's own may not
    try:
        if data.tokenizer is None and values.get("model"):
            revision = str(values["revision"]) if values.get("revision") else None
            data.tokenizer = tokenizer_of(str(values["model"]), bool(values.get("trust_remote_code")), revision)
    except DataError as error:
        rank_zero_info(f"The preview has no segments. {error}")
    options = {"segments": True} if has_segments and data.tokenizer is not None else {}
    examples = list(data.preview(count, **options))
    for example in examples:
        print_text(json_line(example))
    is_plain = objective is None and isinstance(model, fdl.Buildable) and fdl.get_callable(model) is lit_jit.CausalLM
    if is_plain and any("rejected" in example for example in examples):
        rank_zero_warn("Training would stop: these are preference pairs. Train on them with recipes.dpo.")


def run(config: fdl.Buildable, saved: dict) -> object:
    """`saved` is what the run's config.json is to hold."""
    import datasets
    from transformers.utils.logging import disable_progress_bar

    from lit_jit.lm.weights.precision import planned_device
    from lit_jit.train.finetune import finetune
    from lit_jit.train.folder import claimed_folder
    from lit_jit.train.run import recipe_config

    if not is_leader() or not sys.stderr.isatty():
        disable_progress_bar()
        datasets.disable_progress_bars()
    torch.manual_seed(saved["settings"].get("seed") or 0)  # adapters start from random values
    token = recipe_config.set(saved)
    trainer = getattr(config, "trainer", None)
    device_token = planned_device.set(partial(hardware.device_of, trainer) if isinstance(trainer, fdl.Config) else None)
    try:
        if fdl.get_callable(config) is finetune:  # refuse a taken folder before loading any weights
            launched = hardware.launched_as(saved["settings"].get("devices"), saved["settings"].get("num_nodes"))
            with claimed_folder(config.log, config.resume, is_leader=launched == (1, 1)):  # ranks are not known yet
                pass
        # The outermost call is made directly: fiddle would add its own lines to any message.
        arguments = dict(fdl.ordered_arguments(config))
        shards = fdl.get_callable(config) is finetune and saved["settings"].get("strategy") == "fsdp"
        if shards:
            arguments["model"] = _mapped_until_sharded(arguments["model"])
        built = _build(arguments)
        # After loading, whose temporary blocks would otherwise be kept too.
        if shards:  # its buffers for gathering fragment a heap that is kept
            hardware.tune_process(keeps_memory=False)
        else:
            hardware.tune_process()
        return fdl.get_callable(config)(**built)
    except MisconfigurationException as error:
        raise RunError(str(error)) from None
    finally:
        recipe_config.reset(token)
        planned_device.reset(device_token)


def _mapped_until_sharded(model: object) -> object:
    """As `trainer.init_module(empty_init=True)` would have it. A model that the user builds is left alone."""
    if not isinstance(model, fdl.Config) or fdl.get_callable(model) is not lit_jit.CausalLM:
        return model
    arguments = _build(dict(fdl.ordered_arguments(model)))
    with torch.device("meta"):
        return lit_jit.CausalLM(**arguments)


def _build(config: Built) -> Built:
    """Builds every config within a structure."""
    try:
        return fdl.build(config)
    except Exception as error:
        # fiddle raises a proxy whose message ends with a dump of the arguments.
        original = error.__context__ if isinstance(error.__context__, Exception) else error
        raise (RunError(str(original)) if type(original) is ValueError else original) from None
