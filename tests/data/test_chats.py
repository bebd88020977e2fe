import copy
import datetime
import itertools
import json
import random
import re

import datasets
import pytest
from transformers.utils import chat_template_utils

from lit_jit import DataError, SFTDataModule, SquadDataModule
from lit_jit.data.encoding.vocabulary import Vocabulary
from tests.data.templates import FAMILIES, SPECIALS, chat_tokenizer
from tests.data.test_layouts import LONG, stored, texts
from tests.helpers import CHAT_TEMPLATE, full, questions, tiny_tokenizer

# Older releases of transformers give a template the reasoning only under the name that the data has.
FILLS_REASONING = hasattr(chat_template_utils, "_REASONING_FIELDS")
TOOLS = [{"type": "function", "function": {"name": "lamp", "description": "Switch a lamp."}}]
WORD = re.compile(r"[AU]\d+x")  # the assistant's, and everyone else's


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def call(arguments, name="lamp"):
    return {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}


def random_chat(rng, family):
    """A row, and the words that must carry loss."""
    numbers = itertools.count()
    trained = set()

    def words(letter, is_trained=False):
        chosen = [f"{letter}{next(numbers)}x" for _ in range(rng.randint(1, 3))]
        trained.update(chosen if is_trained else [])
        return rng.choice(["", "", " ", "\n"]) + " ".join(chosen) + rng.choice(["", "", " ", "\n"])

    def content(letter, is_trained=False):
        if family.parts and rng.random() < 0.4:
            return [{"type": "text", "text": words(letter, is_trained)} for _ in range(2)]
        return words(letter, is_trained)

    def reply(calls, keeps_thought):
        weight = rng.choice([None, None, 1, 0]) if not keeps_thought else None
        is_trained = weight != 0
        turn = assistant(None) | ({} if weight is None else {"weight": weight})
        if not calls or rng.random() < 0.5:
            turn["content"] = content("A", is_trained and (not calls or family.writes_text_with_calls))
        if rng.random() < 0.4:
            thought = words("A", is_trained and keeps_thought)
            if family.reasoning == "since" and turn["content"] and rng.random() < 0.5:
                turn["content"] = f"<think>\n{thought}\n</think>\n\n{turn['content']}"
            else:
                name = rng.choice(["reasoning_content", "thinking"])
                turn |= dict.fromkeys([name] if FILLS_REASONING else ["reasoning_content", "thinking"], thought)
        for _ in range(calls):
            arguments = {"what": words("A", is_trained).strip(), "n": 1.5, "on": True}
            turn.setdefault("tool_calls", []).append(call(rng.choice([arguments, json.dumps(arguments)])))
        return turn

    turns = [{"role": "system", "content": words("U")}] if rng.random() < 0.4 else []
    exchanges = rng.randint(1, 3)
    for number in range(1, exchanges + 1):
        turns.append(user(content("U")))
        since = number == exchanges and family.reasoning == "since"
        for _ in range(rng.randint(0, 2) if family.arguments else 0):
            turns += [reply(rng.randint(1, 2), since), {"role": "tool", "tool_call_id": "c1", "content": words("U")}]
        is_last = number == exchanges
        calls = int(is_last and bool(family.arguments) and rng.random() < 0.3)
        turns.append(reply(calls, is_last and family.reasoning != "none"))

    return {"messages": turns} | ({"tools": TOOLS} if family.arguments and rng.random() < 0.5 else {}), trained


def served_ids(row, tokenizer, family):
    """The rule, written plainly."""
    turns = copy.deepcopy(row["messages"])
    for turn in turns:
        if family.arguments == "string" and turn["content"] is None:
            turn["content"] = ""
        for function in (made["function"] for made in turn.get("tool_calls", [])):
            arguments = function["arguments"]
            if family.arguments == "mapping" and isinstance(arguments, str):
                function["arguments"] = json.loads(arguments)
            elif family.arguments == "string" and not isinstance(arguments, str):
                function["arguments"] = json.dumps(arguments)
    ids = tokenizer.apply_chat_template(turns, tools=row.get("tools"))["input_ids"]
    markers = tokenizer.convert_tokens_to_ids(list(family.final_markers))
    if not markers:
        return [*ids, tokenizer.eos_token_id]
    return ids[: max(place for place, token in enumerate(ids) if token in markers) + 1]


@pytest.mark.filterwarnings("ignore:The chat template drops")
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", full("no offsets")])
@pytest.mark.parametrize("name", FAMILIES)
def test_ids_are_the_templates_and_loss_is_on_the_assistants_words(name, kind, tmp_path, monkeypatch):
    family = FAMILIES[name]
    tokenizer = chat_tokenizer(name, sentencepiece=kind != "bytes")
    if kind == "no offsets":
        monkeypatch.setattr(Vocabulary, "has_offsets", False)
    rng = random.Random(f"{name} {kind}")
    chats = [chat for chat in (random_chat(rng, family) for _ in range(25)) if chat[1]]
    (tmp_path / "chats.jsonl").write_text("\n".join(json.dumps(row) for row, _ in chats))
    items = stored(SFTDataModule(tmp_path / "chats.jsonl", tokenizer, val_fraction=0))
    for (row, trained), item in zip(chats, items, strict=True):
        assert item.ids.tolist() == served_ids(row, tokenizer, family)
        with_loss, without = (tokenizer.decode(item.ids[mask].tolist()) for mask in (item.loss, ~item.loss))
        assert set(WORD.findall(with_loss)) == trained and trained.isdisjoint(WORD.findall(without))
        assert not re.search("<user>|<result>|<bot>|bot:|model:|Date|Switch", with_loss)
        assert item.loss[-1] == (row["messages"][-1].get("weight") != 0)


EXCHANGE = [user("On."), assistant(None, tool_calls=[call('{"on": true}')]), {"role": "tool", "content": "ok"}]


@pytest.mark.filterwarnings("ignore:The chat template drops the tools")
@pytest.mark.parametrize(
    ("name", "expected", "stops"),
    [
        ("qwen", '<tool_call>lamp {"on": true}</tool_call><end><think>\n\n</think>\n\nLit.<end>', ["<end>"]),
        ("llama", '[lamp: {"on": true}]<end>Lit.<end>', ["<end>"]),
        ("mistral", '<calls>[{"name": "lamp", "arguments": {"on": true}}]<eos>Lit.<eos>', ["<eos>"]),
        ("deepseek", '<calls>lamp\n{"on": true}<call><eos>Lit.<eos>', ["<eos>"]),
        ("glm", "<think></think><tool_call>lamp on=true</tool_call><think></think>\nLit.<eos>", ["<eos>"]),
        ("gpt-oss", ' to=lamp<body>{"on": true}<call> final<body>Lit.<done>', ["<call>", "<done>"]),
    ],
)
def test_loss_on_a_call_and_the_reply(name, expected, stops):
    tokenizer = chat_tokenizer(name)
    row = {"messages": [*EXCHANGE, assistant("Lit.")], "tools": TOOLS}
    ((whole, loss),) = texts([row], tokenizer)
    assert loss == expected and ("Switch a lamp." in whole) == (name != "deepseek")
    data = SFTDataModule([row], tokenizer, val_fraction=0)
    data.setup("fit")
    assert tokenizer.convert_ids_to_tokens(data.prepared_data.splits["train"].table.stats.stops) == stops


def test_arguments_keep_their_types_in_every_source(tmp_path):
    arguments = [{"n": 7, "x": 1.5, "code": "007"}, {"other": [1, 2]}]
    rows = [{"messages": [user("?"), assistant(None, tool_calls=[call(given)])]} for given in arguments]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source in (rows, tmp_path / "rows.jsonl", datasets.Dataset.from_list(rows)):
        found = [loss for _, loss in texts(source, chat_tokenizer("llama"))]
        found = [json.loads(text.removeprefix("[lamp: ").removesuffix("]<end>")) for text in found]
        assert json.dumps(found, sort_keys=True) == json.dumps(arguments, sort_keys=True)  # older `datasets` sorts keys


PLAIN = "<start>system\nS<end>\n<start>user\nQ<end>\n<start>assistant\nA<end>"
TURNS = [{"role": "system", "content": "S"}, user("Q"), assistant("A")]


@pytest.mark.parametrize(
    "row",
    [
        {"conversations": [{"from": f, "value": v} for f, v in (("system", "S"), ("human", "Q"), ("gpt", "A"))]},
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": TURNS[:2], "completion": TURNS[2:]},
        {"prompt": TURNS[:2], "completion": "A"},
        {"messages": [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]},
        {"messages": json.dumps(TURNS)},
        {"prompt": json.dumps(TURNS[:2]), "completion": json.dumps(TURNS[2:])},
    ],
)
def test_spellings_of_a_chat(row, tokenizer):
    assert texts([row], tokenizer) == [(PLAIN, "A<end>")]


def test_sharegpt_calls_and_the_prompts_turns():
    turns = [("human", "On."), ("function_call", '{"name": "lamp", "arguments": {"n": 1}}'), ("observation", "ok")]
    row = {"conversations": [{"from": f, "value": v} for f, v in turns + [("gpt", "Lit.")]], "tools": '[{"name": "a"}]'}
    ((whole, loss),) = texts([row], chat_tokenizer("llama"))
    assert loss == '[lamp: {"n": 1}]<end>Lit.<end>' and '{"type": "function", "function": {"name": "a"}}' in whole
    pair = {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]}
    assert texts([pair], chat_tokenizer("llama"))[0][1] == "d<end>"


def test_turn_weights(tokenizer):
    turns = [user("?"), assistant("a", weight=0), user("?"), assistant("b", weight=0.5), user("?"), assistant("c")]
    rows = [{"messages": turns}, {"messages": turns[:2]}]
    with pytest.warns(UserWarning, match="Skipped: no assistant turn"):
        (batch,) = SFTDataModule(rows, tokenizer, val_fraction=0).train_dataloader()
    assert tokenizer.decode(batch["targets"]) == "b<end>c<end>" and batch["weights"].tolist() == [0.5, 0.5, 1, 1]


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_spelled_special_tokens_stay_text_everywhere_in_a_chat(sentencepiece):
    tokenizer = chat_tokenizer("llama", sentencepiece)
    parts = [{"type": "text", "text": text} for text in ("a <e", "nd> b")]
    turns = [
        user(parts),
        assistant(None, tool_calls=[call('{"<eos>": "\\u003cuser>"}')]),
        user("?"),
        assistant("x<end>y"),
    ]
    with pytest.warns(UserWarning, match="spells a special token"):
        (item,) = stored(SFTDataModule([{"messages": turns}], tokenizer, val_fraction=0))
    assert [SPECIALS[token] for token in item.ids if token < len(SPECIALS)] == [
        "<bos>",
        *["<start>", "<body>", "<end>"] * 4,
    ]
    turns[:2] = [user("a <end> b"), assistant(None, tool_calls=[call({"<eos>": "<user>"})])]
    assert tokenizer.decode(item.ids.tolist()) == tokenizer.apply_chat_template(turns, tokenize=False)
    assert tokenizer.decode(item.ids[item.loss].tolist()) == '[lamp: {"<eos>": "<user>"}]<end>x<end>y<end>'


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("mistral", {"messages": TURNS}, "drops the content of a turn with the role 'system'"),
        ("gemma", {"messages": [user("?"), assistant("a", reasoning_content="b")]}, "drops the reasoning. Use"),
        ("deepseek", {"messages": [user("?"), assistant("<think>b</think>a")]}, "drops the reasoning. Use"),
        ("qwen", {"messages": [user("?"), assistant("a", reasoning_content="b")] * 2}, "reasoning of an earlier turn"),
        ("gemma", {"messages": TURNS, "tools": TOOLS}, "drops the tools"),
        ("gemma", {"messages": [user("?"), assistant("a", tool_calls=[call({})])]}, "drops the tool calls"),
        ("qwen", {"messages": [user("?"), {"role": "bing", "content": "a"}, *TURNS[1:]]}, "role 'bing' carry no loss"),
        ("qwen", {"messages": [user("?"), assistant("", tool_calls=[call({"a": None})])]}, "null argument"),
        ("qwen", {"messages": [*TURNS, user("More?")]}, "after the last assistant turn"),
        ("qwen", {"messages": [user("?"), assistant("a", loss_weight=0)]}, "turn field 'loss_weight'.*'weight': 0"),
    ],
)
def test_what_a_template_drops_is_a_warning(name, row, message):
    with pytest.warns(UserWarning, match=message) as caught:
        texts([row], chat_tokenizer(name))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (assistant([{"type": "image_url", "image_url": {}}]), "type 'image_url', and only text"),
        (assistant(None, tool_calls=[call("{broken")]), "arguments as an object, and they are not JSON"),
        (assistant(None, tool_calls=[{"arguments": {}}]), "has no name"),
        (assistant("a", weight="high"), "the weight is 'high'"),
        (assistant(None), "'content' is null"),
    ],
)
def test_faulty_turns(turn, message):
    with pytest.raises(DataError, match=f"row 1.*{message}"):
        texts([{"messages": [user("?"), turn]}], chat_tokenizer("llama"))


@pytest.mark.parametrize(("name", "kept"), [("gemma", "a0<end>a1<end>"), ("glm", "a0<think></think>\na1<eos>")])
def test_long_chat_keeps_its_early_turns(name, kept):
    turns = [turn for n in range(9) for turn in (user(f"q{n}"), assistant(f"a{n}"))]
    with pytest.warns(UserWarning, match="later turns were left out"):
        ((whole, loss),) = texts([{"messages": turns}], chat_tokenizer(name), seq_length=50)
    assert "q0" in whole and loss.endswith(kept) and loss.count("a") == 2


def test_the_clock_shows_the_runs_date_and_a_fixed_date_stays():
    tokenizer = chat_tokenizer("llama")
    data = SFTDataModule([{"messages": TURNS}], tokenizer, val_fraction=0)
    assert datetime.date.today().strftime("%d %b %Y") in tokenizer.decode(stored(data)[0].ids.tolist())
    data._date = datetime.date(2001, 2, 3)
    assert "03 Feb 2001" in tokenizer.decode(stored(data)[0].ids.tolist())
    tokenizer.chat_template = "{{ date_string or '1 May 2020' }}" + CHAT_TEMPLATE
    assert texts([{"messages": TURNS}], tokenizer)[0][0].startswith("1 May 2020")


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"instruction": "Q", "input": "I", "output": "A"}, [user("Q\n\nI")]),
        ({"instruction": "Q", "response": "A", "context": ""}, [user("Q")]),
        ({"context": "A b", "question": "Q", "answer": "A"}, [user("A b\n\nQ")]),
        ({"prompt": "Q", "completion": "A"}, [user("Q")]),
        (
            {"system": "S", "history": [["h", "i"]], "instruction": "Q", "output": "A"},
            [TURNS[0], user("h"), assistant("i"), user("Q")],
        ),
    ],
)
def test_flat_layouts_through_a_borrowed_template(row, asked, tmp_path):
    donor, base = tiny_tokenizer(), tiny_tokenizer()
    base.chat_template = None
    donor.save_pretrained(tmp_path / "donor")
    expected = donor.apply_chat_template([*asked, assistant("A")], tokenize=False).rstrip()
    for tokenizer, given in ((donor, True), (base, tmp_path / "donor"), (base, "donor/chat_template.jinja")):
        assert texts([row], tokenizer, chat_template=given) == [(expected, "A<end>")]
    assert base.chat_template is None
    data = SFTDataModule([row], base, chat_template="donor")
    prompt = donor.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert next(iter(data.predict_dataloader()))["records"][0]["prompt"] == prompt
    with pytest.raises(DataError, match="no chat template.*chat_template="):
        texts([row], base, chat_template=True)


def test_long_passage_in_a_chat_keeps_a_window_and_its_header():
    row = {"context": LONG, "question": "What?", "answer": "amber"}
    tokenizer = chat_tokenizer("qwen")
    data = SquadDataModule([row], tokenizer, val_source=questions(1), chat_template=True, seq_length=128)
    with pytest.warns(UserWarning, match="window"):
        (item,) = stored(data)
    assert re.fullmatch(r"(?s)<start>user:.*key is amber.*What\?<end>.*amber<end>", tokenizer.decode(item.ids.tolist()))
    # Scoring supplies the empty thought, so that the prediction is the answer alone.
    assert tokenizer.decode(stored(data, "val")[0].record["prompt"]).endswith("bot:<think>\n\n</think>\n\n")
