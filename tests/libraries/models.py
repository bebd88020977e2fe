"""One model of each library, trained through the library's own API for about 60 steps, with the given callbacks."""

import numpy as np
import pandas as pd

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def waves(series=4, length=160):
    noise = np.random.default_rng(0).normal(0, 0.1, (series, length))
    values = (np.sin(np.arange(length) / np.arange(2, 2 + series)[:, None]) + 2 + noise).astype("float32")
    return pd.DataFrame(
        {
            "unique_id": np.repeat([f"s{number}" for number in range(series)], length),
            "ds": np.tile(pd.date_range("2020-01-01", periods=length), series),
            "time": np.tile(np.arange(length), series),
            "y": values.ravel(),
        }
    )


def darts(callbacks):
    from darts import TimeSeries
    from darts.models import NBEATSModel

    series = [TimeSeries.from_values(part["y"].to_numpy()) for _, part in waves().groupby("unique_id")]
    options = QUIET | {"callbacks": callbacks}
    model = NBEATSModel(24, 8, num_stacks=4, layer_widths=64, n_epochs=4, random_state=0, pl_trainer_kwargs=options)
    model.fit(series, val_series=series[:1] * 4)
    model.predict(8, series[0])


def chemprop(callbacks):
    import lightning as L
    from chemprop import data, models, nn

    smiles = ["C" * length + end for length in range(1, 13) for end in ("O", "N", "Cl", "c1ccccc1", "(=O)O")]
    points = [data.MoleculeDatapoint.from_smi(text, np.array([len(text) / 10])) for text in smiles]
    loader = data.build_dataloader(data.MoleculeDataset(points), batch_size=10, seed=0)
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN())
    L.Trainer(max_epochs=10, callbacks=callbacks, **QUIET).fit(model, loader)


def pytorch_forecasting(callbacks):
    import lightning as L
    from pytorch_forecasting import NBeats, TimeSeriesDataSet

    layout = {"time_idx": "time", "target": "y", "group_ids": ["unique_id"], "time_varying_unknown_reals": ["y"]}
    rows = TimeSeriesDataSet(waves(), **layout, max_encoder_length=24, max_prediction_length=8)
    model = NBeats.from_dataset(rows, widths=[32, 64], learning_rate=1e-3)
    L.Trainer(max_epochs=4, callbacks=callbacks, **QUIET).fit(model, rows.to_dataloader(batch_size=32))


def neuralforecast(callbacks):
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    size = {"mlp_units": [[64, 64]] * 3, "windows_batch_size": 64}
    model = NHITS(8, 24, max_steps=60, **size, callbacks=callbacks, **QUIET)
    forecaster = NeuralForecast([model], freq="D")
    forecaster.fit(waves().drop(columns="time"))
    forecaster.predict()


def gluonts(callbacks):
    from gluonts.dataset.pandas import PandasDataset
    from gluonts.torch import PatchTSTEstimator

    rows = PandasDataset.from_long_dataframe(waves(), "unique_id", "ds", target="y", freq="D")
    options = QUIET | {"max_epochs": 2, "callbacks": callbacks}
    PatchTSTEstimator(8, patch_len=8, context_length=32, num_batches_per_epoch=30, trainer_kwargs=options).train(rows)


def scvi_tools(callbacks):
    import scvi

    scvi.settings.seed = 0
    cells = scvi.data.synthetic_iid()
    scvi.model.SCVI.setup_anndata(cells)
    scvi.model.SCVI(cells).train(max_epochs=10, batch_size=60, callbacks=callbacks, **QUIET)


LIBRARIES = {
    train.__name__: train for train in (darts, chemprop, pytorch_forecasting, neuralforecast, gluonts, scvi_tools)
}
