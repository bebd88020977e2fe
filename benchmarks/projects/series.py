"""An LSTM that forecasts from sliding windows of a series in a DataFrame."""

from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics import MeanAbsoluteError

EPOCHS = 4
_WINDOW = 48
_HORIZON = 12
_SENSORS = 6


class Windows(Dataset):
    def __init__(self, frame: pd.DataFrame) -> None:
        self.frame = frame

    def __len__(self):
        return len(self.frame) - _WINDOW - _HORIZON

    def __getitem__(self, index):
        past = self.frame.iloc[index : index + _WINDOW].to_numpy()
        future = self.frame["sensor_0"].iloc[index + _WINDOW : index + _WINDOW + _HORIZON].to_numpy()
        return torch.tensor(past, dtype=torch.float32), torch.tensor(future, dtype=torch.float32)


class Forecaster(L.LightningModule):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.lstm = nn.LSTM(_SENSORS, width, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(width, _HORIZON)
        self.val_error = MeanAbsoluteError()

    def forward(self, past):
        hidden, _ = self.lstm(past)
        return self.head(hidden[:, -1])

    def training_step(self, batch, batch_idx):
        past, future = batch
        loss = F.mse_loss(self(past), future)
        self.log("train_loss", loss, prog_bar=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        past, future = batch
        forecast = self(past)
        self.val_error(forecast, future)
        self.log_dict({"val_loss": F.mse_loss(forecast, future), "val_mae": self.val_error}, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def build(folder: Path):
    rng = np.random.default_rng(0)
    hours = np.arange(40_000)[:, None]
    phases = rng.uniform(0, 6, (2, _SENSORS))
    values = np.sin(2 * np.pi * hours / 24 + phases[0]) + 0.5 * np.sin(2 * np.pi * hours / 168 + phases[1])
    values += rng.normal(0, 0.4, values.shape)
    frame = pd.DataFrame(values, columns=[f"sensor_{number}" for number in range(_SENSORS)])
    train = DataLoader(Windows(frame[:32_000]), batch_size=64, shuffle=True)
    return Forecaster(), train, DataLoader(Windows(frame[32_000:]), batch_size=64)
