"""Nothing is dropped, joined or misread without a word."""

import json
import logging
import warnings

import datasets
import openpyxl
import pytest

from lit_jit import DataError, SFTDataModule
from tests.data.templates import SPECIALS, chat_tokenizer
from tests.data.test_chats import TURNS
from tests.data.test_layouts import stored, texts
from tests.data.test_readers import read
from tests.helpers import tiny_tokenizer, trainer

PAIR = {"prompt": "a", "completion": "b"}


def pairs(count, **more):
    return [{"prompt": f"p{n}", "completion": f"c{n}"} | more for n in range(count)]


@pytest.fixture
def told(tokenizer, caplog):
    """Prepares the data, and returns its warnings and its other lines."""

    def prepare(source, runner=None, **options):
        data = SFTDataModule(source, tokenizer, **{"val_fraction": 0, "chat_template": False} | options)
        data.trainer = runner
        caplog.clear()
        with caplog.at_level(logging.INFO), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            data.setup("fit")
        return [str(warning.message) for warning in caught], caplog.text

    return prepare


@pytest.mark.parametrize(
    ("row", "named", "advice"),
    [
        ({"instruction": "i", "text": "t", "response": "r"}, "'instruction', 'response'", "--completion"),
        ({"messages": TURNS, "response": "r"}, "'response'", "a turn of the chat"),
        ({"messages": TURNS, "label": False}, "'label'", "weight_column"),
    ],
)
def test_unused_columns_that_may_matter_are_one_warning(row, named, advice, told):
    (warning,), _ = told([row])
    assert warning.startswith("Not used") and named in warning and advice in warning


def test_other_unused_columns_are_one_line(told):
    rows = pairs(3, category="x", id="7", prompt_id="1", notes="", w=2)
    for _ in ("built", "cached"):
        found, lines = told(rows, weight_column="w")
        assert (
            not found and lines.count("Not used") == 1 and "Not used: the columns 'category', 'prompt_id'.\n" in lines
        )


def test_further_layouts(tokenizer):
    heading = "### Instruction:\n{}\n\n### Response:\n".format
    rows = [
        {"system": "S", "history": [["h", "i"]], "instruction": "Q", "input": "", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A", "category": "x"},
        {"instruction": "Q", "context": "", "response": "A"},
        {"messages": TURNS[1:]},
    ]
    expected = [
        (f"S\n\n{heading('h')}i\n\n{heading('Q')}A<eos>", "A<eos>"),
        (heading("Q\n\n### Input:\nC") + "A<eos>", "A<eos>"),
        (heading("Q") + "A<eos>", "A<eos>"),
        ("<start>user\nQ<end>\n<start>assistant\nA<end>", "A<end>"),
    ]
    columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
    for source in (rows, datasets.Dataset.from_dict(columns)):
        assert texts(source, tokenizer, chat_template=False) == expected
    with pytest.raises(DataError, match="row 2: 'completion' is null"):
        texts([PAIR, {"prompt": "a", "completion": None, "text": "t"}], tokenizer)


def test_tokenized_rows(tmp_path):
    rows = [
        {"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]},
        {"input_ids": [9, 10, 11, 12, 0], "labels": [9, 10, -100, 12, 0], "attention_mask": [1, 1, 1, 1, 0]},
    ]
    (tmp_path / "ids.jsonl").write_text("\n".join(map(json.dumps, rows)))
    items = stored(SFTDataModule("ids.jsonl", tiny_tokenizer(bos=True), val_fraction=0))
    assert [item.ids.tolist() for item in items] == [[5, 6, 7, 8], [9, 10, 11, 12]]
    assert [item.ids[item.loss].tolist() for item in items] == [[7, 8], [10, 12]]
    for labels, message in (([6, 7, -100], "Do not shift"), ([5], "1 entries for 3"), ([5, 6.5, 7], "whole numbers")):
        with pytest.raises(DataError, match=message):
            texts([{"input_ids": [5, 6, 7], "labels": labels}], tiny_tokenizer())


def test_flat_data_on_a_chat_model_is_mentioned(told):
    (warning,), _ = told([{"instruction": "i", "output": "o"}], chat_template=None)
    assert "'### Instruction:" in warning and "chat_template=True" in warning
    found, lines = told([PAIR], chat_template=None)
    assert not found and "chat_template=True" in lines


def test_cells_never_join_into_a_special_token(tokenizer):
    rows = [{"a": "x<e", "b": "os>", "c": "y <"}]
    (item,) = stored(SFTDataModule(rows, tokenizer, prompt="<start>{a}{b}", completion="{c}", val_fraction=0))
    assert [token for token in item.ids if token < 4] == [2, 0]
    assert tokenizer.decode(item.ids.tolist()) == "<start>x<eos>y <<eos>"


@pytest.mark.parametrize("completion", ["ab", " ab", "\nab", "a<user>b"])
@pytest.mark.filterwarnings("ignore:A cell spells")
def test_completion_gains_no_space_under_sentencepiece(completion):
    tokenizer = chat_tokenizer("qwen", sentencepiece=True)
    (item,) = stored(SFTDataModule([{"prompt": "Q\n", "completion": completion}], tokenizer, val_fraction=0))
    assert tokenizer.decode(item.ids[1:].tolist()) == f"Q\n{completion}<eos>"
    assert [token for token in item.ids if token < len(SPECIALS)] == [1, 0]


def test_formatted_text_gets_one_end_token(tokenizer):
    assert texts([{"text": "<start>a<eos>\n"}], tokenizer, special_tokens=True) == [("<start>a<eos>", "a<eos>")]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ([{"prompt": "A: ", "completion": "b"}], {}, "ends in a space, which moves the token boundary"),
        ([{"context": "c", "question": "q", "answer": "x > 5"}], {}, "scored as SQuAD, which drops punctuation"),
        (pairs(9), {"val_source": pairs(2) + [PAIR]}, "2 of 3 validation examples also occur"),
        ([{"prompt": str(n % 2), "completion": str(n)} for n in range(40)], {"val_fraction": 0.1}, "20 of 40 examples"),
        (pairs(200), {"seq_length": 64, "micro_batch_size": 8}, "only 3 step(s)"),
        (pairs(9), {"val_source": [PAIR], "val_fraction": 0.3}, "val_fraction has no effect"),
        ([{"text": "a"}], {"chat_template": True}, "chat_template has no effect"),
    ],
)
def test_warnings(source, options, message, told):
    (warning,), _ = told(source, **options)
    assert message in warning


def test_ordinary_data_gives_no_warning(told):
    assert told(pairs(200), seq_length=16, micro_batch_size=2, val_fraction=0.1)[0] == []


def test_clipping_that_would_undo_weights(told):
    rows = [{"prompt": f"{n}" * 40, "completion": "c", "w": 1 + 9 * (n % 2)} for n in range(10)]
    options = {"weight_column": "w", "seq_length": 64}
    (warning,), _ = told(rows, trainer(gradient_clip_val=1.0), **options)
    assert "from 1 to 10" in warning and "gradient_clip_val" in warning
    assert told(rows, trainer(), **options)[0] == []
    assert told(rows, trainer(gradient_clip_val=1.0), **options | {"seq_length": 512})[0] == []


def test_folder_line_and_named_splits(tmp_path, told, tokenizer):
    for name in ("train/blood_test.csv", "train/more.txt", "dev.csv", "test_sft-00000-of-00001.csv"):
        (tmp_path / "d" / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / "d" / name).write_text(f"prompt,completion\nq,{name}\n")
    (tmp_path / "d/train/README.txt").write_text("About this data.\n\nprompt,completion\nare,its columns\n")
    (tmp_path / "d/photo.png").write_bytes(b"")
    assert (
        "d: dev.csv (validation); test_sft-00000-of-00001.csv (test, not used here); "
        "train/blood_test.csv, train/more.txt (train); photo.png, train/README.txt (skipped).\n"
    ) in told("d")[1]
    assert texts("d", tokenizer, split="test_sft")[0][1] == "test_sft-00000-of-00001.csv<eos>"
    with pytest.raises(DataError, match="split is 'tarin', but d has only dev, test_sft, train"):
        texts("d", tokenizer, split="tarin")


def test_a_subfolder_of_named_splits_is_only_a_container(tmp_path, told):
    (tmp_path / "d/training_data").mkdir(parents=True)
    for name in ("train", "val"):
        (tmp_path / f"d/training_data/{name}.jsonl").write_text(json.dumps(PAIR | {"prompt": name}))
    assert "train.jsonl (train); training_data/val.jsonl (validation)" in told("d")[1]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TURNS, "tools": "none", "functions": ["search"]},
        {"messages": [TURNS[1], TURNS[2] | {"from": "agent7", "blob": b"x"}]},
        {"instruction": "Q", "output": "A", "history": "[2021] edited"},
    ],
)
@pytest.mark.filterwarnings("ignore:Not used")
def test_other_content_under_a_known_name_is_only_unused(row, tokenizer):
    assert texts([row], tokenizer, chat_template=True)[0][1] == "A<end>"


def test_rows_with_answers_are_asked_as_they_were_trained(tokenizer):
    row = {"instruction": "Q", "context": "C", "prompt": "P", "output": "A"}
    (batch,) = SFTDataModule([row], tokenizer).predict_dataloader()
    assert tokenizer.decode(batch["records"][0]["prompt"]) == "### Instruction:\nQ\n\n### Response:\n"


def test_splits_of_a_data_set(tokenizer):
    names = ("train_sft", "test_sft", "train_gen", "test_gen")
    source = datasets.DatasetDict({name: datasets.Dataset.from_list([PAIR | {"completion": name}]) for name in names})
    with pytest.raises(DataError, match="several train splits.*split=train_sft"):
        texts(source, tokenizer)
    data = SFTDataModule(source, tokenizer, split="train_gen", val_split="test_sft")
    found = [tokenizer.decode(stored(data, role)[0].ids.tolist()) for role in ("train", "val")]
    assert found == ["atrain_gen<eos>", "atest_sft<eos>"]
    assert [tokenizer.decode(batch["targets"]) for batch in data.test_dataloader()] == ["test_sft<eos>"]


def test_the_hubs_advice_is_kept(monkeypatch):
    def refuse(*arguments, **options):
        raise ValueError(f"Config name is missing.\nPlease pick one: {[f'name{n}' for n in range(60)]}\nOr log in.")

    monkeypatch.setattr(datasets, "load_dataset", refuse)
    with pytest.raises(DataError, match="name59.*Or log in"):
        read("owner/name")


def test_a_cell_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer,kind\nq1,a1,image\nq2,a2,text\nq3,a3,audio\n")
    with pytest.raises(DataError, match="the columns are 'question', 'answer', 'kind', which is no known layout"):
        read("a.csv")
    (tmp_path / "b.csv").write_text("review\ngood\ntext\nbad\n")
    with pytest.raises(DataError, match="the columns are 'review'"):
        read("b.csv")
    for title in ("Exported,today\n\nn,", "Exported,today\nid,", "Export,2024\nn,", "Conversation,Support\nid,"):
        (tmp_path / "c.csv").write_text(f"{title}text\n1,one\n")
        assert read("c.csv") == [{"prompt": "", "completion": "one"}]


def test_stray_quotes_and_a_titled_wrapper(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\nq1\t"Tis so\nq2\ta2\nq3\tsize 5"\nq4\ta4\n')
    with pytest.warns(UserWarning, match="each look like a whole row.*a.tsv, row 2"):
        read("a.tsv")
    (tmp_path / "a.json").write_text(json.dumps({"text": "A title", "data": pairs(2)}))
    assert read("a.json") == pairs(2)


def test_workbook_formats_and_a_merged_column(tmp_path):
    book = openpyxl.Workbook()
    for line in (["prompt", "completion"], ["a", 0.125], ["b", 3], ["c", 0.5], ["d", 5]):
        book.active.append(line)
    for cell, number_format in (("B2", "0.0 %"), ("B3", "[$€-2] 0.00"), ("B4", "0%"), ("B5", '0"%"')):
        book.active[cell].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(UserWarning, match="is not applied") as caught:
        assert [row["completion"] for row in read("a.xlsx")] == ["0.125", "3", "50%", "5%"]
    assert ["cell B2" in str(caught[0].message), "cell B3" in str(caught[1].message), len(caught)] == [True, True, 2]
    book.active.merged_cells.ranges.add(openpyxl.worksheet.cell_range.CellRange("D1:D1048576"))
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(DataError, match="D1:D1048576 reach far beyond the data"):
        read("b.xlsx")
