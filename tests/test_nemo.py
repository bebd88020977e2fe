import json
import pickle

import datasets
import fiddle as fdl
import lightning as L
import pytest
import torch
from torch import nn

from lit_jit.nemo import JitConfig, JitTransform, fn, io, llm, nl, track_io
from tests.helpers import QUIET, assert_same_state, questions


@track_io
class Characters:
    def __init__(self, reserved=("eos_id",)):
        self.reserved = reserved

    def __getattr__(self, name):
        if name in vars(self).get("reserved", ()):
            return self.reserved.index(name)
        raise AttributeError(name)

    def text_to_ids(self, text):
        return list(text.encode())


class Model(L.LightningModule, io.IOMixin, fn.FNMixin):
    def __init__(self, tokenizer=None, width=16):
        super().__init__()
        self.tokenizer, self.width = tokenizer, width

    def configure_model(self):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(self.width, 2, 32, dropout=0.0)
        self.module = nn.Sequential(nn.Embedding(128, self.width), layer, nn.Linear(self.width, 128))

    def training_step(self, batch):
        labels = batch.pop("labels")
        return nn.functional.cross_entropy(self.module(input=batch["input_ids"])[:, :-1].mT, labels[:, 1:])


@pytest.mark.full
def test_script_with_only_its_imports_changed(tmp_path):
    datasets.Dataset.from_list(questions(40)).to_parquet(tmp_path / "squad/train.parquet")
    tokenizer, models = Characters(), []

    def encode(row):
        ids = tokenizer.text_to_ids(f"{row['context']} {row['question']} {row['answer']}")
        return {"input_ids": ids, "labels": ids}

    data = llm.HFDatasetDataModule(
        str(tmp_path / "squad"), split="train[:100]", pad_token_id=tokenizer.eos_id, global_batch_size=4
    )
    data.map(encode, batched=False, batch_size=2, remove_columns=["id", "context", "question", "answer"])
    for backend in ({}, {"use_torch": True}, {"use_thunder": True}):
        models.append(Model(tokenizer))
        transform = JitTransform(JitConfig(**backend))
        options = {"limit_val_batches": 0.0, "gradient_clip_val": 1.0, "use_distributed_sampler": False} | QUIET
        trainer = nl.Trainer(accelerator="cpu", max_steps=1, callbacks=[transform], **options)
        optim = fdl.build(llm.sgd.pytorch_sgd_with_flat_lr(lr=0.1))
        folder = llm.api.finetune(model=models[-1], data=data, trainer=trainer, optim=optim, log=None)
        assert (transform.report.graphs > 0) == callable(models[-1].module._compiled_call_impl) == bool(backend)
        assert json.loads((folder / "summary.json").read_text())["examples"] == 4 and not transform.report.fallbacks
        assert_same_state(models[-1], models[0])


def test_io_records_arguments():
    model = Model(Characters(["eos_id", "pad_id"]), width=8)
    assert (model.__io__.width, model.__io__.tokenizer.reserved) == (8, ["eos_id", "pad_id"])
    assert fdl.build(model.__io__).tokenizer.pad_id == 1
    assert pickle.loads(pickle.dumps(model)).__io__ == model.__io__


def test_fn():
    model, seen = Model(), []
    model.configure_model()
    assert model.forall(lambda m: m is model) and not model.forall(lambda m: m is model, recurse=True)
    assert model.map(lambda m: nn.Identity() if isinstance(m, nn.Dropout) else m) is model
    assert model.forall(lambda m: not isinstance(m, nn.Dropout), recurse=True)
    model.walk(lambda m, name, prefix: seen.append((prefix, name)), leaf_only=True)
    assert seen[0] == ("module", "0") and ("module", "1") not in seen
    for method, trainable in ((fn.FNMixin.freeze, False), (fn.FNMixin.unfreeze, True)):
        method(model)
        assert {p.requires_grad for p in model.parameters()} == {trainable}


def test_what_is_not_supported_says_so():
    with pytest.raises(AttributeError, match="does not support MegatronStrategy"):
        nl.MegatronStrategy()
