import json
from collections import Counter

import datasets
import pytest

import lit_jit
from lit_jit import CausalLM, DataError, Mix, SFTDataModule
from tests.helpers import assert_same_state, own_loss, tiny_model, trainer
from tests.train.jobs import finish, job, start, weights

FLAT = [{"prompt": f"say {'x' * (n % 9)}:", "completion": f"a{n}"} for n in range(60)]
CHATS = [
    {"messages": [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"b{n}"}]} for n in range(20)
]


def answers(batches, tokenizer):
    found = Counter()
    for batch in batches:
        ids = batch["targets"][batch["target_entries"]]
        found.update(tokenizer.decode(ids[batch["target_examples"] == n][:-1]) for n in range(batch["examples"]))
    return found


def epochs(source, tokenizer, count, **options):
    loader = SFTDataModule(source, tokenizer, val_fraction=0, seq_length=64, **options).train_dataloader()
    for epoch in range(count):
        loader.sampler.set_epoch(epoch)
        batches = list(loader)
        assert len(batches) == len(loader) and all(batch["examples"] for batch in batches)
        yield answers(batches, tokenizer)


@pytest.mark.parametrize("packing", ["shared", "packed", "padded"])
def test_shares_hold_in_each_epoch_and_no_example_is_left_out(tokenizer, packing):
    everything = {f"a{n}" for n in range(60)} | {f"b{n}" for n in range(20)}
    (once,) = epochs(Mix([FLAT, CHATS]), tokenizer, 1, packing=packing)
    assert once == Counter(everything)
    seen = Counter()
    for epoch in epochs(Mix([(FLAT, 1), (CHATS, 3)]), tokenizer, 3, packing=packing):
        assert Counter(text[0] for text in epoch.elements()) == {"a": 20, "b": 60}
        seen += epoch
    assert seen == {text: 1 if text[0] == "a" else 9 for text in everything}


def test_a_share_that_leaves_examples_out_for_good_is_a_warning(tokenizer):
    with pytest.warns(UserWarning, match="only 32 of source_1's 60 examples"):
        assert len(sum(epochs(Mix([(FLAT, 1), (CHATS, 19)]), tokenizer, 10), Counter())) == 32 + 20


def test_each_validation_source_has_its_own_loss(tokenizer):
    named = {"few": FLAT[:3], "more": datasets.Dataset.from_list(FLAT[3:30])}
    module = CausalLM(tiny_model(), tokenizer)
    (scores,) = trainer().validate(module, SFTDataModule(CHATS, val_source=named, eval_examples=9), verbose=False)
    texts = [(row["prompt"], row["completion"]) for row in FLAT]
    parts = {"val_loss/few": texts[:3], "val_loss/more": texts[3:12], "val_loss": texts[:12]}
    expected = {name: own_loss(module.model, tokenizer, part).item() for name, part in parts.items()}
    assert scores == pytest.approx(expected | {"val_examples": 12}, rel=1e-5)


def test_a_mix_resumes_in_a_later_epoch_and_refuses_other_shares(tmp_path):
    options = {"rows": Mix([(FLAT, 1), (CHATS, 3)]), "datamodule": SFTDataModule, "max_epochs": -1}
    options |= {"optim": lit_jit.optim.pytorch_adam_with_flat_lr(1e-2), "data": {"micro_batch_size": 3}}
    straight = job(tmp_path / "straight", max_steps=9, **options)
    for steps in (6, 9):
        resumed = job(tmp_path / "resumed", max_steps=steps, resume=True, **options)
    assert_same_state(weights(resumed), weights(straight), 0)
    summary = json.loads((resumed / "summary.json").read_text())
    assert summary["examples"] > 128 and {"val_loss/source_1", "val_loss/source_2"} < summary["after"].keys()
    with pytest.raises(DataError, match=r"mix was \[1.0, 3.0\]"):
        job(resumed, max_steps=12, resume=True, **options | {"rows": Mix([(FLAT, 1), (CHATS, 1)])})


@pytest.mark.full
def test_a_rank_may_miss_a_validation_source(tmp_path):
    options = {"rows": FLAT, "datamodule": SFTDataModule, "max_epochs": 0}
    options |= {"data": {"val_source": {"one": FLAT[:1], "chats": CHATS}}}
    finish(start(tmp_path / "ranks", devices=2, **options))
    folders = (tmp_path / "ranks", job(tmp_path / "alone", **options))
    ranks, alone = (json.loads((folder / "summary.json").read_text())["before"] for folder in folders)
    assert ranks == pytest.approx(alone) and alone["examples"] == 21


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([("a", 1), "b"], "2 sources but 1 share"),
        ([("a", 1), ("b", 0)], "share of the mix is 0"),
        ([("a", "3")], "share of the mix is '3'"),
        ("a.jsonl", "takes a list"),
        ([FLAT, datasets.Dataset.from_list(FLAT).to_iterable_dataset()], "interleave_datasets"),
    ],
)
def test_a_wrong_mix_is_explained(tokenizer, sources, message):
    with pytest.raises(DataError, match=message):
        SFTDataModule(Mix(sources), tokenizer).setup("fit")
