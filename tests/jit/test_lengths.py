import pytest
import torch

from lit_jit.jit.measure.sizes import varying_length
from tests.helpers import assert_same_state, trainer
from tests.jit.zoo import CHEAP, ZOO, Task, cheap


def mask(width, *lengths):
    return (torch.arange(width) < torch.tensor(lengths)[:, None]).long()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (mask(40, 40, 3), 40),
        (mask(40, 40, 3).flip(1).bool(), 40),
        (mask(48, 33, 3), 48),
        (mask(48, 32, 3), None),
        (mask(40, 40, 40, 3), None),
        (mask(128, 128, 3), None),
        (mask(40, 40), None),
        (mask(40, 40, 3)[:, None], None),
        (torch.ones(0, 4), None),
        ([[1, 0]], None),
    ],
)
def test_only_padding_to_the_longest_row_foretells_other_lengths(value, expected):
    assert varying_length({"attention_mask": value}) == expected
    assert varying_length([value]) is None


class Masked(Task):
    def training_step(self, batch, batch_idx):
        return self.model(**batch, labels=batch["input_ids"]).loss


def fit(kind, widths, slack, *callbacks):
    torch.manual_seed(0)
    module = Masked(ZOO[kind][0](0.0).model)
    batches = [{"input_ids": torch.randint(50, (3, n)), "attention_mask": mask(n, n - slack, 4, 5)} for n in widths]
    trainer(callbacks=list(callbacks)).fit(module, torch.utils.data.DataLoader(batches, batch_size=None))
    assert not any("_dynamo_weak_dynamic_indices" in vars(t) for batch in batches for t in batch.values())
    return module


@pytest.mark.parametrize(
    ("kind", "widths", "slack", "options", "graphs"),
    [
        ("llama", (23, 29, 21), 0, {}, 1),
        ("bert", (16, 29, 21), 0, {}, 1),  # 16 is also the hidden size, which cannot vary
        ("bert", (23, 29, 21), 0, {"verify": True}, 1),
        ("bert", (23, 29, 21), 16, {}, 2),
        ("bert", (23, 29, 21), 0, {"torch_kwargs": CHEAP | {"dynamic": False}}, 3),
    ],
)
def test_padded_batches_compile_once(kind, widths, slack, options, graphs):
    transform = cheap(on_error="raise", **options)
    assert_same_state(fit(kind, widths, slack, transform), fit(kind, widths, slack))
    assert (transform.report.graphs, transform.report.fallbacks) == (graphs, 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="on torch 2.11 an input of a whole model keeps a mark")
def test_the_users_tensors_keep_no_mark():
    transform = cheap("", on_error="raise")
    fit("bert", (23, 29), 0, transform)
    assert transform.report.graphs > 0 and transform.report.recompiles == 0
