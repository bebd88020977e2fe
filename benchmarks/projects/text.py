"""A Transformer encoder that classifies texts, which the loader tokenizes and pads to the batch's longest."""

import csv
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

from benchmarks.projects.classifier import Classifier

EPOCHS = 3
_CLASSES = 4
_VOCABULARY = 8000
_LONGEST = 64


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("aeioubdgklmnprst"), rng.integers(2, 9))) for _ in range(5000)])
    frequencies = rng.lognormal(0, 0.6, (_CLASSES, len(words))) / np.arange(5, len(words) + 5)
    frequencies /= frequencies.sum(1, keepdims=True)
    for split, count in [("train", 14_000), ("val", 2000)]:
        rows = []
        for topic in rng.integers(_CLASSES, size=count):
            label = topic if rng.random() > 0.2 else rng.integers(_CLASSES)
            rows.append([" ".join(rng.choice(words, rng.integers(10, 50), p=frequencies[topic])), label])
        with open(folder / f"{split}.csv", "w", newline="") as file:
            csv.writer(file).writerows(rows)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    learner = trainers.BpeTrainer(vocab_size=_VOCABULARY, special_tokens=["[PAD]"], show_progress=False)
    tokenizer.train([str(folder / "train.csv")], learner)
    tokenizer.save(str(folder / "tokenizer.json"))


class Texts(Dataset):
    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        with open(path, newline="") as file:
            self.rows = list(csv.reader(file))
        self.tokenizer = tokenizer

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        text, label = self.rows[index]
        return torch.tensor(self.tokenizer.encode(text).ids[:_LONGEST]), int(label)


def collate(examples):
    ids, labels = zip(*examples, strict=True)
    return pad_sequence(ids, batch_first=True), torch.tensor(labels)


class Encoder(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tokens = nn.Embedding(_VOCABULARY, width, padding_idx=0)
        self.positions = nn.Embedding(_LONGEST, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.1, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, ids):
        is_padding = ids == 0
        hidden = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        hidden = self.layers(hidden, src_key_padding_mask=is_padding)
        kept = (~is_padding).unsqueeze(-1)
        return self.head((hidden * kept).sum(1) / kept.sum(1))


def build(folder: Path):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    train = DataLoader(Texts(folder / "train.csv", tokenizer), batch_size=32, shuffle=True, collate_fn=collate)
    validation = DataLoader(Texts(folder / "val.csv", tokenizer), batch_size=32, collate_fn=collate)
    return Classifier(Encoder(), _CLASSES, learning_rate=5e-4), train, validation
