"""The README's commands and snippets, as written, on drawn data and with every preset swapped for `tiny`."""

import csv
import json
import re
from types import SimpleNamespace

import httpx
import pytest

from burnish.cli import main
from burnish.config.resolve import resolve
from burnish.data.scenes import write_scenes
from tests.docs.blocks import code_blocks, commands_in


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working folder with the files that the README names."""
    monkeypatch.chdir(tmp_path)
    photos = (write_scenes(tmp_path / "drawn", train=24, val=1, size=48) / "train").rename(tmp_path / "photos")
    rows = map(json.loads, (photos / "metadata.jsonl").read_text().splitlines())
    with open("captions.csv", "w", newline="") as table:
        csv.writer(table).writerows([("image", "caption"), *((f"photos/{r['file_name']}", r["caption"]) for r in rows)])
    (photos / "metadata.jsonl").unlink()

    def on_tiny(recipe, preset, config, overrides):
        resolve(recipe, preset, config, overrides)  # the preset that it names must still exist
        return resolve(recipe, "tiny", config, {**overrides, "train.max_steps": 2})

    monkeypatch.setattr("burnish.api.train.resolve", on_tiny)


def serve_one_page(words, monkeypatch, capsys):
    def visit_and_stop(_seconds):
        address = re.search(r"http\S+", capsys.readouterr().out)[0]
        assert 'id="playground"' in httpx.get(address, trust_env=False, timeout=60).text
        raise KeyboardInterrupt

    monkeypatch.setattr("burnish.web.server.time", SimpleNamespace(sleep=visit_and_stop))
    assert main([*words, "--port", "0"]) == 130


def test_the_readme_works_from_top_to_bottom(desk, monkeypatch, capsys):
    tried = []
    for language, block in code_blocks("README.md"):
        if language == "python":
            exec(block, {})
            assert capsys.readouterr().out, block
            tried.append(language)
        for words in commands_in(block):
            if words[0] == "serve":
                serve_one_page(words, monkeypatch, capsys)
            else:
                assert main(words) == 0 and capsys.readouterr().out, words
            tried.append(words[0])
    assert {"python", "train", "search"} <= set(tried)


def test_the_demo_trains_and_searches(desk, capsys, monkeypatch):
    monkeypatch.setattr("burnish.recipes.vljepa.recipe.VLJepaRecipe._lacks_general_knowledge", True)  # as `small` does
    assert main(["demo", "captions.csv"]) == 0
    printed = capsys.readouterr().out
    assert "(verified)" in printed and printed.partition("Searching for")[2].count(".png") == 5
