import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate, random_split

from lit_jit import JitConfig, JitTransform
from tests.helpers import full
from tests.jit.feeding.seen import BATCHED, fit


def random_loader(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    columns = [
        torch.randn(60, 3).masked_fill(torch.rand(60, 3) < 0.1, torch.nan),
        torch.randint(9, (60,)),
        torch.rand(60) < 0.5,
        torch.randn(120, 2, 3, dtype=torch.float64)[::2],
        torch.randn(4, 60).bfloat16().T,
        torch.randn(60, 1).expand(60, 5),
    ]
    dataset = TensorDataset(*rng.sample(columns, rng.randint(1, 4)))
    for _ in range(seed % 3):
        rows = rng.choices(range(len(dataset)), k=50)
        subsets = [Subset(dataset, kind(rows)) for kind in (list, np.array, torch.tensor)]
        dataset = rng.choice([*subsets, Subset(dataset, range(5, len(dataset))), random_split(dataset, [0.9, 0.1])[0]])
    return DataLoader(dataset, rng.randint(1, 6), shuffle=rng.random() < 0.8, drop_last=rng.random() < 0.5)


def bits(module):
    batches = [batch for stage in module.seen.values() for batch in stage]
    described = [[(t.dtype, t.shape, t.stride(), t.flatten().view(torch.uint8).tolist()) for t in b] for b in batches]
    return [type(batch) for batch in batches], described, module.random_state.tolist()


@pytest.mark.parametrize("seed", [*range(3), *map(full, range(3, 30))])
def test_the_batches_are_the_same_bit_for_bit(seed):
    expected, module = (fit(plan, random_loader(seed), random_loader(seed + 100)) for plan in (None, BATCHED))
    assert module.report.plan == BATCHED
    assert bits(module) == bits(expected)


def test_the_search_uses_it_and_no_longer_asks_for_single_rows(monkeypatch):
    asked = []
    row = TensorDataset.__getitem__
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda dataset, i: asked.append(i) or row(dataset, i))
    loader = DataLoader(TensorDataset(torch.arange(400)), 4)
    module = fit(JitTransform(JitConfig(use_torch=False), tune=True), loader, max_epochs=1)
    assert "batched fetch" in module.report.plan
    assert torch.equal(torch.cat([batch[0] for batch in module.seen["training"]]), torch.arange(400))
    assert len(asked) <= 20


class Lazy:
    def __len__(self):
        return 40

    def __iter__(self):
        return (int(torch.randint(40, ())) for _ in range(40))


@pytest.mark.parametrize("persistent_workers", [False, full(True)])
@pytest.mark.parametrize("is_lazy", [True, full(False)])
def test_the_sampler_is_read_as_far_ahead_as_the_users_workers_read_it(is_lazy, persistent_workers):
    def run(plan):
        order = {"sampler": Lazy()} if is_lazy else {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        loader = DataLoader(TensorDataset(ROWS), 4, num_workers=1, persistent_workers=persistent_workers, **order)
        return fit(plan, loader, hooks={"on_train_batch_end": lambda *_: torch.rand(1)})

    module = run(BATCHED)
    assert module.report.plan == BATCHED
    assert bits(module) == bits(run(None))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return (2 * self.tensors[0][index],)


class Reversed(Subset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)

    def __getitems__(self, indices):
        return [self[index] for index in indices]


ROWS = torch.arange(40.0)


@pytest.mark.parametrize(
    ("loader", "reason"),
    [
        (DataLoader(Doubled(ROWS), 4), "no plain TensorDataset"),
        (DataLoader(Reversed(TensorDataset(ROWS), range(40)), 4), "no plain TensorDataset"),
        (DataLoader(TensorDataset(ROWS), 4, collate_fn=lambda rows: default_collate(rows[::-1])), "collate_fn"),
        (DataLoader(TensorDataset(ROWS[:, None]), None), "no batch_size"),
    ],
)
def test_what_could_differ_is_left_alone(loader, reason):
    module = fit(BATCHED, loader)
    assert reason in module.report.not_tried["batched fetch"]
    assert bits(module) == bits(fit(None, loader))


def test_a_change_in_mid_epoch_and_negative_rows_come_as_they_would():
    def change(module, *args):
        dataset = module.trainer.train_dataloader.dataset.dataset
        dataset.tensors = (dataset.tensors[0] + 100,)

    expected, module = (
        fit(plan, DataLoader(Subset(TensorDataset(ROWS), [*range(30), -1]), 2), hooks={"on_train_batch_end": change})
        for plan in (None, BATCHED)
    )
    assert bits(module) == bits(expected)
