"""Prompt files as data sets are published: plain TSV, Parquet, chat messages and wrapped lists."""

import csv
import json
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlserve import prompts as reader
from rlserve.cli import main
from rlserve.errors import ConfigError
from tests.prompt_files import read_prompts

PROMPTS = ["a red fox", '"OPEN" on a café door']
SYSTEM = {"role": "system", "content": "Describe the image."}


def user(content):
    return {"role": "user", "content": content}


def save(path, records):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    else:
        path.write_text(
            json.dumps(records, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, records))
        )
    return path


@pytest.mark.parametrize("file", ["PartiPrompts.tsv", "saved.txt"])
@pytest.mark.parametrize("row", ["{}\tWriting\t", "7\t{}", "{}"])
@pytest.mark.parametrize(
    "prompts",
    [
        ['"OPEN" on a door', "a fox"],
        ['"OPEN"', 'a sign that says "SHUT"'],
        ['"an unclosed quote', "a fox"],
        ['"one" and "two"', '"three"'],
    ],
)
def test_plain_tsv_is_read_as_typed(tmp_path, file, row, prompts):
    (tmp_path / file).write_text("\n".join(map(row.format, ["Prompt", *prompts])))
    assert read_prompts(tmp_path / file) == prompts


def test_two_stray_quotes_do_not_join_rows(tmp_path):
    (tmp_path / "p.tsv").write_text('id\tprompt\n1\t"a fox\n2\ta jay\n3\ta nail of 5"\n')
    assert read_prompts(tmp_path / "p.tsv") == ['"a fox', "a jay", 'a nail of 5"']


# No cell has both tabs and line ends: such a cell can be the very bytes of several plain rows.
@pytest.mark.slow
@given(
    prompts=st.lists((st.text('a ,"\t') | st.text('a,"\n')).map(str.strip).filter(bool), min_size=1),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    columns=st.sampled_from([["prompt"], ["id", "prompt"], ["prompt", "id"]]),
)
def test_a_quoted_tsv_reads_back(tmp_path_factory, prompts, quoting, columns):
    path = tmp_path_factory.getbasetemp() / "quoted.tsv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore", dialect="excel-tab", quoting=quoting)
        writer.writeheader()
        writer.writerows({"id": i, "prompt": prompt} for i, prompt in enumerate(prompts))
    assert read_prompts(path) == prompts


@pytest.mark.parametrize("file", ["p.parquet", "p.jsonl", "p.json"])
@pytest.mark.parametrize(
    "spell",
    [
        str,
        lambda text: [user(text)],
        lambda text: [SYSTEM, user(text)],
        lambda t: [user([{"type": "text", "text": t}])],
    ],
    ids=["text", "user", "system", "parts"],
)
def test_verls_records_are_read(tmp_path, file, spell):
    others = {"data_source": "ocr", "negative_prompt": [user(" ")], "reward_model": {"ground_truth": "OPEN"}}
    path = save(tmp_path / file, [others | {"prompt": spell(prompt)} for prompt in PROMPTS])
    assert read_prompts(path) == PROMPTS
    assert reader.read_rows(path) == [others | {"prompt": prompt} for prompt in PROMPTS]


@pytest.mark.parametrize(
    ("file", "records"),
    [
        ("p.json", {"name": "signs", "prompts": PROMPTS}),
        ("p.json", {"Prompts": [{"text": prompt} for prompt in PROMPTS]}),
        ("p.json", {"prompts": [[user(prompt)] for prompt in PROMPTS]}),
        ("p.jsonl", [{"prompts": [prompt]} for prompt in PROMPTS]),
        ("p.jsonl", [[SYSTEM, user(prompt)] for prompt in PROMPTS]),
        ("p.parquet", [{"prompts": PROMPTS}]),
    ],
)
def test_lists_of_prompts_are_read(tmp_path, file, records):
    assert read_prompts(save(tmp_path / file, records)) == PROMPTS


def test_a_tables_rows_keep_their_other_columns(tmp_path):
    (tmp_path / "p.csv").write_text("id,Caption,\n7, a fox ,\n")
    assert reader.read_rows(tmp_path / "p.csv") == [{"id": 7, "prompt": "a fox"}]


@pytest.mark.parametrize("file", ["p.parquet", "p.jsonl"])
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": [user("a"), {"role": "assistant", "content": "b"}, user("c")]}, "it has user, assistant, user"),
        ({"prompt": [SYSTEM]}, "one user message"),
        ({"prompt": [user(" ")]}, "not empty"),
        ({"prompt": [user("<image>make it red")]}, "1 <image> tags, and the column images has 0"),
        ({"prompt": [user("put <image> on a mat")], "images": ["a.png"]}, "text alone"),
        ({"prompt": [user("<video>make it red")]}, "text alone"),
        ({"prompt": [user([{"type": "image", "image": "a.png"}, {"type": "text", "text": "red"}])]}, "text alone"),
        ({"prompt": str([user("a fox")])}, "chat messages saved as text"),
        ({"caption": ["a fox", "a jay"]}, "must be text"),
        ({"prompts": ["a fox", None]}, "item 2: a prompt must be text"),
        ({"question": "a fox"}, "no field is named prompt.*it has question"),
    ],
)
def test_an_unclear_record_is_refused_with_its_place(tmp_path, file, record, message):
    with pytest.raises(ConfigError, match=f"(row|line) 1.*{message}"):
        read_prompts(save(tmp_path / file, [record]))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("p.parquet", "version https://git-lfs", "can't read .* as Parquet"),
        ("p.json", '{"prompts": []}', "holds no prompts"),
        ("p.json", '{\n "prompts": [\n  "a fox"\n  "a jay"\n ]\n}', "line 4: not JSON"),
        ("p.tsv", "\n", "holds no prompts"),
        ("p.tsv", 'id\tprompt\n1\t"a ""red"" fox"\n2\t"a jay', "line 3: .*Close each quoted cell"),
        ("p.csv", "id,prompt\n1,\"[{'content': 'a fox', 'role': 'user'}]\"", "line 2: .*chat messages saved as text"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, file, text, message):
    (tmp_path / file).write_text(text)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / file)


def test_a_missing_pyarrow_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ConfigError, match=r"needs pyarrow.*rlserve\[parquet\]"):
        read_prompts(tmp_path / "p.parquet")


def test_a_parquet_files_name_is_not_drawn_as_a_prompt(capsys):
    assert main(["generate", "test.parquet", "--url", "none"]) == 1
    assert "--prompts test.parquet" in capsys.readouterr().err
