"""chemprop's message-passing network, with its own data classes and defaults, on generated SMILES."""

from pathlib import Path

import numpy as np
from chemprop import data, models, nn

EPOCHS = 7
_FRAGMENTS = ["C", "CC", "C(C)", "C(O)", "C(=O)", "CN", "CO", "C(F)", "C(Cl)", "c1ccc(cc1)", "C1CCC(CC1)", "CS"]


def build(folder: Path):
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 1, len(_FRAGMENTS))
    points = []
    for _ in range(5000):
        chosen = rng.integers(len(_FRAGMENTS), size=rng.integers(4, 12))
        smiles = "".join(_FRAGMENTS[index] for index in chosen)
        points.append(data.MoleculeDatapoint.from_smi(smiles, effects[chosen].mean() + rng.normal(0, 0.3, 1)))
    train = data.MoleculeDataset(points[:4200])
    validation = data.MoleculeDataset(points[4200:])
    scaler = train.normalize_targets()
    validation.normalize_targets(scaler)
    head = nn.RegressionFFN(output_transform=nn.UnscaleTransform.from_standard_scaler(scaler))
    metrics = [nn.metrics.RMSE(), nn.metrics.MAE()]
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), head, metrics=metrics)
    return model, data.build_dataloader(train), data.build_dataloader(validation, shuffle=False)
