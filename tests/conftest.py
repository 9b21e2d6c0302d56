import os
import signal
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path

import pytest

# One thread for each test process: several run side by side, and tiny models gain nothing from more.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import ONNX Runtime themselves

# A shell starts its background jobs with SIGINT ignored, and the tests' own processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BURNISH_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the real data is not at {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session", autouse=True)
def one_verifying_process():
    """The tests share one, started on first use. It still has no burnish in it, and saves seconds of imports."""
    from burnish.release import fresh_process

    start = fresh_process.started
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        process = cache(lambda: stack.enter_context(start()))
        patch.setattr(fresh_process, "started", lambda: nullcontext(process()))
        yield
