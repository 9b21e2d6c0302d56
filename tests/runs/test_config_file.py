import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from burnish.config.yaml_file import read_yaml
from burnish.errors import InputError
from burnish.runs.config_file import as_yaml, read_config

LOOKALIKES = ["no", "y", "1e3", "1.5e3", "010", "09", "0o17", "12:30", "2024-01-02", "null", "1.5", "", "~", "=", "<<"]
NUMBERS = [1e-5, 3e-4, 1e22, -0.5, 0, -7, True, None]
SCALARS = st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text("01e.-_aé😀 :#?\t\n'\"\\")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(SCALARS, max_size=5))
@example(LOOKALIKES + NUMBERS + ["a long path/" * 30])
def test_settings_come_back_whichever_library_writes_or_reads_them(tmp_path_factory, values):
    path, config = tmp_path_factory.getbasetemp() / "config.yaml", {"z": {"values": values}, "a": {}}
    path.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    assert repr(read_config(path)) == repr(config)
    path.write_text(as_yaml(config), encoding="utf-8")
    assert repr(read_config(path)) == repr(yaml.safe_load(path.read_text(encoding="utf-8"))) == repr(config)


def test_it_serves_as_a_settings_file(tmp_path):
    config = {"train": {"lr": 1e-5}, "names": ["no", "1e3", "010"]}
    (tmp_path / "config.yaml").write_text(as_yaml(config), encoding="utf-8")
    assert (tmp_path / "config.yaml").read_text().startswith("train:\n  lr: 1.0e-05\n")
    assert read_yaml(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("text", ["", "a: [1", "- a"])
def test_a_damaged_file_is_named(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match="Restore it from a copy"):
        read_config(tmp_path / "config.yaml")
