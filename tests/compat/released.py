"""The released commits, and the folders of what their code made.

Making those takes a good part of these tests' time. BURNISH_COMPAT_CACHE names a folder that keeps them between runs.
"""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from filelock import FileLock

# Each released commit, with its recipes.
RELEASED = {
    "f22b21aa": ("vljepa", "dino", "refine", "seq2seq"),
}

CHECKOUT = Path(__file__).resolve().parents[2]

# A case is one training job: a recipe, a recipe on other data, or a program of the user's. One more,
# "interface", trains nothing and lists the commit's signatures, flags and settings.
RECIPE_CASES = [(commit, case) for commit, recipes in RELEASED.items() for case in (*recipes, "vljepa-questions")]
PROGRAM_CASES = [(commit, case) for commit in RELEASED for case in ("fit", "trainer")]


def for_each(cases):
    """Runs a test once for each (commit, case), with that case's `Made` as `old`."""
    return pytest.mark.parametrize("old", cases, ids="-".join, indirect=True)


def in_each_commit(case):
    return for_each([(commit, case) for commit in RELEASED])


@dataclass(frozen=True)
class Made:
    """What one commit's code left in `folder` for one case. It is shared, so a test changes only copies."""

    case: str
    folder: Path

    @property
    def source(self):
        return self.folder.with_name("source")

    @property
    def facts(self):
        return json.loads((self.folder / "facts.json").read_text(encoding="utf-8"))

    @property
    def finished(self):
        return self.folder / "finished"

    def copy(self, name, into):
        return shutil.copytree(self.folder / name, into / name)


def make(commit, cases, cache):
    """Have the commit's code make those of the cases that the cache lacks, in one process. Returns their parent."""
    root = cache / f"{commit}-{_conditions()}"
    root.mkdir(parents=True, exist_ok=True)

    def missing():
        return [case for case in cases if not (root / case / "facts.json").exists()]

    if missing():
        with FileLock(root / "lock"):
            if not (root / "source").exists():
                _extract(commit, root / "source")
            if missing():
                # The data comes from that commit's tests/recipes, and the program that asks for it from this checkout.
                paths = [root / "source" / "src", root / "source", CHECKOUT]
                run_python(["-m", "tests.compat.making", *missing()], root, paths)
    return root


def run_python(arguments, folder, paths=()):
    """Run Python offline and with this process's number of threads, on which exact results depend."""
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(torch.get_num_threads())}
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_MODULES_CACHE": str(folder / "modules")}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def _conditions():
    """A digest of everything but the commit that decides what is made."""
    programs = [Path(__file__).with_name(name).read_bytes() for name in ("making.py", "using.py", "promised.py")]
    libraries = [version(name) for name in ("torch", "transformers", "numpy", "pillow")]
    machine = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
    return hashlib.sha256(repr((programs, libraries, machine)).encode()).hexdigest()[:8]


def _extract(commit, folder):
    wanted = ["src", "docs", "examples", "README.md", "tests/recipes"]
    try:
        archive = subprocess.run(["git", "archive", commit, *wanted], cwd=CHECKOUT, capture_output=True, check=True)
    except (FileNotFoundError, subprocess.CalledProcessError):
        pytest.skip(f"the released commit {commit} is not in this checkout's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder.with_suffix(".partial"), filter="data")
    folder.with_suffix(".partial").rename(folder)
