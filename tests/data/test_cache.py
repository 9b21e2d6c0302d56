import pickle
import shutil

import pytest
import torch

from burnish.cli import main
from burnish.data.cache import FeatureCache
from burnish.errors import InputError, MachineError
from burnish.files import cache_root
from burnish.hardware.machine import remembered


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path / "cache"))
    return FeatureCache("numbers", {"model": 1}, (2,))


def ask(cache, numbers, computed=None, stop_at=None):
    def compute(missing):
        for position in missing:
            if numbers[position] == stop_at:
                raise KeyboardInterrupt
            if computed is not None:
                computed.append(numbers[position])
            yield torch.full((1, 2), float(numbers[position]))

    return cache.rows([str(number) for number in numbers], compute, "Counting")


def test_each_row_is_computed_once_even_across_an_interruption(cache):
    computed = []
    with pytest.raises(KeyboardInterrupt):
        ask(cache, [1, 2, 3, 4], computed, stop_at=3)
    rows = ask(cache, [4, 2, 4, 3, 1], computed)
    assert computed == [1, 2, 4, 3]
    assert pickle.loads(pickle.dumps(rows))[:][:, 0].tolist() == [4, 2, 4, 3, 1]


@pytest.mark.parametrize("name", ["rows.bin", "keys.bin"])
@pytest.mark.parametrize("change", [-3, 3])
def test_a_torn_file_gives_right_rows(cache, name, change):
    ask(cache, [1, 2, 3])
    data = (cache.folder / name).read_bytes()
    (cache.folder / name).write_bytes(data[:change] if change < 0 else data + b"x" * change)
    assert ask(cache, [5, 3, 2, 1])[:][:, 0].tolist() == [5, 3, 2, 1]


def test_another_model_has_another_cache(cache):
    ask(cache, [1])
    assert FeatureCache("numbers", {"model": 2}, (2,)).missing(["1"]) == [0]


def test_values_past_16_bits_are_refused(cache):
    with pytest.raises(InputError, match="not finite"):
        ask(cache, [100_000])


def test_any_damaged_byte_is_noticed_and_only_its_row_computed_again(cache):
    numbers = [1, 2, 3]
    ask(cache, numbers)
    whole = {name: (cache.folder / name).read_bytes() for name in ("rows.bin", "keys.bin")}
    for name, content in whole.items():
        for at in range(len(content)):
            for other, intact in whole.items():
                (cache.folder / other).write_bytes(intact)
            (cache.folder / name).write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
            computed = []
            for _ in range(2):
                assert ask(cache, numbers, computed)[:].tolist() == [[number] * 2 for number in numbers]
            assert computed == [numbers[3 * at // len(content)]]


def test_whole_rows_of_another_model_do_not_pass(cache):
    ask(cache, [1])
    other, computed = FeatureCache("numbers", {"model": 2}, (2,)), []
    shutil.copytree(cache.folder, other.folder)
    ask(other, [1], computed)
    assert computed == [1]


@pytest.mark.parametrize("damaged", [bytes(12), b""])
def test_damage_while_rows_are_in_use_is_not_read(cache, damaged):
    rows = ask(cache, [1, 2, 3])
    assert rows.subset([2, 1])[0].tolist() == rows[2].tolist() == [3, 3]
    (cache.folder / "rows.bin").write_bytes(damaged)
    with pytest.raises(MachineError, match="Repeat the command"):
        rows[[2]]


@pytest.mark.parametrize("about", ["", "[]", "{}"])
def test_a_damaged_entry_is_listed_described_again_and_cleared(cache, about, capsys):
    ask(cache, [1])
    (cache.folder / "about.json").write_text(about)
    assert main(["cache"]) == 0 and cache.folder.name in capsys.readouterr().out
    ask(cache, [1])
    assert main(["cache"]) == 0 and "numbers" in capsys.readouterr().out
    (cache.folder / "about.json").write_text(about)
    assert main(["cache", "--clear"]) == 0 and not list(cache_root().iterdir())


def test_clearing_leaves_what_is_not_ours(cache):
    ask(cache, [1])
    own = {cache.folder / "notes.txt", cache_root() / "images/logo.png", cache_root() / "demo/train/mine.png"}
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    assert main(["cache", "--clear"]) == 0
    assert {path for path in cache_root().rglob("*") if path.is_file()} == own


def test_a_damaged_probe_is_measured_again(cache):
    cpu = torch.device("cpu")
    assert remembered("rate", cpu, lambda: 1.25) == remembered("rate", cpu, lambda: 2.0) == 1.25
    (path,) = cache_root().glob("probes/*")
    path.write_text(path.read_text().replace("1.25", "9.25"))
    assert remembered("rate", cpu, lambda: 2.0) == 2.0
