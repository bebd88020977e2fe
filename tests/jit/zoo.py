"""Small models of the kinds that users bring, and one way to train any of them."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F

from lit_jit import JitConfig, JitTransform
from tests.helpers import trainer

CHEAP = {"backend": "aot_eager"}


def cheap(selector="@blocks", **options):
    """A real compile through autograd, without waiting for C++."""
    return JitTransform(JitConfig(selector, **{"torch_kwargs": CHEAP} | options))


class Block(nn.Module):
    def __init__(self, width=8, dropout=0.0):
        super().__init__()
        self.up, self.drop, self.down = nn.Linear(width, 16), nn.Dropout(dropout), nn.Linear(16, width)

    def forward(self, hidden):
        return hidden + self.down(self.drop(self.up(hidden).tanh()))


def stack(count=2, block=Block, **options):
    return nn.Sequential(nn.Linear(8, 8), *(block(**options) for _ in range(count)))


class Task(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, batch_idx):
        if batch.dtype == torch.long:
            return self.model(input_ids=batch, labels=batch).loss
        return (self.model(batch) - 0.5).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx), batch_size=1)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        return self.model(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


class Residual(nn.Module):
    def __init__(self, channels, dropout):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        return F.relu(x + self.drop(self.norm(self.conv(x))))


class ViT(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 2)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(16, 2, 32, dropout, "gelu", batch_first=True, norm_first=True) for _ in range(2)
        )

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


class Recurrent(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=dropout)

    def forward(self, x):
        return self.lstm(x)[0]


class GAN(L.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
        self.critic = nn.Sequential(nn.Linear(8, 16), nn.LeakyReLU(), nn.Dropout(dropout), nn.Linear(16, 1))

    def training_step(self, real, batch_idx):
        fake = self.generator(torch.randn_like(real))
        losses = (
            lambda: F.softplus(-self.critic(fake)).mean(),
            lambda: F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean(),
        )
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), lr=0.05) for net in (self.generator, self.critic)]


def _transformer(kind, dropout, layers=2, checkpointing=False):
    import transformers

    size = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    size["num_hidden_layers"] = layers
    if kind == "bert":
        config = transformers.BertConfig(**size, hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
        return Task(transformers.BertForMaskedLM(config))
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**size, attention_dropout=dropout))
    if checkpointing:
        model.gradient_checkpointing_enable()
    return Task(model)


def _resnet(dropout):
    stages = [nn.Sequential(Residual(4, dropout), Residual(4, dropout)) for _ in range(2)]
    return Task(nn.Sequential(nn.Conv2d(3, 4, 3), *stages, nn.Flatten(), nn.Linear(144, 2)))


VECTORS, IMAGES, TOKENS = (4, 8), (4, 3, 8, 8), None
ZOO = {
    "mlp": (lambda p: Task(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(p), nn.Linear(16, 2))), VECTORS),
    "resnet": (_resnet, IMAGES),
    "vit": (lambda p: Task(ViT(p)), IMAGES),
    "lstm": (lambda p: Task(Recurrent(p)), (4, 5, 8)),
    "gan": (GAN, VECTORS),
    "bert": (lambda p: _transformer("bert", p), TOKENS),
    "llama": (lambda p, **options: _transformer("llama", p, **options), TOKENS),
    "llama-checkpointed": (lambda p: _transformer("llama", p, checkpointing=True), TOKENS),
}


def loader(shapes):
    generator = torch.Generator().manual_seed(1)
    batches = [
        torch.randint(50, (2, 7), generator=generator) if shape is None else torch.randn(shape, generator=generator)
        for shape in shapes
    ]
    return torch.utils.data.DataLoader(batches, batch_size=None)


def fit(build, *callbacks, shapes=(VECTORS,) * 3, **options):
    torch.manual_seed(0)
    module = build()
    module = module if isinstance(module, L.LightningModule) else Task(module)
    trainer(callbacks=list(callbacks), **options).fit(module, loader(shapes))
    return module


def fit_zoo(name, *callbacks, dropout=0.0, **options):
    build, shape = ZOO[name]
    return fit(lambda: build(dropout), *callbacks, shapes=[shape] * 3, **options)
