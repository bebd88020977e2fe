"""A small CNN on a folder of JPEG files, with random crops and flips."""

import random
from pathlib import Path

import lightning as L
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.projects.classifier import Classifier

EPOCHS = 5
_CLASSES = 6


def write_data(folder: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in [("train", 6000), ("val", 1000)]:
        for number in range(count):
            kind = int(rng.integers(_CLASSES))
            image = Image.fromarray(rng.integers(60, 160, (24, 24, 3), dtype=np.uint8)).resize((96, 96))
            colour = rng.integers(0, 110, 3)
            colour[kind % 3] += 140
            circle = (*rng.integers(36, 60, 2).tolist(), int(rng.integers(18, 32)))
            ImageDraw.Draw(image).regular_polygon(circle, 3 + 5 * (kind // 3), rng.uniform(0, 360), tuple(colour))
            label = kind if rng.random() > 0.2 else rng.integers(_CLASSES)
            path = folder / split / str(label) / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path)


class ImageFiles(Dataset):
    def __init__(self, root: Path, augment: bool) -> None:
        self.paths = sorted(root.glob("*/*.jpg"))
        self.augment = augment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = Image.open(path).convert("RGB")
        if self.augment:
            left = random.randint(0, 16)
            top = random.randint(0, 16)
            image = image.crop((left, top, left + 80, top + 80))
            if random.random() < 0.5:
                image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.array(image.resize((48, 48)))).permute(2, 0, 1).contiguous()
        return (pixels.float() / 255 - 0.5) / 0.25, int(path.parent.name)


class ImageData(L.LightningDataModule):
    def __init__(self, root: Path) -> None:
        super().__init__()
        self.root = root

    def setup(self, stage):
        self.train = ImageFiles(self.root / "train", augment=True)
        self.val = ImageFiles(self.root / "val", augment=False)

    def train_dataloader(self):
        return DataLoader(self.train, batch_size=32, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, batch_size=32)


def build(folder: Path):
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(128, _CLASSES)]
    return Classifier(nn.Sequential(*layers, *head), _CLASSES), ImageData(folder)
