"""When an adapter's files count as changed."""

from rlserve.lora.formats import CONFIG_NAME, WEIGHTS_NAME, file_signature


def test_the_signature_follows_the_weights_and_the_config_only(tmp_path):
    (tmp_path / WEIGHTS_NAME).write_text("1")
    seen = [file_signature(tmp_path)]
    for name, text in [(CONFIG_NAME, "1"), (CONFIG_NAME, "22"), (WEIGHTS_NAME, "22")]:
        (tmp_path / name).write_text(text)
        seen.append(file_signature(tmp_path))
    assert None not in seen and len(set(seen)) == 4
    (tmp_path / "README.md").write_text("notes")
    assert file_signature(tmp_path) == seen[-1]
    assert file_signature(tmp_path, min_age=3600) is None
