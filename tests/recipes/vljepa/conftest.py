import pytest

import burnish
from burnish.data.scenes import write_scenes


@pytest.fixture(scope="package")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("data") / "scenes", train=120, val=40, size=48)


@pytest.fixture(scope="package")
def trained(scenes, tmp_path_factory):
    return burnish.train(scenes, tmp_path_factory.mktemp("runs") / "run", preset="tiny", settings={"train.epochs": 6})


@pytest.fixture(scope="package")
def questions(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("data") / "questions", train=120, val=40, size=48, questions=True)
