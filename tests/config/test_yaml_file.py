import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from burnish.config.yaml_file import list_from, read_yaml
from burnish.errors import InputError

TEXT = "model: café\ntrain:\n  lr: 3e-4  # peak\n  betas: [0.9, .95]\n"
VALUES = {"model": "café", "train": {"lr": 0.0003, "betas": [0.9, 0.95]}}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


def read(folder, text, encoding="utf-8"):
    (folder / "a.yaml").write_bytes(text.encode(encoding))
    return read_yaml(folder / "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_any_usual_encoding(tmp_path, encoding):
    assert read(tmp_path, TEXT, encoding) == VALUES


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\t"),
        TEXT.replace(": ", ":\t"),
        TEXT.replace("\n  ", "\n\xa0\xa0"),
        f"---\n{TEXT}---\n",
        f"```yaml\n{TEXT}```\n",
    ],
)
def test_as_people_save_it(tmp_path, text):
    assert read(tmp_path, text) == VALUES


@pytest.mark.parametrize(
    "spelling, value",
    [
        ("1E3", 1000.0),
        ("010", 10),
        ("10_000", 10000),
        ("no", "no"),
        ("2024_01", "2024_01"),
        ("=", "="),
        ("12:30", "12:30"),
        ("2024-01-02", "2024-01-02"),
    ],
)
def test_scalars_mean_what_they_look_like(tmp_path, spelling, value):
    found = read(tmp_path, f"a: {spelling}")["a"]
    assert (found, type(found)) == (value, type(value))


def test_an_empty_file_and_a_merge(tmp_path):
    assert read(tmp_path, "# nothing\n") == {}
    assert read(tmp_path, "a: &a {x: 1, y: 2}\nb:\n  <<: *a\n  y: 3")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    "text, message",
    [
        ("a: 1\nb: 2\na: 3", 'line 3: found duplicate key "a"'),
        ("a:\n  b: 1\n\tc: 2", "line 3: YAML is indented with spaces"),
        ('a: "C:\\Users\\me"', "single quotes"),
        ("%YAML 1.3\n---\na: 1", "not a YAML file"),
        ("a: !!bool x", "not a YAML file"),
        ("a:1", "space after the colon"),
        ("a: 1\n---\nb: 2", "several YAML documents"),
        ("a: !!python/name:os.getcwd", "line 1: could not determine a constructor"),
        ("a: &a [*a]", "inside its own anchor"),
        (LAUGHS, "over the limit of 20,000 values"),
        ("a: " + "[" * 50_000, "nested deeper"),
        ("#" * 2_000_000, "over the limit of 1 MB"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_wrong_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text, value", [("a, no,010", ["a", "no", "010"]), ("[[1, 2], '3,4']", [["1", "2"], "3,4"]), ("[a", "[a")]
)
def test_a_flag_holds_a_list_of_texts(text, value):
    assert list_from(text) == value


NAMES = st.text("abcxyz_", min_size=1, max_size=5)
SCALARS = (
    st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.floats(allow_nan=False) | st.text("aé :#\t\n'")
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(NAMES, SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(NAMES, SCALARS, max_size=3)))
def test_whatever_pyyaml_writes_comes_back(tmp_path_factory, values):
    assert read(tmp_path_factory.getbasetemp(), yaml.safe_dump(values, allow_unicode=True)) == values
