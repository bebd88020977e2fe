"""Fifteen small models of different kinds, each as an ordinary LightningModule with a batch of random data."""

from collections.abc import Callable

import lightning as L
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Batch = dict[str, Tensor]


class Task(L.LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.optimizer_options: dict[str, bool] = {}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        loss = self.loss(batch)
        self.log("loss", loss, batch_size=1)
        return loss

    def loss(self, batch: Batch) -> Tensor:
        return self.model(**batch).loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-4, **self.optimizer_options)


class Classification(Task):
    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch["inputs"]).flatten(0, -2), batch["labels"].flatten())


class Regression(Task):
    def loss(self, batch: Batch) -> Tensor:
        return F.mse_loss(self.model(batch["inputs"]), batch["labels"])


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mlp() -> tuple[Task, Batch]:
    blocks = [Residual(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(6)]
    model = nn.Sequential(nn.Linear(32, 64), *blocks, nn.Linear(64, 10))
    return Classification(model), {"inputs": torch.randn(64, 32), "labels": torch.randint(10, (64,))}


def gpt2() -> tuple[Task, Batch]:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=8192, n_embd=128, n_layer=4, n_head=4, n_positions=128, bos_token_id=0, eos_token_id=0
    )
    ids = torch.randint(8192, (8, 128))
    return Task(GPT2LMHeadModel(config)), {"input_ids": ids, "labels": ids}


def bert() -> tuple[Task, Batch]:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=384, num_hidden_layers=6, num_attention_heads=6, intermediate_size=1536)
    batch = {"input_ids": torch.randint(30000, (4, 128)), "labels": torch.randint(2, (4,))}
    return Task(BertForSequenceClassification(config)), batch


def _images(count: int, size: int) -> Batch:
    return {"pixel_values": torch.randn(count, 3, size, size), "labels": torch.randint(10, (count,))}


def vit() -> tuple[Task, Batch]:
    from transformers import ViTConfig, ViTForImageClassification

    size = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3, "intermediate_size": 768}
    config = ViTConfig(**size, image_size=32, patch_size=4, num_labels=10)
    return Task(ViTForImageClassification(config)), _images(16, 32)


def resnet() -> tuple[Task, Batch]:
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10)
    return Task(ResNetForImageClassification(config)), _images(8, 128)


def mobilenet() -> tuple[Task, Batch]:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    return Task(MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10))), _images(8, 128)


class UNet(nn.Module):
    def __init__(self, channels: int = 32) -> None:
        super().__init__()

        def half() -> list[nn.Module]:
            return [nn.GroupNorm(8, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)]

        self.stem = nn.Conv2d(3, channels, 3, padding=1)
        self.blocks = nn.ModuleList(Residual(*half(), *half()) for _ in range(4))
        self.head = nn.Conv2d(channels, 3, 3, padding=1)

    def forward(self, images: Tensor) -> Tensor:
        skip = self.blocks[0](self.stem(images))
        low = self.blocks[2](self.blocks[1](F.avg_pool2d(skip, 2)))
        return self.head(self.blocks[3](skip + F.interpolate(low, scale_factor=2)))


def unet() -> tuple[Task, Batch]:
    return Regression(UNet()), {"inputs": torch.randn(8, 3, 64, 64), "labels": torch.randn(8, 3, 64, 64)}


class Recurrent(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True, dropout=0.2)
        self.head = nn.Linear(width, words)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(ids))[0])


def lstm() -> tuple[Task, Batch]:
    batch = {"inputs": torch.randint(5000, (16, 35)), "labels": torch.randint(5000, (16, 35))}
    return Classification(Recurrent(5000, 200)), batch


class Recommender(nn.Module):
    """A table for each field, their pairwise products, and an MLP."""

    def __init__(self, fields: int, rows: int, width: int) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        features = fields * (fields + width)
        self.top = nn.Sequential(nn.Linear(features, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.stack([table(ids[:, field]) for field, table in enumerate(self.tables)], 1)
        return self.top(torch.cat([vectors.flatten(1), (vectors @ vectors.mT).flatten(1)], 1))


def recommender() -> tuple[Task, Batch]:
    batch = {"inputs": torch.randint(10000, (512, 12)), "labels": torch.randint(2, (512,))}
    return Classification(Recommender(12, 10000, 16)), batch


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        gates = self.gate(nodes)
        messages = (gates[edges[0]] + gates[edges[1]]).sigmoid() * self.value(nodes)[edges[0]]
        return nodes + self.norm(torch.zeros_like(nodes).index_add(0, edges[1], messages)).relu()


class GraphNetwork(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MessagePassing(width) for _ in range(4))
        self.head = nn.Linear(width, 10)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return self.head(nodes)


class NodeClassification(Task):
    def loss(self, batch: Batch) -> Tensor:
        return F.cross_entropy(self.model(batch["nodes"], batch["edges"]), batch["labels"])


def gnn() -> tuple[Task, Batch]:
    batch = {"nodes": torch.randn(2000, 64), "edges": torch.randint(2000, (2, 16000))}
    return NodeClassification(GraphNetwork(64)), batch | {"labels": torch.randint(10, (2000,))}


def convnext() -> tuple[Task, Batch]:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    config = ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2], num_labels=10)
    return Task(ConvNextForImageClassification(config)), _images(16, 64)


def t5() -> tuple[Task, Batch]:
    from transformers import T5Config, T5ForConditionalGeneration

    size = {"d_model": 128, "d_kv": 32, "d_ff": 512, "num_layers": 3, "num_heads": 4}
    config = T5Config(**size, vocab_size=4096, decoder_start_token_id=0)
    batch = {"input_ids": torch.randint(4096, (8, 96)), "labels": torch.randint(4096, (8, 32))}
    return Task(T5ForConditionalGeneration(config)), batch


class GatedConvolution(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.wide = nn.Conv1d(channels, 2 * channels, 3, padding=dilation, dilation=dilation)
        self.mix = nn.Conv1d(channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = self.wide(x).chunk(2, 1)
        return x + self.mix(values.tanh() * gates.sigmoid())


def wavenet() -> tuple[Task, Batch]:
    layers = [GatedConvolution(32, 2 ** (number % 3)) for number in range(6)]
    model = nn.Sequential(nn.Conv1d(1, 32, 1), *layers, nn.Conv1d(32, 1, 1))
    return Regression(model), {"inputs": torch.randn(8, 1, 2048), "labels": torch.randn(8, 1, 2048)}


class Transposed(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.mT).mT


def mixer() -> tuple[Task, Batch]:
    def layers(width: int) -> list[nn.Module]:
        return [nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * width, width)]

    def block() -> nn.Module:
        across = Residual(nn.LayerNorm(128), Transposed(*layers(64)))
        return nn.Sequential(across, Residual(nn.LayerNorm(128), *layers(128)))

    model = nn.Sequential(nn.Linear(48, 128), *(block() for _ in range(4)), nn.Flatten(), nn.Linear(64 * 128, 10))
    return Classification(model), {"inputs": torch.randn(32, 64, 48), "labels": torch.randint(10, (32,))}


def vgg() -> tuple[Task, Batch]:
    def stage(inputs: int, outputs: int) -> nn.Module:
        first = [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU()]
        return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    stages = [stage(3, 16), stage(16, 32), stage(32, 64)]
    model = nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.25), nn.Linear(1024, 10))
    return Classification(model), {"inputs": torch.randn(64, 3, 32, 32), "labels": torch.randint(10, (64,))}


_FIRST_TEN = (mlp, gpt2, bert, vit, resnet, mobilenet, unet, lstm, recommender, gnn)
MODELS: dict[str, Callable[[], tuple[Task, Batch]]] = {
    build.__name__: build for build in (*_FIRST_TEN, convnext, t5, wavenet, mixer, vgg)
}
