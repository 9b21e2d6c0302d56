import json
from functools import cache

import pytest

import burnish
from burnish.data.scenes import write_scenes
from tests.recipes.dino import tiny as dino
from tests.recipes.segment import tiny as segment
from tests.recipes.seq2seq import tiny as seq2seq
from tests.report.written import MARKUP
from tests.web.serving import served


def write_awkward_scenes(folder):
    """The first image has markup for its captions and in its name, and one file is no image."""
    table = write_scenes(folder, train=24, val=6, size=48) / "train" / "metadata.jsonl"
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    renamed = table.with_name(rows[0]["file_name"]).rename(table.with_name("0 &lt; it's #1.png"))
    rows[:2] = [{"file_name": renamed.name, "caption": MARKUP}]
    table.with_name(rows[-1]["file_name"]).write_text("no image")
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


KINDS = {
    "scenes": (write_awkward_scenes, {"decoder.enabled": True, "decoder.steps": 2}),
    "questions": (lambda folder: write_scenes(folder, train=12, val=4, size=48, questions=True), {}),
    "backbone": (dino.write_data, {}),
    "masks": (lambda folder: segment.write_data(folder, names=["ground", MARKUP, "box"]), {}),
    "texts": (seq2seq.write_data, {}),
}


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="package")
def trained(root, tmp_path_factory):
    """Trains the run of a name in KINDS when it is first asked for."""

    @cache
    def run(name):
        write, settings = KINDS[name]
        data = write(tmp_path_factory.mktemp(name) / "data")
        return burnish.train(data, root / name, preset="tiny", max_steps=2, settings={"train.workers": 0, **settings})

    return run


@pytest.fixture(scope="package")
def client(root):
    with served(root) as client:
        yield client
