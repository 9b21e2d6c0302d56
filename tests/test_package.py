import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    # In a copy: an earlier build's list of files would hide what pyproject.toml leaves out.
    skipped = shutil.ignore_patterns("__pycache__", "*.egg-info", ".*")
    source = shutil.copytree(CHECKOUT / "src", tmp_path / "src", ignore=skipped)
    expected = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    done = subprocess.run([sys.executable, "-c", build], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
    assert {"py.typed", "tiny.yaml", "run.html.jinja", "live.js", "modeling_vljepa.py", "shipped_hashes.txt"} <= {
        Path(name).name for name in expected
    }
