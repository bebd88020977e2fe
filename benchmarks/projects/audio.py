"""A 1D CNN that classifies one-second WAV files, from spectrograms that the loader computes."""

import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.projects.classifier import Classifier

EPOCHS = 8
_CLASSES = 10
_RATE = 16_000


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    seconds = np.arange(_RATE) / _RATE
    for split, count in [("train", 6000), ("val", 1000)]:
        (folder / split).mkdir()
        for number in range(count):
            kind = rng.integers(_CLASSES)
            pitch = 300 * 1.3 ** (kind // 2) * rng.uniform(0.93, 1.07) + 200 * (kind % 2) * seconds
            sound = 0.2 * np.sin(2 * np.pi * pitch * seconds) + rng.normal(0, 0.1, _RATE)
            label = kind if rng.random() > 0.2 else rng.integers(_CLASSES)
            with wave.open(str(folder / split / f"{label}_{number}.wav"), "wb") as file:
                file.setparams((1, 2, _RATE, _RATE, "NONE", ""))
                file.writeframes((sound * 32767).astype(np.int16).tobytes())


class Clips(Dataset):
    def __init__(self, root: Path, augment: bool) -> None:
        self.paths = sorted(root.glob("*.wav"))
        self.augment = augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        with wave.open(str(path)) as file:
            sound = torch.tensor(np.frombuffer(file.readframes(_RATE), np.int16) / 32768, dtype=torch.float32)
        if self.augment:
            sound = sound * torch.empty(1).uniform_(0.5, 1.5) + 0.02 * torch.randn_like(sound)
        spectrum = torch.stft(sound, 256, 160, window=torch.hann_window(256), return_complex=True)
        return (spectrum.abs().square() + 1e-6).log(), int(path.name.split("_")[0])


def build(folder: Path):
    layers = []
    for inputs, outputs in [(129, 64), (64, 128), (128, 128)]:
        layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2)]
    head = [nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Dropout(0.3), nn.Linear(128, _CLASSES)]
    train = DataLoader(Clips(folder / "train", augment=True), batch_size=32, shuffle=True)
    validation = DataLoader(Clips(folder / "val", augment=False), batch_size=32)
    return Classifier(nn.Sequential(*layers, *head), _CLASSES, learning_rate=3e-4), train, validation
