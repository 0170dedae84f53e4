import pytest

from rlserve.config import ServeConfig, parse, read_yaml
from rlserve.errors import ConfigError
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
