"""Finding a user's code, again and again in one process, as a notebook does."""

import sys

from rlserve import user_code


def test_an_edit_to_a_file_that_the_named_one_imports_reaches_the_next_job(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_code, "_imported", {})
    (tmp_path / "mine.py").write_text("from its_neighbour import VALUE\nVALUES = [VALUE]\n")
    found = []
    for value in ("1", "1", "22"):
        (tmp_path / "its_neighbour.py").write_text(f"VALUE = {value}\n")
        user_code.forget_files()
        found.append(user_code.find(f"{tmp_path}/mine.py:VALUES"))
    assert found == [[1], [1], [22]] and found[0] is found[1]
