"""pytorch-forecasting's Temporal Fusion Transformer, with its own data classes, on shops' daily sales."""

from pathlib import Path

import numpy as np
import pandas as pd
from pytorch_forecasting import GroupNormalizer, QuantileLoss, TemporalFusionTransformer, TimeSeriesDataSet

EPOCHS = 5
_SHOPS = 30
_DAYS = 400


def build(folder: Path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": np.repeat(np.arange(_SHOPS), _DAYS), "day": np.tile(np.arange(_DAYS), _SHOPS)})
    frame["discount"] = rng.choice([0, 0.1, 0.3], len(frame))
    level = rng.uniform(20, 100, _SHOPS)[frame["shop"]] * (1 + 0.3 * np.sin(2 * np.pi * frame["day"] / 7))
    frame["sales"] = level * (1 + frame["discount"]) * rng.lognormal(0, 0.15, len(frame))
    frame["weekday"] = (frame["day"] % 7).astype(str).astype("category")
    frame["shop"] = frame["shop"].astype(str).astype("category")
    cutoff = _DAYS - 50
    train = TimeSeriesDataSet(
        frame[frame["day"] < cutoff],
        time_idx="day",
        target="sales",
        group_ids=["shop"],
        max_encoder_length=28,
        max_prediction_length=7,
        static_categoricals=["shop"],
        time_varying_known_categoricals=["weekday"],
        time_varying_known_reals=["discount"],
        time_varying_unknown_reals=["sales"],
        target_normalizer=GroupNormalizer(groups=["shop"], transformation="softplus"),
        add_relative_time_idx=True,
        add_target_scales=True,
    )
    validation = TimeSeriesDataSet.from_dataset(train, frame, min_prediction_idx=cutoff, stop_randomization=True)
    sizes = {"hidden_size": 32, "attention_head_size": 2, "hidden_continuous_size": 16}
    model = TemporalFusionTransformer.from_dataset(train, learning_rate=3e-3, dropout=0.1, loss=QuantileLoss(), **sizes)
    return model, train.to_dataloader(batch_size=64), validation.to_dataloader(train=False, batch_size=64)
