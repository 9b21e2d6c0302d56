"""A Python process that has never imported burnish, and runs a release on raw inputs."""

import errno
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from safetensors.torch import load

from burnish.config.recipes import RECIPES
from burnish.errors import MachineError
from burnish.release.package import Outputs, Probes

RUNNERS = Path(__file__).with_name("runners")

_DISK_FULL = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]  # no fault of a release


def runners() -> dict[str, Path]:
    """Each program by its name. No recipe can replace one that was there before it."""
    folders = [RUNNERS, *(spec.runners for spec in RECIPES.values() if spec.runners)]
    return {path.stem: path for folder in reversed(folders) for path in folder.glob("*.py")}


class DoesNotRun(Exception):
    """The release failed to load or to compute."""


class FreshProcess:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        environment = {
            **os.environ,
            "HF_HUB_OFFLINE": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            "HF_MODULES_CACHE": str(scratch / "modules"),  # never a stale copy of a folder's code
            "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",  # whatever a library's default is for a folder's pickles
            "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0",
            "TRANSFORMERS_VERBOSITY": "error",
            "PYTHONIOENCODING": "utf-8",
        }
        with open(scratch / "stderr.txt", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, str(RUNNERS / "serve.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=scratch,
                env=environment,
                encoding="utf-8",
            )

    def run(self, runner: Path, folder: Path, probes: Probes, device: str) -> Outputs:
        tensors = self._scratch / "outputs.safetensors"
        job = {
            "runner": str(runner),
            "folder": str(folder.absolute()),
            "images": [str(path.absolute()) for path in probes.images],
            "texts": probes.texts,
            "options": probes.options,
            "device": device,
            "tensors": str(tensors),
        }
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            last_words = (self._scratch / "stderr.txt").read_text(errors="replace").strip().rpartition("\n")[2]
            raise MachineError(
                f"The verifying process ended with code {self._process.wait()} before it answered. {last_words}\n"
                "If it ran out of memory, close other programs and try again."
            )
        reply = json.loads(line)
        if cause := next((cause for cause in _DISK_FULL if cause in reply.get("error", "")), None):
            raise MachineError(f"Cannot write in {self._scratch}: {cause}. Free some space, or set TMPDIR.")
        if "error" in reply:
            raise DoesNotRun(reply["error"])
        return {**load(tensors.read_bytes()), **reply["texts"]}

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.communicate()


@contextmanager
def started() -> Iterator[FreshProcess]:
    with (
        tempfile.TemporaryDirectory(prefix="burnish-verify-") as folder,
        closing(FreshProcess(Path(folder))) as process,
    ):
        yield process
