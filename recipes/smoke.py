"""python -m recipes.smoke"""

import csv
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import fiddle as fdl

import lit_jit

if TYPE_CHECKING:
    from lightning import LightningModule

TOLERANCE = 1e-3


def smoke(
    *,
    max_steps: int = 6,
    devices: int = 1,
    jit: Literal["all", "torch", "thunder", "onnxruntime", "off"] = "all",
    out: str | None = None,
) -> fdl.Config:
    """Train a tiny model eagerly and with each installed backend, with no network.

    Exits with status 1 if a backend compiled nothing, fell back, or left eager's losses.
    """
    installed = ["torch", "thunder"]
    if find_spec("onnxruntime") and find_spec("onnxscript"):
        installed.append("onnxruntime")
    backends = {"all": installed, "off": []}.get(jit, [jit])
    return fdl.Config(compare, backends, max_steps, devices, out)


def compare(backends: list[str], max_steps: int, devices: int, out: str | None) -> None:
    problems = []
    with tempfile.TemporaryDirectory() as scratch:
        eager, _, _ = train("off", max_steps, devices, Path(out or scratch))
        for backend in backends:
            losses, report, leader = train(backend, max_steps, devices, Path(out or scratch))
            gap = max((abs(a - b) for a, b in zip(losses, eager, strict=True)), default=0.0)
            if leader:
                print(f"{backend}: {report.graphs} graph(s), {report.fallbacks} fallback(s), losses within {gap:.1e}")
            if not report.graphs or report.fallbacks or not gap <= TOLERANCE:
                problems.append(f"{backend} did not compile, or left eager's losses by {gap:.1e}.\n{report}")
    if problems:
        raise SystemExit("\n".join(problems))


def train(backend: str, max_steps: int, devices: int, out: Path) -> tuple[list[float], "lit_jit.JitReport", bool]:
    """The loss of each step (on rank zero), the report, and whether this is rank zero."""
    import lightning as L

    L.seed_everything(0, verbose=False)
    sentences = [f"{a} plus {b} makes {a + b}." for a in range(8) for b in range(8)]
    data = lit_jit.HFDatasetDataModule.from_dict({"text": sentences}, "train", pad_seq_len_divisible=32)
    data.map(encode, remove_columns=["text"])
    config = lit_jit.JitConfig(
        use_torch=backend == "torch", use_thunder=backend == "thunder", use_onnxruntime=backend == "onnxruntime"
    )
    transform = lit_jit.JitTransform(config)
    trainer = L.Trainer(
        accelerator="cpu" if backend == "onnxruntime" else "auto",
        devices=devices,
        max_steps=max_steps,
        log_every_n_steps=1,
        callbacks=[transform],
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    optim = lit_jit.optim.pytorch_sgd_with_flat_lr(lr=0.1)
    folder = lit_jit.finetune(tiny_model(), data, trainer, log=out / backend, optim=optim)
    if not trainer.is_global_zero:
        return [], transform.report, False
    with (folder / "metrics.csv").open() as file:
        losses = [float(row["train_loss"]) for row in csv.DictReader(file) if row.get("train_loss")]
    return losses, transform.report, True


def encode(row: dict[str, str]) -> dict[str, list[int]]:
    ids = [ord(character) for character in row["text"]]
    return {"input_ids": ids[:-1], "labels": ids[1:]}


def tiny_model() -> "LightningModule":
    import lightning as L
    from torch import Tensor, nn

    class Tiny(L.LightningModule):
        def configure_model(self) -> None:
            layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
            self.module = nn.Sequential(nn.Embedding(128, 32), layer, nn.Linear(32, 128))

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return nn.functional.cross_entropy(self.module(batch["input_ids"]).mT, batch["labels"])

    return Tiny()


if __name__ == "__main__":
    lit_jit.run_recipe(smoke)
