"""Small models of the kinds that users bring, and one way to train any of them."""

import warnings
from contextlib import contextmanager

import lightning as L
import torch
import torchmetrics
from lightning.pytorch.demos.transformer import LightningTransformer, Transformer
from torch import nn
from torch.nn import functional as F

from lit_jit import JitConfig, JitTransform
from tests.helpers import trainer

CHEAP = {"backend": "aot_eager"}


def cheap(selector="@blocks", **options):
    """A real compile through autograd, without waiting for C++."""
    return JitTransform(JitConfig(selector, **{"torch_kwargs": CHEAP} | options))


@contextmanager
def own_warnings():
    """A list that afterwards holds the callback's warnings."""
    messages = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield messages
    messages += [str(warning.message) for warning in caught if "JitTransform" in str(warning.message)]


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

    def validation_step(self, real, batch_idx):
        self.log("val_score", self.critic(self.generator(real)).mean())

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


class Plain(L.LightningModule):
    """For modules that bring their own `training_step`."""

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    configure_optimizers = Task.configure_optimizers


class FlatCNN(Plain):
    """Layers directly on the LightningModule, as in the tutorials."""

    def __init__(self, dropout):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.drop = nn.Dropout(dropout)
        self.head = nn.Linear(36, 3)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.example_input_array = torch.ones(IMAGES)

    def forward(self, images):
        features = F.max_pool2d(self.norm(self.conv(images)).relu(), 2)
        return self.head(self.drop(features.flatten(1)))

    def training_step(self, images, batch_idx):
        labels = images.mean((2, 3)).argmax(1)
        logits = self(images)
        loss = F.cross_entropy(logits, labels)
        self.accuracy(logits, labels)
        self.log_dict({"loss": loss, "accuracy": self.accuracy})
        return loss


class Autoencoder(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(dropout))
        self.mean = nn.Linear(16, 4)
        self.log_variance = nn.Linear(16, 4)
        self.decoder = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 8))

    def encode(self, x):
        hidden = self.encoder(x)
        return self.mean(hidden), self.log_variance(hidden)

    def decode(self, z):
        return self.decoder(z)

    def forward(self, x):
        return self.decode(self.encode(x)[0])


class VAE(Task):
    """Trains through the model's methods, and validates through its forward."""

    def training_step(self, x, batch_idx):
        mean, log_variance = self.model.encode(x)
        z = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).mean()
        return F.mse_loss(self.model.decode(z), x) + min(1.0, self.global_step / 10) * divergence

    def validation_step(self, x, batch_idx):
        self.log("val_loss", F.mse_loss(self.model(x), x))


class Distillation(Plain):
    def __init__(self, dropout):
        super().__init__()
        self.model = nn.Sequential(Block(dropout=dropout), Block(dropout=dropout))
        self.teacher = nn.Sequential(nn.Linear(8, 64), *(Block(64) for _ in range(4)), nn.Linear(64, 8))
        self.teacher.requires_grad_(False)

    def training_step(self, x, batch_idx):
        with torch.no_grad():
            target = self.teacher(x)
        return F.mse_loss(self.model(x), target)


class WGAN(GAN):
    def training_step(self, real, batch_idx):
        generator_optimizer, critic_optimizer = self.optimizers()
        fake = self.generator(torch.randn_like(real))
        loss = self.critic(fake.detach()).mean() - self.critic(real).mean() + self.penalty(real, fake.detach())
        critic_optimizer.zero_grad()
        self.manual_backward(loss)
        critic_optimizer.step()

        generator_optimizer.zero_grad()
        self.manual_backward(-self.critic(fake).mean())
        generator_optimizer.step()

    def penalty(self, real, fake):
        between = torch.lerp(real, fake.to(real.dtype), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()


def t5(dropout, layers=2, encoder_layers=1):
    import transformers

    size = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(**size, num_layers=encoder_layers, num_decoder_layers=layers, dropout_rate=dropout)
    return Task(transformers.T5ForConditionalGeneration(config))


class Demo(LightningTransformer):
    """Lightning's own step and model, at a small size and with no download."""

    def __init__(self, dropout):
        super().__init__(vocab_size=50)
        self.model = Transformer(vocab_size=50, ninp=16, nhid=16, dropout=dropout)

    def prepare_data(self):
        pass

    def on_after_batch_transfer(self, tokens, dataloader_idx):
        return tokens, tokens.roll(1, 1)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))


def _resnet(dropout):
    stages = [nn.Sequential(Residual(4, dropout), Residual(4, dropout)) for _ in range(2)]
    return Task(nn.Sequential(nn.Conv2d(3, 4, 3), *stages, nn.Flatten(), nn.Linear(144, 2), nn.Tanh()))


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
    "flat-cnn": (FlatCNN, IMAGES),
    "vae": (lambda p: VAE(Autoencoder(p)), VECTORS),
    "distillation": (Distillation, VECTORS),
    "t5": (t5, TOKENS),
    "wgan-gp": (WGAN, VECTORS),
    "lightning-transformer": (Demo, TOKENS),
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


def fit_by_default(name, *callbacks, folder=None):
    """With the model summary, sanity check, logger, checkpoints and validation of a Trainer that sets nothing."""
    build, shape = ZOO[name]
    torch.manual_seed(0)
    module = build(0.0)
    runner = L.Trainer(max_epochs=2, accelerator="cpu", callbacks=list(callbacks), default_root_dir=folder)
    runner.fit(module, loader([shape] * 3), loader([shape] * 2))
    return module
