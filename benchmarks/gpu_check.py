"""The GPU's tests and benchmarks, with no network. Each part runs alone, and writes its results as it goes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil

_NEEDED = ["torch", "lightning", "transformers", "datasets", "fiddle", "peft", "thunder", "matplotlib", "pytest"]
_NEEDED += ["bitsandbytes", "torchao", "bs4", "xxhash"]
_LIMIT_SECONDS = 460  # of one part, whatever hangs
_CONTENDERS = ["baseline", "torchtune-method", "lit_jit"]


@dataclass(frozen=True)
class Setup:
    rehearses: bool  # on a CPU, at a tiny size
    out: Path

    @property
    def accelerator(self) -> str:
        return "cpu" if self.rehearses else "cuda"


def _pytest(setup: Setup, selection: str) -> None:
    import pytest

    class Count:
        passed = 0

        def pytest_runtest_logreport(self, report):
            self.passed += report.passed and report.when == "call"

    count = Count()
    status = pytest.main(
        ["-v", "--tb=short", "tests/test_devices.py", "-k", f"{setup.accelerator} and {selection}"], [count]
    )
    if status or not count.passed:  # with no GPU, all would be skipped
        raise SystemExit(1)


def gradients(setup: Setup) -> None:
    _pytest(setup, "(gradients_in or can_fail)")


def tests(setup: Setup) -> None:
    _pytest(setup, "not gradients_in and not can_fail")


def finetuning(setup: Setup) -> None:
    from benchmarks.compare import compare
    from benchmarks.generated import write_model, write_squad
    from benchmarks.workload import Workload
    from lit_jit.train.hardware import choose_precision

    with tempfile.TemporaryDirectory() as scratch:
        model, data = Path(scratch, "model"), Path(scratch, "generated.json")
        write_model(model, "tiny" if setup.rehearses else "135m")
        write_squad(data, 200 if setup.rehearses else 5000)
        seconds = 0.5 if setup.rehearses else 3
        work = Workload(str(model), str(data), setup.accelerator, choose_precision(setup.accelerator), seconds)
        report = compare(work, _CONTENDERS, 3, deadline=time.perf_counter() + _LIMIT_SECONDS - 30)
    (setup.out / "finetuning.json").write_text(json.dumps(report, indent=2))
    if any("error" in result for result in report["results"].values()):
        raise SystemExit(1)


def _callback(setup: Setup, models: list[str]) -> None:
    from benchmarks import callback

    models = ["mlp"] if setup.rehearses else models
    out = setup.out / f"callback-{models[0]}.json"
    callback.main(["--models", *models, "--contenders", callback.TUNED, "--rounds", "4", "--out", str(out)])


def callback_text(setup: Setup) -> None:
    _callback(setup, ["gpt2", "bert"])


def callback_images(setup: Setup) -> None:
    _callback(setup, ["resnet", "vit"])


def qlora(setup: Setup) -> None:
    """Steps of a model of Llama-3-8B's shape, which must fit a 24 GB card."""
    import lightning as L
    import torch

    import lit_jit
    from benchmarks.generated import write_large_model, write_squad
    from lit_jit.train.hardware import bare_trainer, choose_precision
    from lit_jit.train.memory import peak_memory

    steps = []

    class Record(L.Callback):
        def on_train_batch_start(self, *arguments):
            self.start = time.perf_counter()

        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            step = {"loss": float(outputs["loss"]), "seconds": time.perf_counter() - self.start}
            steps.append(step | {"tokens": batch["tokens"], "peak_gb": peak_memory(module.device) / 1e9})
            (setup.out / "qlora.json").write_text(json.dumps(steps, indent=2))
            print(steps[-1], flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        write_large_model(Path(scratch, "base"), "small" if setup.rehearses else "8b")
        write_squad(Path(scratch, "data.json"), 1000)
        options = {"peft": lit_jit.LoRA(), "quantize": "nf4", "activation_checkpointing": True}
        module = lit_jit.CausalLM(Path(scratch, "base"), **options)
        transform = lit_jit.JitTransform(lit_jit.JitConfig(on_error="raise"))
        precision = choose_precision(setup.accelerator)
        trainer = bare_trainer(
            accelerator=setup.accelerator, devices=1, precision=precision, max_steps=6, callbacks=[Record(), transform]
        )
        trainer.fit(module, lit_jit.SquadDataModule(Path(scratch, "data.json"), seq_length=1024, val_fraction=0))
    assert transform.report.compiled_steps == 6 and not transform.report.fallbacks, transform.report
    assert torch.tensor([step["loss"] for step in steps]).isfinite().all() and steps[-1]["peak_gb"] < 24


PARTS: dict[str, Callable[[Setup], None]] = {
    part.__name__: part for part in (gradients, tests, finetuning, callback_text, callback_images, qlora)
}


def _run_alone(name: str, setup: Setup) -> dict:
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check", name, "--out", str(setup.out), "--here"]
    start = time.perf_counter()
    with (setup.out / f"{name}.log").open("w") as log:
        process = psutil.Popen([*command, *["--rehearse"] * setup.rehearses], stdout=log, stderr=subprocess.STDOUT)
        try:
            outcome = "passed" if process.wait(_LIMIT_SECONDS) == 0 else "failed"
        except psutil.TimeoutExpired:
            for started in [*process.children(recursive=True), process]:
                started.kill()
            outcome = "ran out of time"
    return {"outcome": outcome, "minutes": round((time.perf_counter() - start) / 60, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="a folder")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    parser.add_argument("--here", action="store_true", help="run the parts in this process, with no time limit")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"{', '.join(unknown)} is none of {', '.join(PARTS)}")
    if missing := [name for name in _NEEDED + ["triton"] * (not arguments.rehearse) if find_spec(name) is None]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(missing)}. Run: {sys.executable} -m pip install '.[dev]'. "
            "triton comes with a CUDA build of torch. To try the check on a CPU: make gpu-check ARGS=--rehearse"
        )
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    if not arguments.rehearse and not torch.cuda.is_available():
        raise SystemExit(f"torch {torch.__version__} sees no GPU. To try the check: make gpu-check ARGS=--rehearse")
    setup = Setup(arguments.rehearse, arguments.out.absolute())
    setup.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in arguments.parts or PARTS:
        if arguments.here:
            PARTS[name](setup)
            continue
        result = _run_alone(name, setup)
        (setup.out / f"{name}.result.json").write_text(json.dumps(result))
        print(f"{name}: {result['outcome']} in {result['minutes']} min; see {setup.out / name}.log", flush=True)
        failed += [name] * (result["outcome"] != "passed")
    if failed:
        raise SystemExit(f"Not passed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
