import csv
import datetime
import gzip
import io
import json
import os

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest

from lit_jit import SFTDataModule, SquadDataModule
from lit_jit.data.errors import MAX_EXAMPLE_CHARS, DataError
from lit_jit.data.prepare.tokenizing import code_digest
from tests.seeded import given, st

ROWS = [
    {"prompt": 'Café, "quoted"; {braces}\tand\nlines', "completion": "007"},
    *({"prompt": f"n{i}", "completion": text} for i, text in enumerate(["308", "1.50", "NA", "null", "2016-02-07"])),
]
FORMATS = ["csv", "tsv", "json", "jsonl", "xlsx", "parquet", "csv.gz", "jsonl.gz"]


def read(source, **options):
    return list(SFTDataModule(source, **options).preview(1000))


def as_csv(rows, header=("prompt", "completion"), extra=(), **dialect):
    text = io.StringIO()
    lines = [header, *(row.values() for row in rows)]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([*line, *extra] for line in lines)
    return text.getvalue()


def write(path, rows):
    kind = path.name.split(".")[1]
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for line in [list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(line)
        book.save(path)
    elif kind == "parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        if kind in ("csv", "tsv"):
            text = as_csv(rows, delimiter="," if kind == "csv" else "\t", quoting=csv.QUOTE_ALL)
        else:
            text = (
                json.dumps(rows, indent=1)
                if kind == "json"
                else "\n".join(json.dumps(r, ensure_ascii=False) for r in rows)
            )
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.mark.parametrize("kind", FORMATS)
def test_text_stays_text(kind, tmp_path):
    folder = tmp_path / "é [1] *"
    folder.mkdir()
    assert read(write(folder / f"my data.{kind}", ROWS)) == ROWS


@pytest.mark.filterwarnings("ignore:.*(empty|special token)")
@pytest.mark.parametrize("kind", FORMATS)
@given(st.data())
def test_any_unicode_reads_back(kind, tmp_path, data):
    banned = {"xlsx": ["Cs", "Cc", "Cn"]}.get(kind, ["Cs"])
    cell = st.text(st.characters(exclude_categories=banned, exclude_characters="\0" if "sv" in kind else ""))
    rows = data.draw(
        st.lists(
            st.fixed_dictionaries({"prompt": cell.map("p".__add__), "completion": cell.map("c".__add__)}),
            min_size=1,
            max_size=4,
        )
    )
    rows = [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]
    assert read(write(tmp_path / f"a.{kind}", rows)) == rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
@given(st.floats(0, 1), st.integers(0, 40), st.binary(max_size=8), st.booleans())
def test_damage_is_never_a_traceback(kind, tmp_path, where, cut, noise, truncate):
    path = write(tmp_path / f"a.{kind}", ROWS)
    content = path.read_bytes()
    at = int(where * len(content))
    path.write_bytes(content[:at] + (b"" if truncate else noise + content[at + cut :]))
    try:
        assert all(set(example) == {"prompt", "completion"} for example in read(path))
    except DataError as error:
        assert path.name in str(error)


CLEAN = as_csv(ROWS)
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "excel crlf": as_csv(ROWS, lineterminator="\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": "sep=;\n" + as_csv(ROWS, delimiter=";"),
    "tabs": as_csv(ROWS, delimiter="\t"),
    "trailing separator": as_csv(ROWS, extra=[""]),
    "title": 'My "export", 2024\n\n' + CLEAN,
    "title with stray quote": '"Best" answers\n' + CLEAN,
    "empty rows": CLEAN.replace("n1,", ",\n\nn1,") + ",\n",
    "header case": as_csv(ROWS, header=(" Prompt", "COMPLETION ")),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(form, tmp_path):
    (tmp_path / "a.csv").write_bytes(SAVED[form] if isinstance(SAVED[form], bytes) else SAVED[form].encode())
    assert read(tmp_path / "a.csv") == ROWS


def test_code_pages(tmp_path):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode("cp1252"))
    with pytest.warns(UserWarning, match="cp1252, which gives 'Café'.*encoding="):
        assert read(tmp_path / "a.csv") == ROWS
    (tmp_path / "a.csv").write_bytes("prompt,completion\n«\xa0café\xa0»,b".encode("cp1252"))
    with pytest.warns(UserWarning, match="cp1252"):
        assert read(tmp_path / "a.csv")[0]["prompt"] == "«\xa0café\xa0»"
    (tmp_path / "a.csv").write_bytes("prompt,completion\nžluť,a".encode("cp1250"))
    assert read(tmp_path / "a.csv", encoding="cp1250")[0]["prompt"] == "žluť"
    with pytest.raises(DataError, match="line 2: the text is not valid utf-8"):
        read(tmp_path / "a.csv", encoding="utf-8")


def test_notice_shows_what_became_of_utf8_beside_other_bytes(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"prompt,completion\n\xe9,b\n" + "Café,b\n".encode())
    with pytest.warns(UserWarning, match="read as cp1252, which gives 'CafÃ©'"):
        assert len(read(tmp_path / "a.csv")) == 2


def test_tsv_whose_quotes_are_plain_text(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Stop" he said\t5" nail\n')
    assert read(tmp_path / "a.tsv") == [{"prompt": '"Stop" he said', "completion": '5" nail'}]


def test_json_numbers_stay_as_typed(tmp_path):
    (tmp_path / "a.json").write_text(
        '{"rows": [{"prompt": 1.50, "completion": 308}, {"prompt": 1e3, "completion": "x"}]}'
    )
    assert read(tmp_path / "a.json") == [{"prompt": "1.50", "completion": "308"}, {"prompt": "1e3", "completion": "x"}]


def test_sheet_cells_read_as_shown(tmp_path):
    cells = [(7, "000", "007"), (1.5, "0.00", "1.50"), (308, "General", "308"), (0.256, "0.0%", "25.6%")]
    cells += [(1234.5, "#,##0.00", "1,234.50"), (datetime.date(2016, 2, 7), "yyyy-mm-dd", "2016-02-07")]
    book = openpyxl.Workbook()
    sheet = book.create_sheet("data")
    sheet.append(["A title"])
    sheet.append(["Prompt", "Completion"])
    for value, number_format, _ in cells:
        sheet.append(["merged", value])
        sheet.cell(sheet.max_row, 2).number_format = number_format
    sheet.merge_cells("A3:A8")
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == [{"prompt": "merged", "completion": shown} for *_, shown in cells]
    sheet["B4"] = "=1+1"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(DataError, match="B4: a formula"):
        read(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", r"a.csv, row 3: 3 cell\(s\).*quotes"),
        ("a.csv", "prompt,completion\na\n", "row 2: 1 cell"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "row 2: broken quoting"),
        ("a.tsv", 'prompt\tcompletion\na\t"b c', "row 2: broken quoting"),
        ("a.csv", "prompt,Prompt,completion\na,b,c\n", "two columns"),
        ("a.csv", "prompt,completion\n", "empty"),
        ("a.csv", "", "empty"),
        ("a.csv", "ask,reply\na,b\n", "'ask', 'reply'.*--prompt"),
        ("a.csv", b"prompt,completion\n\x81\x8d,b\n", "neither Unicode nor cp1252.*encoding="),
        ("a.csv", b"PK\x03\x04\0\0", "not text.*true ending"),
        (
            "a.jsonl",
            '{"prompt": "a", "completion": "b"}\n{"prompt": "a"}',
            "line 2: the column 'completion' is missing",
        ),
        ("a.jsonl", '{"prompt": "a", "completion": "b"}\n{"prompt": "a", ', "line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "completion": null}', "'completion' is null"),
        ("a.jsonl", '{"prompt": "a", "completion": ["b"]}', "holds a list"),
        ("a.jsonl", '{"prompt": "a", "completion": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b", "completion": "c"}', "appears twice"),
        ("a.json", '[{"prompt": "a", "completion": "b"},', "cut short"),
        pytest.param("a.json", "[" * 100_000, "nested deeper", id="deep array"),
        pytest.param("a.json", '{"text": "a", "b":' + "[" * 99 + "]" * 99 + "}", "nested deeper", id="deep field"),
        pytest.param("a.csv", "text\n" + "x" * (MAX_EXAMPLE_CHARS + 1), "larger than the limit", id="huge cell"),
        pytest.param(
            "a.json", '{"text": "' + "x" * (MAX_EXAMPLE_CHARS + 1) + '"}', "larger than the limit", id="huge field"
        ),
        ("a.jsonl", '{"question": "q", "answers": [{"text": "Paris"}]}', "no known layout"),
        ("a.tsv", 'prompt\tcompletion\n"a"\t"b"\n"c"\t"He said "hi" there"\n', "row 3: broken quoting"),
        ("a.docx", "x", "unknown format"),
    ],
)
def test_what_is_wrong_or_ambiguous_gets_a_message(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(DataError, match=message):
        read(tmp_path / name)


def test_missing_sources():
    with pytest.raises(FileNotFoundError, match="nowhere.csv does not exist"):
        read("nowhere.csv")
    with pytest.raises(DataError, match="hub.*local file.*--data sample"):
        list(SquadDataModule().preview(1))


def test_folders_and_objects(tmp_path, tokenizer):
    table = datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=table, validation=table.select([0, 1]))
    splits.save_to_disk(tmp_path / "saved")
    (tmp_path / "hub/data").mkdir(parents=True)
    write(tmp_path / "hub/data/train-00000-of-00001.parquet", ROWS)
    write(tmp_path / "hub/data/validation-00000-of-00001.parquet", ROWS[:2])
    for source in (splits, tmp_path / "saved", tmp_path / "hub"):
        data = SFTDataModule(source, tokenizer)
        assert list(data.preview(99)) == ROWS
        assert sum(batch["examples"] for batch in data.val_dataloader()) == 2
    assert read(table) == read(ROWS) == ROWS


def test_edited_file_and_damaged_cache_are_never_served(tmp_path, tokenizer):
    def first_tokens():
        return next(iter(SFTDataModule(path, tokenizer, val_fraction=0).train_dataloader()))["input_ids"][
            0, :2
        ].tolist()

    path = write(tmp_path / "a.csv", [{"prompt": "a", "completion": "b"}])
    assert first_tokens() == tokenizer.encode("ab")
    times = path.stat()
    write(path, [{"prompt": "a", "completion": "c"}])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert first_tokens() == tokenizer.encode("ac")
    newest = max((datasets.config.HF_DATASETS_CACHE / "lit_jit").glob("*/train.arrow"), key=os.path.getmtime)
    made = newest.stat().st_mtime_ns
    assert first_tokens() == tokenizer.encode("ac") and newest.stat().st_mtime_ns == made
    newest.write_bytes(b"x")
    assert first_tokens() == tokenizer.encode("ac")


def test_only_a_change_of_behaviour_makes_a_new_token_cache(tmp_path):
    def digest(code):
        (tmp_path / "a.py").write_text(code)
        return code_digest(tmp_path)

    plain = digest("def f():\n    return 'a'\n")
    assert digest('"""Module."""\n\n# Why.\ndef f():\n    """What."""\n    return ("a")  # How.\n') == plain
    assert digest("def f():\n    return 'b'\n") != plain
