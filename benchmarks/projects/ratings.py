"""Neural collaborative filtering on users' ratings, with a Dataset that indexes three tensors."""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanSquaredError

EPOCHS = 3
_USERS = 20_000
_ITEMS = 10_000


class Ratings(Dataset):
    def __init__(self, users, items, ratings) -> None:
        self.users = users
        self.items = items
        self.ratings = ratings

    def __len__(self):
        return len(self.ratings)

    def __getitem__(self, index):
        return self.users[index], self.items[index], self.ratings[index]


class Recommender(L.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.users = nn.Embedding(_USERS, width)
        self.items = nn.Embedding(_ITEMS, width)
        self.layers = nn.Sequential(
            nn.Linear(2 * width, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        self.val_rmse = MeanSquaredError(squared=False)

    def forward(self, users, items):
        return self.layers(torch.cat([self.users(users), self.items(items)], dim=1)).squeeze(1)

    def training_step(self, batch, batch_idx):
        users, items, ratings = batch
        loss = F.mse_loss(self(users, items), ratings)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        users, items, ratings = batch
        predictions = self(users, items)
        self.val_rmse(predictions, ratings)
        self.log("val_loss", F.mse_loss(predictions, ratings), prog_bar=True)
        self.log("val_rmse", self.val_rmse)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build(folder: Path, count: int = 1_000_000):
    generator = torch.Generator().manual_seed(0)
    users = torch.randint(_USERS, (count,), generator=generator)
    items = torch.randint(_ITEMS, (count,), generator=generator)
    liking = torch.randn(_USERS, generator=generator)[users] + torch.randn(_ITEMS, generator=generator)[items]
    ratings = (3 + 0.6 * liking + 0.7 * torch.randn(count, generator=generator)).round().clamp(1, 5)
    split = int(0.9 * count)
    train = DataLoader(Ratings(users[:split], items[:split], ratings[:split]), batch_size=512, shuffle=True)
    validation = DataLoader(Ratings(users[split:], items[split:], ratings[split:]), batch_size=512)
    return Recommender(), train, validation
