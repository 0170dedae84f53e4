import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlserve.config import ServeConfig, parse, read_yaml
from rlserve.errors import ConfigError
from rlserve.prompts import read_rows
from tests.prompt_files import read_prompts

PROMPTS = ["a red fox", 'café, "OPEN"; at night']
FILES = {
    "plain.txt": 'a red fox\n\n  café, "OPEN"; at night  \n',
    "excel.txt": 'id\tPrompt\n1\ta red fox\n2\t"café, ""OPEN""; at night"\n',
    "records.jsonl": '{"id": 1, "prompt": "a red fox"}\n\n{"caption": "café, \\"OPEN\\"; at night"}',
    "records.txt": '{"prompt": "a red fox"}\n{"prompt": "café, \\"OPEN\\"; at night"}\n',
    "list.json": '[\n "a red fox",\n {"text": "café, \\"OPEN\\"; at night"}\n]',
    "commas.csv": 'id,prompt\n1, a red fox\n,\n2,"café, ""OPEN""; at night"\n',
    "SEMICOLONS.CSV": 'sep=;\nid;text;prompt\n1;x;a red fox\n2;y;"café, ""OPEN""; at night"\n',
    "title.csv": 'Prompts,,\n\nid,prompt,\n1,a red fox,\nid,prompt,\n2,"café, ""OPEN""; at night"\n',
    "one-column.csv": 'prompt\n"a red fox"\ncafé, "OPEN"; at night\n',
}
SAVED = pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)


@SAVED
@pytest.mark.parametrize("file", FILES)
def test_every_way_of_saving_gives_the_same_prompts(tmp_path, file, encoding, newline):
    (tmp_path / file).write_text(FILES[file], encoding, newline=newline)
    assert read_prompts(tmp_path / file) == PROMPTS


@SAVED
def test_every_way_of_saving_gives_the_same_settings(tmp_path, encoding, newline):
    (tmp_path / "serve.yaml").write_text("# Café\n\nmodel: org/model\n\nreplicas: 2 \n", encoding, newline=newline)
    assert parse(ServeConfig, read_yaml(tmp_path / "serve.yaml")) == ServeConfig(model="org/model", replicas=2)


def test_a_quoted_prompt_may_span_lines(tmp_path):
    (tmp_path / "p.csv").write_text('prompt,id\n"two\nlines",1\n')
    assert read_prompts(tmp_path / "p.csv") == ["two\nlines"]


@pytest.mark.parametrize(
    ("file", "data", "message"),
    [
        ("p.txt", b"\n \n", "holds no prompts"),
        ("p.txt", b"caf\xe9", "isn't UTF-8"),
        ("p.xlsx", b"PK\3\4\0\0", "isn't a text file"),
        ("p.jsonl", b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not JSON"),
        ("p.jsonl", b'{"prompt": "a"}\n\n{"query": "b"}', "line 3: no field is named prompt.*it has query"),
        ("p.jsonl", b'{"prompt": null}', "line 1: a prompt must be text"),
        ("p.csv", b"a fox,1\na jay,2", "no column is named prompt"),
        ("p.csv", b"id,prompt\n1,a fox\n2,a jay, blue", "line 3: the header has 2 columns and this row 3"),
        ("p.csv", b'id,prompt\n1,"a fox\n2,a jay', "line 2: .*Close each quoted cell"),
        ("p.csv", b"id,prompt\n1,a fox\nTotal,", "line 3: the prompt cell is empty"),
    ],
)
def test_an_unclear_file_is_refused_with_the_cause(tmp_path, file, data, message):
    (tmp_path / file).write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / file)


def column_of(folder, cells, name="n", **options):
    (folder / "p.csv").write_text(f"{name},prompt\n" + "".join(f"{cell},7\n" for cell in cells))
    rows = read_rows(folder / "p.csv", **options)
    assert {row["prompt"] for row in rows} == {"7"}
    return [row[name] for row in rows]


def test_a_column_of_numbers_gives_numbers(tmp_path, caplog):
    cells = ["3", "-0.25", "", "0", "2.0", "1e-05", "9007199254740992", "4 "]
    assert repr(column_of(tmp_path, cells)) == repr([3, -0.25, None, 0, 2.0, 1e-5, 2**53, 4])
    assert column_of(tmp_path, cells, numbers=False) == column_of(tmp_path, cells, "Text") == cells
    assert column_of(tmp_path, ["", ""]) == ["", ""] and column_of(tmp_path, ["1", "many"]) == ["1", "many"]
    assert not caplog.text


@pytest.mark.parametrize(
    "cell",
    [
        "007",
        "3.50",
        "1e5",
        "+1",
        "-0",
        ".5",
        "nan",
        "inf",
        "1e999",
        "9007199254740993",
        pytest.param("9" * 5000, id="long"),
    ],
)
def test_a_column_that_would_lose_something_stays_text_and_says_why(tmp_path, caplog, cell):
    assert column_of(tmp_path, ["1", cell, ""]) == ["1", cell, ""]
    assert f"the column n stays text, since {cell[:40]} " in caplog.text


def test_only_tables_are_converted(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "n": "3"}')
    assert read_rows(tmp_path / "p.jsonl") == [{"prompt": "a", "n": "3"}]


@given(
    st.lists(
        st.text("0123456789.e-+_٣", max_size=4) | st.floats().map(str) | st.integers().map(str), min_size=1, max_size=3
    )
)
def test_every_cell_can_be_printed_again(tmp_path_factory, cells):
    values = column_of(tmp_path_factory.getbasetemp(), cells)
    assert ["" if value is None else str(value) for value in values] == cells
    assert len({isinstance(value, str) for value in values}) == 1
