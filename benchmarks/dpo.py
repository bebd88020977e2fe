"""One epoch of DPO, reference pass included, in turns with TRL's DPOTrainer at the best of several settings.

make bench-dpo DATA=xquad.en.json
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.turns import Arena, Baton
from benchmarks.workload import MODEL, SQUAD_PROMPT
from lit_jit.train import hardware

Pairs = list[dict[str, str]]
LR = 5e-6
SEARCH_PAIRS = 8
# Each is tried on top of the best so far. With small batches, accumulation spares TRL most optimizer steps.
TRL_START = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "attention": "sdpa"}
TRL_CHANGES = [
    {"attention": "eager"},
    {"bf16": False, "attention": "sdpa"},
    {"precompute_ref_log_probs": True},
    {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2},
    {"compiles_blocks": True},
]


def passages(path: Path) -> list[dict]:
    return [paragraph for article in json.loads(path.read_bytes())["data"] for paragraph in article["paragraphs"]]


def shared_prompts(path: Path, count: int) -> Pairs:
    """Whole passages in a random order. The rejected answer is that of another question on the passage."""
    pairs = []
    for passage in random.Random(0).sample(passages(path), count):
        answers = [question["answers"][0]["text"] for question in passage["qas"]]
        for number, question in enumerate(passage["qas"]):
            prompt = SQUAD_PROMPT.format(context=passage["context"], question=question["question"])
            others = [answer for answer in answers[number:] + answers if answer != answers[number]]
            pairs += [{"prompt": prompt, "chosen": answers[number], "rejected": other} for other in others[:1]]
    return pairs[:count]


def single_prompts(path: Path, count: int) -> Pairs:
    """Prompts of 75 words that share nothing, and answers of 25."""
    texts = [words for passage in passages(path) if len(words := passage["context"].split()) >= 100]
    return [
        {"prompt": " ".join(own[:75]), "chosen": " " + " ".join(own[75:100]), "rejected": " " + " ".join(other[:25])}
        for own, other in zip(texts[:count], texts[count:], strict=False)
    ]


def epochs(epoch: Callable[[Pairs], None], pairs: Pairs, warm_up: Pairs, baton: Baton) -> None:
    """A turn is one epoch, from the pairs as text to the last step."""
    hardware.tune_process()
    result: object = {}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        epoch(warm_up)
        while baton.pass_on(result):
            start = time.perf_counter()
            epoch(pairs)
            result = time.perf_counter() - start


def ours(name: str, pairs: Pairs, compiled: bool, baton: Baton) -> None:
    import lit_jit

    optim = lit_jit.optim.pytorch_adam_with_flat_lr(LR)
    module = lit_jit.CausalLM(name, objective=lit_jit.DPO(), optim=optim)
    accelerator = hardware.choose_accelerator("auto")
    options = {"accelerator": accelerator, "devices": 1, "precision": hardware.choose_precision(accelerator)}
    options |= {"max_epochs": 1, "gradient_clip_val": 1.0, "limit_val_batches": 0}
    transforms = [lit_jit.JitTransform()] if compiled else []

    def epoch(rows: Pairs) -> None:
        rows = random.sample(rows, len(rows))  # or the token cache would answer
        data = lit_jit.SFTDataModule(rows, val_fraction=0, seq_length=1024)
        hardware.bare_trainer(callbacks=list(transforms), **options).fit(module, data)

    epochs(epoch, pairs, pairs[:4], baton)


def trl(name: str, pairs: Pairs, settings: dict, baton: Baton) -> None:
    import datasets
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    datasets.disable_progress_bars()
    accelerator = hardware.choose_accelerator("auto")
    options = {"bf16": hardware.choose_precision(accelerator) == "bf16-mixed", "use_cpu": accelerator == "cpu"}
    options |= {"learning_rate": LR, "optim": "adamw_torch_fused", "gradient_checkpointing": False, "max_length": None}
    options |= {"num_train_epochs": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True} | settings
    loading = {"dtype": torch.float32, "attn_implementation": options.pop("attention")}
    model, reference = (AutoModelForCausalLM.from_pretrained(name, **loading) for _ in range(2))
    tokenizer = AutoTokenizer.from_pretrained(name)
    compiles = options.pop("compiles_blocks", False)
    if compiles:
        for block in model.model.layers:
            block.compile(dynamic=True)

    def epoch(rows: Pairs) -> None:
        table = datasets.Dataset.from_list(random.sample(rows, len(rows)))
        with tempfile.TemporaryDirectory() as folder:
            config = DPOConfig(folder, **options)
            trainer = DPOTrainer(model, reference, config, train_dataset=table, processing_class=tokenizer)
            trainer.train()
        for own in (model, reference):  # or each epoch would wrap their forward once more
            trainer.accelerator.unwrap_model(own, keep_fp32_wrapper=False)

    warm_up = pairs[:4] if compiles else pairs[:1]  # the compiler should see several lengths before the timing
    epochs(epoch, pairs, warm_up, baton)


def best_for_trl(name: str, pairs: Pairs) -> dict:
    best, least = TRL_START, float("inf")
    for change in [{}, *TRL_CHANGES]:
        with Arena(preload=["trl.trainer.dpo_trainer"]) as arena:
            arena.add("trl", partial(trl, name, pairs, best | change))
            seconds = arena.take_turns(1, 0)["trl"].seconds
        print(f"  TRL with {change or best}: {seconds:.1f} s for {len(pairs)} pairs", flush=True)
        if seconds < least:
            best, least = best | change, seconds
    return best


def compare(name: str, pairs: Pairs, rounds: int) -> None:
    settings = best_for_trl(name, random.Random(0).sample(pairs, SEARCH_PAIRS))
    with Arena() as arena:
        arena.add("lit_jit", partial(ours, name, pairs, True))
        arena.add("TRL", partial(trl, name, pairs, settings))
        arena.add("lit_jit, eager", partial(ours, name, pairs, False))
        results = arena.take_turns(rounds, 0)
    theirs = results.pop("TRL")
    print(f"  TRL with {settings}: {theirs.seconds:.1f} s for {len(pairs)} pairs")
    for label, result in results.items():
        ratios = ", ".join(f"{ratio:.2f}" for ratio in result.ratios_over(theirs))
        print(
            f"  {label}: {result.seconds:.1f} s, {result.speed_over(theirs):.2f} times as fast ({ratios})", flush=True
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="nested SQuAD")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["shared", "single"])
    arguments = parser.parse_args()
    workloads = {"shared": shared_prompts(arguments.data, 100), "single": single_prompts(arguments.data, 40)}
    for kind in [arguments.only] if arguments.only else workloads:
        print(f"{kind} prompts", flush=True)
        compare(arguments.model, workloads[kind], arguments.rounds)
