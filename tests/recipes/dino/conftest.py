import pytest

from tests.recipes.dino.tiny import write_data


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("labelled"), each=20)


@pytest.fixture(scope="session")
def unlabelled(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("unlabelled"), each=20, labelled=False)
