"""Writes what a release stores and promises, for later releases to be tested against.

From a checkout of that release: python path/to/freeze.py path/to/tests/released/VERSION

The runs are made in /placeholder, so their files hold that path. The tests put their own folder in its place.
"""

import inspect
import json
import os
import shutil
import signal
import sys
import zlib
from pathlib import Path

import fiddle as fdl
import lightning as L

PLACEHOLDER = "/placeholder"
RUNS = {"full": [], "lora": ["--lora", "lora_rank=2"]}
STOP_AFTER_STEP = 5
_BATCH_KEYS = ("input_ids", "sources", "targets", "weights", "position_ids", "ends", "attention_mask", "places")


def signatures():
    """Each public callable's parameters, as name, kind and default."""
    import lit_jit
    from lit_jit import nemo
    from recipes import sft, smoke, squad

    found = {f"lit_jit.{name}": getattr(lit_jit, name) for name in lit_jit.__all__ if name != "optim"}
    found |= {f"lit_jit.optim.{name}": getattr(lit_jit.optim, name) for name in lit_jit.optim.__all__}
    found |= {f"recipes.{recipe.__name__}": recipe for recipe in (sft.sft, smoke.smoke, squad.squad)}
    found |= {f"nemo.{name}": getattr(nemo, name) for name in ("JitConfig", "JitTransform", "track_io")}
    found |= {f"nemo.llm.{name}": value for name, value in vars(nemo.llm).items() if callable(value)}
    for name in ("from_dict", "map"):
        found[f"lit_jit.HFDatasetDataModule.{name}"] = getattr(lit_jit.HFDatasetDataModule, name)
    found["lit_jit.SFTDataModule.preview"] = lit_jit.SFTDataModule.preview
    return {
        name: [f"{p.name} {p.kind.name} {p.default!r}" for p in inspect.signature(value).parameters.values()]
        for name, value in found.items()
        if not (isinstance(value, type) and issubclass(value, Exception))
    }


def rows(folder):
    """For each packing, a checksum of every batch of two epochs, in order."""
    import lit_jit

    found = {}
    for packing in ("shared", "packed", "padded"):
        options = {"packing": packing, "seq_length": 256, "micro_batch_size": 2}
        loader = lit_jit.SquadDataModule(folder / "data.jsonl", folder / "model", **options).train_dataloader()
        found[packing] = []
        for epoch in range(2):
            loader.sampler.set_epoch(epoch)
            for batch in loader:
                content = json.dumps([batch[key].tolist() for key in _BATCH_KEYS if key in batch])
                found[packing].append(f"{batch['examples']} {batch['seed']} {zlib.crc32(content.encode())}")
    return found


class _Stop(L.Callback):
    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == STOP_AFTER_STEP:
            os.kill(os.getpid(), signal.SIGTERM)


def _write_inputs(home):
    from tests.helpers import questions, tiny_model, tiny_tokenizer

    size = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_model(tie_word_embeddings=True, **size).save_pretrained(home / "model")
    tiny_tokenizer().save_pretrained(home / "model")
    (home / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions(14)))


def _freeze_run(name, home, target):
    import lit_jit
    from recipes import squad as recipes

    def squad(*, model: str, data: str, val_data: str | None = None, **settings):
        config = recipes.squad(model=model, data=data, val_data=val_data, **settings)
        config.trainer.callbacks = [fdl.Config(_Stop), *config.trainer.callbacks]
        return config

    out = home / name
    settings = ["lr=1e-3", "seq_length=256", "precision=32-true", "accelerator=cpu", "max_new_tokens=2", *RUNS[name]]
    try:
        lit_jit.run_recipe(
            squad, [f"model={home}/model", f"data={home}/data.jsonl", f"out={out}", "epochs=2", *settings]
        )
    except SystemExit as stop:
        assert stop.code == 128 + signal.SIGTERM
    shutil.copytree(out, target / name)
    lit_jit.run_recipe(recipes.squad, ["--out", str(out), "--resume", "--jit", "off"])
    (target / f"{name}-end").mkdir()
    for path in (out / "model/model.safetensors", out / "summary.json"):
        shutil.copy(path, target / f"{name}-end")


def freeze_corrected(home, target):
    """Runs on data that 0.2.0 read wrongly, stopped mid-epoch. The first is packed otherwise, the second read so."""
    import lit_jit
    from recipes.sft import sft

    for name, rows in corrected_data().items():
        (home / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = ["lr=1e-3", "precision=32-true", "accelerator=cpu", "jit=off", f"max_steps={STOP_AFTER_STEP}"]
        arguments = [f"model={home}/model", f"data={home}/{name}.jsonl", f"out={home}/{name}", *RUNS["lora"]]
        lit_jit.run_recipe(sft, [*arguments, *settings, "lora_target_modules=q_proj", "val_fraction=0"])
        shutil.copytree(home / name, target / name, ignore=shutil.ignore_patterns("model", "adapter", "*.png"))


def corrected_data():
    pairs = [{"prompt": f"question {n}", "completion": f"answer {n}"} for n in range(40)]
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "wrong", "weight": 0}]
    chats = [{"messages": [*turns, turns[0], {"role": "assistant", "content": f"right {n}"}]} for n in range(40)]
    return {"copies": pairs + pairs[:1] * 40, "weights": chats}


def main():
    sys.path.insert(0, os.getcwd())
    target = Path(sys.argv[1])
    home = Path(PLACEHOLDER)
    home.mkdir()
    try:
        _write_inputs(home)
        shutil.copytree(home, target)
        for name in RUNS:
            _freeze_run(name, home, target)
        freeze_corrected(home, target)
        (target / "rows.json").write_text(json.dumps(rows(home), indent=1) + "\n")
        (target / "signatures.json").write_text(json.dumps(signatures(), indent=1) + "\n")
    finally:
        shutil.rmtree(home)


if __name__ == "__main__":
    main()
