import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest

from burnish.cli import main
from tests.recipes.vljepa.tiny import write_data


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("my data"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("my runs") / "it's a run"
    assert main(["train", str(data), "--preset", "tiny", "--out", str(out), "--train.lr=1e-3", "--seed", "3"]) == 0
    return out


@pytest.fixture
def burnish(capsys):
    def call(*words, code=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == code
        printed = capsys.readouterr()
        return printed.out if code == 0 else printed.err

    return call


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["presets", "--settings"], ["cache"], ["check", "DATA"]]
)
def test_these_answer_without_torch(words, data):
    words = [str(data) if word == "DATA" else word for word in words]
    program = f"import sys; sys.modules['torch'] = None; from burnish.cli import main; sys.exit(main({words}))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr


def test_the_commands_that_a_run_suggests_work(burnish, run, tmp_path):
    run = shutil.copytree(run, tmp_path / run.name)
    table = burnish("resume", run)
    assert "mean_recall" in table and "(verified)" in table
    commands = [shlex.split(line[line.index("burnish ") :])[1:] for line in table[table.index("Next") :].splitlines()]
    assert commands and all(burnish(*words) for words in commands)


def test_json_is_all_that_standard_output_holds(burnish, run, data):
    summary = json.loads(burnish("resume", run, "--json"))
    found = json.loads(burnish("eval", run, data / "val", "--json"))
    assert found.pop("mean_recall_low") < found["mean_recall"] < found.pop("mean_recall_high")
    assert found == pytest.approx(summary["after"])
    hits = [json.loads(line) for line in burnish("search", run, data / "val", "a red circle", "--json").splitlines()]
    assert len(hits) == 10 and hits == sorted(hits, key=lambda hit: -hit["score"])
    lines = burnish("classify", run, data / "val", "--labels", 'red, "big, blue"', "--json").splitlines()
    assert len(lines) == 12 and {json.loads(line)["text"] for line in lines} <= {"red", "big, blue"}


def test_embed_writes_plain_arrays(burnish, run, data, tmp_path):
    burnish("embed", run, data / "val", "--out", tmp_path / "vectors.npz")
    stored = np.load(tmp_path / "vectors.npz", allow_pickle=False)
    assert stored["embeddings"].shape == (len(stored["paths"]), 32) == (12, 32)


def test_mistakes_are_refused_and_lose_nothing(burnish, run, data, tmp_path):
    copy, table = shutil.copytree(run, tmp_path / "copy"), data / "val" / "metadata.jsonl"
    (tmp_path / "link").symlink_to(copy / "release")
    before = {path: path.read_bytes() for path in (table, *copy.rglob("*")) if path.is_file()}
    assert "is an input" in burnish("embed", run, table, "--out", table, code=2)
    for own in (copy / "release/model.safetensors", copy / "summary.json"):
        assert str(own) in burnish("embed", run, table, "--out", own, code=2)
    for out in (copy / "release", tmp_path / "link", copy / "checkpoints/../release"):
        assert "release of the run" in burnish("release", run, "--out", out, "--overwrite", code=2)
    assert "no image file" in burnish("search", run, table, data / "val/typo.png", code=2)
    assert before == {path: path.read_bytes() for path in before}


def test_a_table_is_read_with_the_runs_columns_where_they_fit(burnish, run, data, tmp_path):
    copy, images = shutil.copytree(run, tmp_path / "copy"), sorted(data.glob("val/*.png"))
    config = (copy / "config.yaml").read_text()
    (copy / "config.yaml").write_text(re.sub(r"image_column:.*", "image_column: back", config))
    for header, found in (("image,back", images[1]), ("image,other", images[0])):
        (tmp_path / "stock.csv").write_text(f"{header}\n{images[0]},{images[1]}\n")
        assert found.name in burnish("search", copy / "release", tmp_path / "stock.csv", "a circle")
        burnish("embed", copy, tmp_path / "stock.csv", "--out", tmp_path / "vectors.npz")
        assert np.load(tmp_path / "vectors.npz")["paths"][0].endswith(found.name)


def test_overwriting_keeps_the_users_files_and_sets_an_edited_card_aside(burnish, run, tmp_path):
    model, named_alike = (shutil.copytree(run / "release", tmp_path / name) for name in ("model", "model-failed"))
    for name in ("LICENSE", "verification/notes.txt", "README.md"):
        (model / name).write_text("mine")
    burnish("release", run, "--out", model, "--overwrite")
    kept = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.stat().st_size == 4}
    assert kept == {"model/LICENSE", "model/verification/notes.txt", "model-kept/README.md"}
    assert (named_alike / "model.safetensors").exists()


def test_a_run_or_a_release_inside_the_data_is_not_data(burnish, run, data, tmp_path):
    for path in data.glob("val/*.png"):
        shutil.copy(path, tmp_path)
    before = burnish("check", tmp_path, "--rows")
    shutil.copytree(run, tmp_path / "run")
    shutil.copytree(run / "release", tmp_path / "model")
    assert list(tmp_path.glob("model/*/*.png")) and burnish("check", tmp_path, "--rows") == before


def test_predictions_do_not_become_the_runs_data(burnish, run, data):
    image, out = next(data.glob("val/*.png")), data / "predictions.csv"
    assert "part of that data" in burnish("classify", run, image, "--labels", "a,b", "--out", out, code=2)
    assert not out.exists()


def test_a_finished_run_says_when_its_release_has_changed(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    weights = copy / "release/model.safetensors"
    for is_changed in (False, True):
        weights.write_bytes(weights.read_bytes() + b" " * is_changed)
        assert main(["resume", str(copy)]) == 0
        assert ("VERIFIED: model.safetensors changed" in " ".join(capsys.readouterr().err.split())) == is_changed


def test_a_full_disk_is_named_and_leaves_no_part_of_a_release(burnish, run, tmp_path):
    resource = pytest.importorskip("resource")
    burnish("release", run / "checkpoints/step-000000", "--out", tmp_path / "model")  # no import meets the limit
    shutil.rmtree(tmp_path / "model")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run / "release/model.safetensors").stat().st_size // 2, limits[1]))
    try:
        refusal = burnish("release", run / "checkpoints/step-000000", "--out", tmp_path / "model", code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"Cannot write {tmp_path / 'model'}" in refusal and not list(tmp_path.iterdir())


def test_a_dry_run_writes_nothing(burnish, data, tmp_path):
    burnish("train", data, "--preset", "tiny", "--out", tmp_path / "run", "--dry-run")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--train.epoch", "3"], "Did you mean train.epochs?"),
        (["--train.lr"], "needs a value"),
        (["--val", "nowhere.csv"], "nowhere.csv"),
        (["--config", "nowhere.yaml"], "nowhere.yaml"),
        (["--model", "./nowhere"], "no run or model at"),
        (["--recipe", "seq2seq"], "needs pairs of texts"),
        (["--train.device", "cuda:99"], "no device"),
        (["--train.batch_size", "1"], "Use 2 or more"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(burnish, data, tmp_path, words, message):
    assert message in burnish("train", data, "--preset", "tiny", "--out", tmp_path / "run", *words, code=2)
    assert not list(tmp_path.iterdir())


def test_a_model_says_what_it_cannot_do(burnish, run):
    assert "cannot generate" in burnish("generate", run, "some words", code=2)


def test_clearing_the_cache_leaves_other_files(burnish, run, data, tmp_path, monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path))
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "mine.txt").write_text("mine")
    burnish("search", run, data / "val", "a circle")
    assert "image features" in burnish("cache")
    burnish("cache", "--clear")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["mine.txt"]
