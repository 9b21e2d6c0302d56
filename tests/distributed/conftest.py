import sys

import pytest

from tests.distributed.crew import Crew


@pytest.fixture(scope="session")
def crews(tmp_path_factory):
    """`crews(2)` is two ranks. They serve every test, unless one has ended them."""
    if sys.platform == "win32":
        pytest.skip("Windows trains in one process")
    alive = {}

    def crew(size, ranks_on_node=None):
        key = (size, ranks_on_node)
        if key in alive and not all(process.is_alive() for process in alive[key].processes):
            alive.pop(key).close()
        if key not in alive:
            alive[key] = Crew(size, tmp_path_factory.mktemp("crew"), ranks_on_node)
        return alive[key]

    yield crew
    for each in alive.values():
        each.close()
