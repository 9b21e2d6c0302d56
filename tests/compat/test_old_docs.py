"""A released commit's examples, and the code in its README and docs, run on today's code as they were written.

The one change is that training takes the preset `tiny` and two steps, so that nothing is downloaded.
"""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import burnish
from burnish.cli import main
from tests.compat import desks
from tests.compat.released import RELEASED, in_each_commit, run_python
from tests.compat.using import parser_of, while_serving

pytestmark = pytest.mark.slow

# Each page, with the case that furnishes its working folder, and how.
PAGES = {
    "README.md": ("vljepa", desks.captions),
    "docs/vljepa.md": ("vljepa", desks.captions),
    "docs/report.md": ("vljepa", desks.finished_runs),
    "docs/serve.md": ("vljepa", desks.finished_runs),
    "docs/data.md": ("dino", desks.images),
    "docs/dino.md": ("dino", desks.images),
    "docs/distributed.md": ("dino", desks.a_run_at_step_400),
    "docs/release.md": ("dino", desks.flat_checkpoint),
    "docs/refine.md": ("refine", desks.tiles),
    "docs/seq2seq.md": ("seq2seq", desks.pairs),
    "docs/figures.md": ("seq2seq", desks.pairs),
}
PAGES_ON_FIT = ("docs/loop.md", "docs/monitors.md")
OWN_RECIPE = "docs/own-recipe.md"
PAGES_LEFT_OUT = {"docs/run-folder.md": "its line calls safetensors alone, on the files that resuming is tested with"}

# Commands that are parsed and not run. Lines for make, pip, curl, torchrun and Slurm are not burnish's to run.
ONLY_PARSED = {
    r"--devices \d$": "it starts several processes; tests/ranks has those",
    r"--arch vit_giant": "it needs a checkpoint of a billion parameters",
    r"ask runs/answers .* --free": "the page gives a decoder to another run than this one",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def blocks_of(old, page):
    text = (old.source / page).read_text(encoding="utf-8")
    found = re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [(language, block) for language, block in found if language in ("python", "sh", "bash")]


def commands_in(block):
    """The words after `burnish` on each line that starts with it, less any `[optional part]`."""
    lines = re.sub(r"\[--.*?\]", "", block.replace("\\\n", " ")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("burnish ")]


def run_command(words):
    if any(re.search(pattern, " ".join(words)) for pattern in ONLY_PARSED):
        parser, rest = parser_of(words)
        parser.parse_args(rest)
    elif words[0] == "serve":
        assert while_serving(words, lambda client: client.get("/")).is_success
    elif words[0] == "train" and "scratch" not in words:
        assert main([*words, "--preset", "tiny", "--max-steps", "2", "--train.workers", "0"]) == 0, words
    else:
        assert main(words) == 0, words


def run_program(block):
    if "trust_remote_code" in block:  # transformers would keep the release's classes for the tests that follow
        run_python(["-c", block], Path.cwd())
        return
    train = burnish.train
    with mock.patch("burnish.train", lambda *args, **named: train(*args, **named | {"preset": "tiny", "max_steps": 2})):
        exec(block, {})


@in_each_commit("interface")
def test_no_page_or_example_is_forgotten(old):
    pages = ["README.md", *(f"docs/{page.name}" for page in old.source.glob("docs/*.md"))]
    assert {page for page in pages if blocks_of(old, page)} <= {*PAGES, *PAGES_ON_FIT, *PAGES_LEFT_OUT, OWN_RECIPE}
    examples = {"fit_spirals.py", "narrow_scratch.yaml", "t5_laptop.yaml", "own_recipe"}
    assert {path.name for path in (old.source / "examples").iterdir()} == examples


@pytest.mark.parametrize(
    ("old", "page"),
    [
        pytest.param((commit, case), page, id=f"{commit}-{case}-{Path(page).name}")
        for commit in RELEASED
        for page, (case, _) in PAGES.items()
    ],
    indirect=["old"],
)
def test_a_page_works_from_top_to_bottom(old, page):
    PAGES[page][1](old)
    blocks = blocks_of(old, page)
    assert any(commands_in(block) for _, block in blocks)
    for language, block in blocks:
        if language == "python":
            run_program(block)
        for words in commands_in(block):
            run_command(words)


@in_each_commit("interface")
def test_the_programs_on_fit_run(old):
    """Each gets a new model and no earlier run. The callback is only defined by its page, and is used here."""
    for page in PAGES_ON_FIT:
        for _, block in blocks_of(old, page):
            names = desks.own_objects() | {"mlflow": mock.Mock()}
            exec(block, names)
            if "ToMlflow" in names:
                pieces = (names[name] for name in ("model", "train_loader", "loss", "optimizer"))
                burnish.fit(*pieces, callbacks=[names["ToMlflow"]()])
                names["mlflow"].log_metrics.assert_called_with(mock.ANY, step=4)
            else:
                assert burnish.Run("runs/mine").summary["epochs"] == 10
            shutil.rmtree("runs")


@in_each_commit("interface")
def test_the_example_of_fit_learns(old, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fit_spirals.py"])
    runpy.run_path(str(old.source / "examples" / "fit_spirals.py"), run_name="__main__")
    assert burnish.Run("runs/spirals").summary["last"]["accuracy"] > 0.9


def train_with_example(old, name, *words):
    config = str(old.source / "examples" / name)
    assert main(["train", *words, "--config", config, "--out", "run", "--max-steps", "2"]) == 0
    return burnish.Run("run").config


@in_each_commit("vljepa")
def test_the_example_of_a_narrow_model_trains(old):
    config = train_with_example(old, "narrow_scratch.yaml", old.facts["request"]["data"], "--preset", "scratch")
    assert config["x_encoder"]["width"] == 96


@in_each_commit("seq2seq")
def test_the_example_of_a_laptop_script_trains(old):
    desks.pairs(old)
    assert train_with_example(old, "t5_laptop.yaml", "train.jsonl", "--val", "val.jsonl")["seed"] == 42


@in_each_commit("dino")
def test_the_example_recipe_works_when_installed_as_its_page_says(old, tmp_path):
    blocks = dict(blocks_of(old, OWN_RECIPE))
    package = shutil.copytree(Path(burnish.__file__).parent, tmp_path / "src" / "burnish")
    shutil.copytree(old.source / "examples" / "own_recipe", package, dirs_exist_ok=True)
    with (package / "config" / "recipes.py").open("a", encoding="utf-8") as table:
        table.write(blocks["python"])
    desks.images(old)

    commands = [*commands_in(blocks["sh"]), ["eval", "runs/supervised", "labelled"], ["report", "runs/supervised"]]
    program = f"from burnish.cli import main; raise SystemExit(any(map(main, {json.dumps(commands)})))"
    assert "Label smoothing." in run_python(["-c", program], tmp_path, [package.parent])

    run = burnish.Run("runs/supervised")
    losses = [line["loss"] for line in run.history if "loss" in line]
    assert run.summary["verified"] and run.config["classifier"]["smoothing"] == 0.05
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])
    assert np.load("embeddings.npz")["embeddings"].shape == (30, 32)
