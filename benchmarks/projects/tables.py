"""An MLP on a table that is held in tensors."""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from benchmarks.projects.classifier import Classifier

EPOCHS = 4
_FEATURES = 54
_CLASSES = 7


def build(folder: Path):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(400_000, _FEATURES, generator=generator)
    hidden = torch.tanh(features @ torch.randn(_FEATURES, 16, generator=generator) / 5)
    scores = hidden @ torch.randn(16, _CLASSES, generator=generator)
    labels = torch.multinomial(scores.softmax(1), 1, generator=generator).squeeze(1)
    train, validation = random_split(TensorDataset(features, labels), [0.85, 0.15], generator)
    layers = []
    for inputs, outputs in [(_FEATURES, 256), (256, 256), (256, 128)]:
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU(), nn.Dropout(0.1)]
    model = Classifier(nn.Sequential(*layers, nn.Linear(128, _CLASSES)), _CLASSES)
    return model, DataLoader(train, batch_size=256, shuffle=True), DataLoader(validation, batch_size=256)
