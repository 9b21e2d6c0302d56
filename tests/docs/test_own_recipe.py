import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import burnish
from tests.docs.blocks import CHECKOUT, code_blocks, commands_in
from tests.recipes.dino.tiny import write_data


@pytest.mark.slow
def test_the_example_works_once_it_is_installed_as_a_package(tmp_path):
    source, site = shutil.copytree(CHECKOUT / "examples" / "own_recipe", tmp_path / "source"), tmp_path / "site"
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    write_data(tmp_path, each=30)

    commands = commands_in(dict(code_blocks("docs/own-recipe.md"))["sh"])
    program = f"from burnish.cli import main; raise SystemExit(any(map(main, {json.dumps(commands)})))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(CHECKOUT / "src")])}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Label smoothing." in done.stdout
    run = burnish.Run(tmp_path / "runs" / "supervised")
    losses = [line["loss"] for line in run.history if "loss" in line]
    assert run.summary["verified"] and run.config["classifier"]["smoothing"] == 0.05
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    page = (run.path / "report.html").read_text(encoding="utf-8")
    assert "Confusion matrix" in page and "their neighbours give the right label" in page

    embeddings = np.load(tmp_path / "embeddings.npz")["embeddings"]
    assert embeddings.shape == (90, 32)
    np.testing.assert_allclose(burnish.load(run.path).embed(tmp_path / "images"), embeddings, atol=1e-5)  # uninstalled
