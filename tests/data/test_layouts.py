import json

import datasets
import pandas
import pytest

from lit_jit import SFTDataModule, SquadDataModule, sample_path
from lit_jit.data.errors import DataError
from tests.helpers import pairs, questions, tiny_tokenizer

PROMPT = "### Instruction:\nAnn saw Bo.\n\n### Input:\nWho?\n\n### Response:\n"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Yo"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Ok"},
]


def stored(data, role="train"):
    data.setup("fit")
    table = data.prepared_data.splits[role].table
    return table.examples(list(range(len(table))))


def texts(rows, tokenizer, kind=SFTDataModule, **options):
    """Each training example as all its text, and the part with loss."""
    items = stored(kind(rows, tokenizer, val_fraction=0, **options))
    return [(tokenizer.decode(item.ids.tolist()), tokenizer.decode(item.ids[item.loss].tolist())) for item in items]


QA = {"question": "Who?", "answers": [{"text": "Bo", "answer_start": 8}]}


@pytest.mark.parametrize(
    "row",
    [
        {"data": [{"title": "t", "paragraphs": [{"context": "Ann saw Bo.", "qas": [QA]}]}]},
        {"context": "Ann saw Bo.", "question": "Who?", "answers": {"text": ["Bo", "Bo."], "answer_start": [8, 8]}},
        {"context": "Ann saw Bo.", "question": "Who?", "answers": json.dumps({"text": ["Bo"]})},
        {"Context": "Ann saw Bo.", "Question": "Who?", "Answer": "Bo"},
        {"instruction": "Ann saw Bo.", "input": "Who?", "output": "Bo"},
        {"prompt": PROMPT, "completion": "Bo"},
    ],
)
def test_layouts(row, tokenizer):
    assert texts([row, row], tokenizer) == [(PROMPT + "Bo<eos>", "Bo<eos>")] * 2


def test_unanswerable_and_answer_not_in_passage(tokenizer):
    rows = [{"context": "c", "question": "q", "answers": answers} for answers in ({"text": []}, [], ["zz"])]
    assert [loss for _, loss in texts(rows, tokenizer, SquadDataModule)] == ["unanswerable<eos>"] * 2 + ["zz<eos>"]


def test_chat_has_loss_on_every_assistant_turn_and_its_marker(tokenizer):
    whole = tokenizer.apply_chat_template(CHAT, tokenize=False).rstrip()
    assert texts([{"messages": CHAT}], tokenizer) == [(whole, "Yo<end>Ok<end>")]
    data = SFTDataModule([{"messages": CHAT[:-1]}], tokenizer)
    asked = tokenizer.apply_chat_template(CHAT[:-1], tokenize=False, add_generation_prompt=True)
    assert next(iter(data.predict_dataloader()))["records"][0]["prompt"] == tokenizer.encode(asked)


def test_chat_template_that_renders_the_last_turn_differently():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role[0] }}:{% if loop.last %}[think]{% endif %}"
        "{{ m.content | trim }}<end>{% endfor %}"
    )
    padded = [turn | {"content": f" {turn['content']} "} for turn in CHAT[1:]]
    assert texts([{"messages": padded}], tokenizer) == [
        ("u:Hi<end>a:Yo<end>u:Bye<end>a:[think]Ok<end>", "Yo<end>Ok<end>")
    ]


@pytest.mark.parametrize("written", ["", "<bos>"])
def test_exactly_one_bos_outside_chats(written):
    tokenizer = tiny_tokenizer(bos=True)
    for row in (
        {"text": written + "a"},
        {"prompt": written + "a", "completion": "b"},
        questions()[0],
    ):
        ((whole, _),) = texts([row], tokenizer, special_tokens=True)
        assert whole.startswith("<bos>") and whole.count("<bos>") == 1
    assert texts([{"text": "abc"}], tokenizer) == [("<bos>abc<eos>", "abc<eos>")]


def test_special_token_is_a_token_in_a_template_and_text_in_a_cell(tokenizer):
    options = {"prompt": "<start>{a}", "completion": "{b}<eos>", "val_fraction": 0}
    rows = [{"a": "x<end>", "b": "<eos>y"}] * 2
    with pytest.warns(UserWarning, match="special_tokens=True") as caught:
        ids = stored(SFTDataModule(rows, tokenizer, **options))[0].ids.tolist()
    assert (
        len(caught) == 1 and [i for i in ids if i < 4] == [2, 0] and tokenizer.decode(ids) == "<start>x<end><eos>y<eos>"
    )
    ids = stored(SFTDataModule(rows, tokenizer, special_tokens=True, **options))[0].ids
    assert [i for i in ids if i < 4] == [2, 3, 0, 0]


def test_templates_only_fill_in_columns():
    data = SFTDataModule([{"My Col": "{b}", "b": 7}], prompt="{{{my col}}}", completion="{b}")
    assert list(data.preview(1)) == [{"prompt": "{{b}}", "completion": "7"}]
    for template in ("{b.__class__}", "{b[0]}", "{b!r}", "{b:>9}", "{}", "{b"):
        with pytest.raises(DataError, match="template"):
            list(SFTDataModule([{"b": "x"}], prompt=template, completion="{b}").preview(1))


def test_generation_sees_the_prompt_ids_of_training():
    tokenizer, rows = tiny_tokenizer(merges=[("Ġ", "b")]), [{"prompt": "a ", "completion": "b"}]
    data = SFTDataModule(rows, tokenizer, val_source=rows)
    (item,), (asked,) = stored(data), stored(data, "val")
    assert item.ids[~item.loss].tolist() == asked.record["prompt"] == tokenizer.encode("a ")


def test_whole_passages_are_held_out(tokenizer):
    data = SquadDataModule(sample_path(), tokenizer)
    train, val = (
        {tokenizer.decode(item.ids.tolist()).partition("### Input")[0] for item in stored(data, role)}
        for role in ("train", "val")
    )
    assert (len(train), len(val), len(train & val)) == (45, 5, 0)
    assert sum(len(split.table) for split in data.prepared_data.splits.values()) == 300
    assert SquadDataModule(questions(), tokenizer, val_fraction=0).val_dataloader() == []


LONG = " ".join(f"Filler number {i}." for i in range(60)) + " The key is amber. " + "More filler. " * 40


def test_training_window_holds_the_answer(tokenizer):
    with pytest.warns(UserWarning, match="Shortened.*window.*1 example"):
        ((whole, loss),) = texts([{"context": LONG, "question": "What?", "answer": "amber"}], tokenizer, seq_length=128)
    assert loss == "amber<eos>" and "key is amber." in whole and whole.startswith("### Instruction:\n")


@pytest.mark.filterwarnings("ignore:(Shortened|Left out)")
def test_gold_answer_does_not_steer_scoring_and_every_question_counts(tokenizer):
    rows = [{"context": LONG, "question": "What is the key?", "answer": a} for a in ("amber", "number 3.", LONG)]
    prompts = [
        item.record["prompt"]
        for item in stored(SquadDataModule(rows[:1], tokenizer, val_source=rows, seq_length=160), "val")
    ]
    assert prompts[0] == prompts[1] == prompts[2] and "key is amber" in tokenizer.decode(prompts[0])


def test_answers_are_never_cut(tokenizer):
    rows = [{"prompt": "abcdefghijkl", "completion": "1234"}, {"prompt": "a", "completion": "x" * 20}]
    with pytest.warns(UserWarning) as caught:
        assert texts(rows, tokenizer, seq_length=8) == [("jkl1234<eos>", "1234<eos>")]
    assert [str(w.message).split()[0] for w in caught] == ["Shortened", "Skipped:"]
    with pytest.raises(DataError, match="nothing to train on.*Raise seq_length"):
        texts(rows[1:], tokenizer, seq_length=8)


@pytest.mark.parametrize("bos", [False, True])
def test_long_text_is_split_with_loss_on_each_token_once(bos):
    with pytest.warns(UserWarning, match="Split"):
        pieces = texts([{"text": "abcdefghijklmnopq"}], tiny_tokenizer(bos), seq_length=6)
    assert "".join(loss for _, loss in pieces) == "abcdefghijklmnopq<eos>"[0 if bos else 1 :]


def test_plain_tokenizer_object():
    class Letters:
        eos_id = 0

        def text_to_ids(self, text):
            return list(text.encode())

    prompt, answer = pairs(questions())[0]
    assert (
        bytes(stored(SquadDataModule(questions(), Letters(), val_fraction=0))[0].ids.tolist())
        == f"{prompt}{answer}\0".encode()
    )


def test_bad_weight(tokenizer):
    with pytest.raises(DataError, match="row 1: the weight is '1,5'"):
        texts([{"text": "a", "w": "1,5"}], tokenizer, weight_column="w")


def test_rows_from_pandas(tokenizer):
    row = {"context": "c", "question": "q", "answers": {"text": ["Bo", "Bo."], "answer_start": [0, 0]}}
    rows = datasets.Dataset.from_list([row]).to_pandas().to_dict("records")
    assert texts(rows, tokenizer)[0][1] == "Bo<eos>"
    for missing in (pandas.NA, pandas.NaT, float("nan")):
        with pytest.raises(DataError, match="is null"):
            texts([{"prompt": "a", "completion": missing}], tokenizer)


@pytest.mark.parametrize("seed", range(4))
def test_one_large_group_does_not_upset_the_share_held_out(seed, tokenizer):
    rows = [{"context": "same" if n < 80 else f"c{n}", "question": f"q{n}", "answer": "a"} for n in range(100)]
    assert len(stored(SquadDataModule(rows, tokenizer, seed=seed), "val")) == 10
