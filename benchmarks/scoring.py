"""Times the scoring of held-out questions beside another checkout of lit_jit, or counts its attention shapes.

python -m benchmarks.scoring DATA --other CHECKOUT [--model NAME] [--precision bf16-mixed]
python -m benchmarks.scoring --shapes 10570
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROUNDS = 2


def serve(data: str, model: str, precision: str) -> None:
    """Scores once for each line of input. It uses only what 0.2.0 has, and the recipes' settings."""
    import lightning as L

    import lit_jit
    from lit_jit.train.hardware import tune_process

    tune_process()
    module = lit_jit.CausalLM(model, metrics={"seen": lambda text, answers: texts.append((answers, text)) or 0})
    datamodule = lit_jit.SquadDataModule(data)
    quiet = {"logger": False, "enable_progress_bar": False, "inference_mode": False}
    trainer = L.Trainer(accelerator="cpu", precision=precision, callbacks=[lit_jit.JitTransform()], **quiet)
    for _ in sys.stdin:
        texts = []
        start = time.perf_counter()
        trainer.validate(module, datamodule, verbose=False)
        print(json.dumps({"seconds": time.perf_counter() - start, "texts": sorted(texts)}), flush=True)


def compare(arguments: argparse.Namespace) -> None:
    command = [
        sys.executable,
        "-P",
        __file__,
        "--serve",
        os.path.abspath(arguments.data),
        arguments.model,
        arguments.precision,
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    homes = {"this": Path(__file__).parent.parent, "other": arguments.other}
    servers = {
        name: subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(home)}, **pipes)
        for name, home in homes.items()
    }
    runs: dict[str, list[dict]] = {name: [] for name in servers}
    for _ in range(1 + ROUNDS):  # in turns. The first round compiles, and is left out.
        for name, server in servers.items():
            print(file=server.stdin, flush=True)
            runs[name].append(json.loads(server.stdout.readline()))
    for server in servers.values():
        server.communicate()
    ours, theirs = ([run["seconds"] for run in runs[name][1:]] for name in servers)
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    texts = [Counter(map(json.dumps, runs[name][-1]["texts"])) for name in servers]
    print(
        f"{statistics.median(ours):.1f} s against {statistics.median(theirs):.1f} s, a ratio of {ratio:.2f}; "
        f"{(texts[0] & texts[1]).total()} of {texts[0].total()} predictions are the same"
    )


def count_shapes(questions: int) -> None:
    """On the path that a GPU takes, with a tiny model whose answers end at random."""
    import torch
    from torch.nn import functional as F

    import lit_jit
    from benchmarks.generated import write_model, write_squad
    from lit_jit.lm.generation import answering
    from lit_jit.train.hardware import bare_trainer

    shapes: Counter = Counter()
    sdpa = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, *a, **o: shapes.update([(q.shape, k.shape)]) or sdpa(q, k, *a, **o)
    answering.default_kernel = lambda device: "sdpa"
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "model"), "tiny")
        write_squad(data := Path(folder, "data.json"), questions)
        module = lit_jit.CausalLM(Path(folder, "model"), attention="sdpa")

        def end_some(head, inputs, logits):
            logits[..., 0] += 100 * (torch.rand(logits.shape[:-1]) < 0.2)

        module.data_needs().why_not_packed(4096)  # before the hook, which the check would not pass
        module.model.lm_head.register_forward_hook(end_some)
        datamodule = lit_jit.SquadDataModule(data, val_source=data, micro_batch_size=4)
        bare_trainer(accelerator="cpu").validate(module, datamodule, verbose=False)
    forwards = shapes.total() // module.model.config.num_hidden_layers
    print(f"{questions:,} questions: {forwards:,} forward passes in {len(shapes)} attention shapes")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve(*sys.argv[2:])
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", help="nested SQuAD, of which a tenth is held out")
    parser.add_argument("--other", type=Path, help="a checkout to compare with")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--shapes", type=int, metavar="QUESTIONS")
    options = parser.parse_args()
    if not options.shapes and not (options.data and options.other):
        parser.error("Give DATA and --other, or --shapes.")
    count_shapes(options.shapes) if options.shapes else compare(options)
