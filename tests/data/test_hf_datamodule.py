import datasets
import pytest
import torch

from lit_jit import HFDatasetDataModule
from lit_jit.data.hf_datamodule import deal
from tests.seeded import given, st

COLUMNS = {
    "input_ids": [[5, 6, 7], [8]],
    "labels": [[5, 6, 7], [8]],
    "loss_mask": [[1, 1, 1], [1]],
    "y": [0.5, 1],
    "s": ["a", "b"],
}


def test_padding():
    data = HFDatasetDataModule.from_dict(COLUMNS, "train", pad_token_id=9, pad_seq_len_divisible=4)
    (batch,) = data.train_dataloader()
    assert {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()} == {
        "input_ids": [[5, 6, 7, 9], [8, 9, 9, 9]],
        "labels": [[5, 6, 7, -100], [8, -100, -100, -100]],
        "loss_mask": [[1, 1, 1, 0], [1, 0, 0, 0]],
        "y": [0.5, 1.0],
        "s": ["a", "b"],
    }


def test_long_row_is_kept_with_one_warning():
    data = HFDatasetDataModule.from_dict(COLUMNS, "train", seq_length=2, collate_fn=lambda rows: rows[0]["input_ids"])
    with pytest.warns(UserWarning, match="3 tokens.*seq_length=2") as caught:
        assert list(data.train_dataloader()) == list(data.train_dataloader()) == [[5, 6, 7]]
    assert len(caught) == 1


def test_sources_splits_and_map(tmp_path):
    table = datasets.Dataset.from_dict({"n": list(range(10))})
    splits = datasets.DatasetDict(train=table, validation=table)
    splits.save_to_disk(tmp_path / "saved")
    for name in splits:
        table.to_parquet(tmp_path / f"hub/data/{name}-00000-of-00001.parquet")
    for source in (splits, tmp_path / "saved", str(tmp_path / "hub")):
        data = HFDatasetDataModule(source, split=["train[:3]", "validation[80%:]"])
        data.map(lambda row: {"n": -row["n"]}, split_names="validation")
        assert (list(data.train["n"]), list(data.val["n"]), data.test) == ([0, 1, 2], [-8, -9], None)
    table.to_json(tmp_path / "a [1].jsonl")
    assert len(HFDatasetDataModule(tmp_path / "a [1].jsonl", "train[:4]").train) == 4
    with pytest.raises(ValueError, match="'extra' is none of.*train_aliases"):
        HFDatasetDataModule(datasets.DatasetDict(extra=table))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        HFDatasetDataModule("nowhere.json")


@given(st.integers(3, 40), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_ranks_get_as_many_batches_and_no_row_twice(count, size, ranks, shuffle):
    dealt = [deal(0, count=count, batch_size=size, rank=rank, ranks=ranks, shuffle=shuffle) for rank in range(ranks)]
    assert len({len(batches) for batches in dealt}) == 1 and all(batch for batches in dealt for batch in batches)
    assert sorted(row for batches in dealt for batch in batches for row in batch) == list(range(count))
