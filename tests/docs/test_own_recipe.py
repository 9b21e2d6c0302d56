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
def test_following_the_page_gives_a_working_recipe(tmp_path):
    blocks = dict(code_blocks("docs/own-recipe.md"))
    package = shutil.copytree(CHECKOUT / "src" / "burnish", tmp_path / "src" / "burnish")
    shutil.copytree(CHECKOUT / "examples" / "own_recipe", package, dirs_exist_ok=True)
    with (package / "config" / "recipes.py").open("a", encoding="utf-8") as table:
        table.write(blocks["python"])
    write_data(tmp_path, each=30)

    program = f"from burnish.cli import main; raise SystemExit(any(map(main, {json.dumps(commands_in(blocks['sh']))})))"
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "src")}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Label smoothing." in done.stdout

    run = burnish.Run(tmp_path / "runs" / "supervised")
    losses = [line["loss"] for line in run.history if "loss" in line]
    assert run.summary["verified"] and run.config["classifier"]["smoothing"] == 0.05
    assert np.mean(losses[-10:]) < np.mean(losses[:10]) / 2
    assert "Confusion matrix" in (run.path / "report.html").read_text(encoding="utf-8")
    assert np.load(tmp_path / "embeddings.npz")["embeddings"].shape == (90, 32)
