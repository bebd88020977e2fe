"""A tiny fine-tune, in this process or in ranks forked from a server that has done the slow imports."""

import multiprocessing
import os
import socket
import time
from pathlib import Path

import lightning as L
import torch
from safetensors.torch import load_file

import lit_jit
from lit_jit import CausalLM, Checkpoints, SquadDataModule, finetune
from lit_jit.train.hardware import make_strategy
from lit_jit.train.validation import ValidateEvery
from tests.helpers import questions, tiny_model, tiny_tokenizer, trainer
from tests.jit.zoo import cheap

ROWS = questions(18)
ADAM = lit_jit.optim.pytorch_adam_with_cosine_annealing(2, 0, 1e-2)


class Steps(L.Callback):
    """Leaves a line for each optimizer step that rank zero runs."""

    def __init__(self, path):
        self.path = path

    def on_before_optimizer_step(self, runner, module, optimizer):
        if runner.is_global_zero:
            with open(self.path, "a") as file:
                print(runner.global_step + 1, file=file)


def steps_run(folder):
    path = Path(f"{folder}.steps")
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def job(
    folder,
    *callbacks,
    resume=None,
    dropout=0.0,
    optim=ADAM,
    peft=None,
    rows=None,
    data=(),
    saving=(),
    compiled=False,
    fsdp=False,
    validate_every=None,
    extra=(),
    attention="auto",
    objective=None,
    datamodule=SquadDataModule,
    **options,
):
    module = CausalLM(
        tiny_model(attention_dropout=dropout),
        tiny_tokenizer(),
        max_new_tokens=3,
        generate_in_fit=False,
        attention=attention,
        objective=objective,
    )
    settings = {"seq_length": 160, "micro_batch_size": 1, "val_fraction": 0.2} | dict(data)
    callbacks = [
        *callbacks,
        *extra,
        Steps(f"{folder}.steps"),
        Checkpoints(**dict(saving)),
        *([cheap()] if compiled else []),
    ]
    callbacks += [ValidateEvery(validate_every)] if validate_every else []
    options.setdefault("strategy", make_strategy("fsdp" if fsdp else "ddp", options.get("devices", 1)))
    runner = trainer(
        **{"logger": True, "enable_checkpointing": True, "log_every_n_steps": 1} | options, callbacks=callbacks
    )
    return finetune(module, datamodule(rows or ROWS, **settings), runner, folder, resume, optim, peft)


def weights(folder):
    return load_file(Path(folder, "model/model.safetensors"))


def _stall_in_a_checkpoint(folder, step):
    """Waits to be killed, with the file not yet under its name."""
    if step in steps_run(folder) and any(folder.glob("checkpoints/.*.partial")):
        Path(f"{folder}.stalled").touch()
        time.sleep(240)


def _rank(env, folder, options):
    os.environ |= env
    torch.set_num_threads(1)
    if step := options.pop("stall_write_after", None):
        os.fsync = lambda descriptor: _stall_in_a_checkpoint(folder, step)
    lit_jit.train.recorder.plot_curves = lambda folder: None
    job(folder, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def forked(target, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "transformers.models.llama.modeling_llama", "peft"])
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def start(folder, devices=1, **options):
    shared = {"MASTER_PORT": free_port(), "WORLD_SIZE": str(devices), "NODE_RANK": "0"}
    envs = [shared | {"LOCAL_RANK": str(rank)} if devices > 1 else {} for rank in range(devices)]
    return [forked(_rank, env, folder, options | {"devices": devices}) for env in envs]


def finish(ranks, status=0):
    try:
        for process in ranks:
            process.join(240)
            assert process.exitcode == status
    finally:
        for process in ranks:
            process.kill()


def wait_for(condition, ranks):
    deadline = time.monotonic() + 240
    while not condition() and all(process.is_alive() for process in ranks):
        assert time.monotonic() < deadline
        time.sleep(0.002)
