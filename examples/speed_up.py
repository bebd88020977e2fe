"""Trains a small convolutional network with the callback, and reads its report. It needs only torch and Lightning."""

import lightning as L
import torch
from torch import nn

from lit_jit import JitTransform


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU()) for _ in range(4)]
        self.model = nn.Sequential(
            nn.Conv2d(3, 32, 3), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.model(images), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


data = torch.utils.data.TensorDataset(torch.randn(800, 3, 64, 64), torch.randint(10, (800,)))
transform = JitTransform(tune=True)
trainer = L.Trainer(max_steps=200, callbacks=[transform], enable_progress_bar=False)
trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=8))
print(f"plan: {transform.report.plan}")
