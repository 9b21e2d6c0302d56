"""Each fault is planted before any hash is written, so only the numbers can catch it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

import burnish
from burnish.cli import main
from burnish.errors import InputError
from burnish.release.destination import keep_failed
from burnish.release.parity import compare, tolerances
from burnish.release.publish import ReleaseFailed, publish
from tests.recipes.vljepa.parts import perturbed, prepared
from tests.recipes.vljepa.tiny import write_data
from tests.release.planting import setting, weights


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    recipe = prepared(write_data(tmp_path_factory.mktemp("data")))
    perturbed(recipe.encoding.model)
    return recipe.package()


@pytest.fixture(scope="module")
def good(package, tmp_path_factory):
    folder = tmp_path_factory.mktemp("good") / "release"
    publish(package, folder)
    return folder


@pytest.fixture
def copy(good, tmp_path):
    return shutil.copytree(good, tmp_path / "copy")


def keep_the_case(folder):
    setting("processor_config.json", "lower_case", value=False)(folder)
    setting("tokenizer.json", "normalizer", value=None)(folder)


FAULTS = {
    "a changed weight": (weights(lambda t: t["predictor.head.weight"][0, 0].add_(0.01)), "image_embeds"),
    "a changed text weight": (weights(lambda t: t["target_head.start.bias"][0].add_(0.01)), "text_embeds"),
    "a changed temperature": (weights(lambda t: t["logit_scale"].add_(0.01)), "logits_per_image"),
    "a NaN": (weights(lambda t: t["predictor.norm.bias"][0].fill_(torch.nan)), "image_embeds"),
    "a missing tensor": (weights(lambda t: t.pop("predictor.head.bias")), "loads and runs"),
    "another mean": (
        setting("processor_config.json", "image_processor", "image_mean", value=[0.5] * 3),
        "pixel_values",
    ),
    "another filter": (setting("processor_config.json", "image_processor", "resample", value=2), "pixel_values"),
    "no lower-casing": (keep_the_case, "input_ids"),
    "another activation": (setting("config.json", "vision_config", "hidden_act", value="relu"), "image_embeds"),
    "no weights": (lambda folder: (folder / "model.safetensors").unlink(), "loads and runs"),
    "no tokenizer": (lambda folder: (folder / "tokenizer.json").unlink(), "loads and runs"),
    "no model file": (lambda folder: (folder / "modeling_vljepa.py").unlink(), "loads and runs"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_numbers_catch(fault, package, tmp_path, capsys):
    plant, first_to_fail = FAULTS[fault]

    def write(folder):
        package.write(folder)
        plant(folder)

    with pytest.raises(ReleaseFailed):
        publish(replace(package, write=write), tmp_path / "release")
    assert [path.name for path in tmp_path.iterdir()] == ["release-failed"]

    assert main(["verify", str(tmp_path / "release-failed"), "--json"]) == 1
    rows = {row["name"]: row["passed"] for row in json.loads(capsys.readouterr().out)["rows"]}
    assert rows["file hashes"]
    assert next(name for name, passed in rows.items() if not passed) == first_to_fail


def test_a_good_release_passes_after_its_card_is_edited(copy, capsys):
    (copy / "README.md").write_text("My own words.")
    assert main(["verify", str(copy)]) == 0
    assert "Verified." in capsys.readouterr().out


@pytest.mark.parametrize("name", ["config.json", "verification/reference.safetensors", "verification/tall.jpg"])
def test_a_file_lost_later_fails_and_is_named(copy, name):
    (copy / name).unlink()
    result = burnish.verify(copy)
    assert not result.passed and f"{name} is missing" in result.rows[-1].note


def test_code_that_burnish_did_not_ship_runs_only_when_trusted(copy, tmp_path):
    mark = tmp_path / "ran"
    with open(copy / "modeling_vljepa.py", "a") as file:
        file.write(f"\nopen({str(mark)!r}, 'w').close()\n")
    with pytest.raises(InputError, match=r"modeling_vljepa.py.*--trust-remote-code"):
        burnish.verify(copy)
    burnish.load(copy).embed_texts("a circle")
    assert not mark.exists()
    assert [row.name for row in burnish.verify(copy, trust_remote_code=True).rows if not row.passed] == ["file hashes"]
    assert mark.exists()


def test_code_from_another_repository_is_not_trusted(copy):
    setting("config.json", "auto_map", "AutoModel", value="someone/else--modeling.Model")(copy)
    with pytest.raises(InputError, match="someone/else"):
        burnish.verify(copy)


def test_a_release_that_needs_burnish_fails(copy):
    with open(copy / "picture.py", "a") as file:
        file.write("\n__import__('burnish')\n")
    assert "burnish" in burnish.verify(copy, trust_remote_code=True).rows[0].note


def test_a_newer_format_asks_for_an_upgrade(copy):
    setting("burnish.json", "format", value=99)(copy)
    with pytest.raises(InputError, match="Upgrade"):
        burnish.verify(copy)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_equal_values_that_are_not_finite_fail(value):
    outputs = {"x": torch.tensor([1.0, value])}
    assert not compare(outputs, outputs, tolerances(outputs, outputs))[0].passed


def test_the_tolerance_follows_the_rounding_noise():
    exact = torch.ones(3, dtype=torch.float64)
    allowed = tolerances({"calm": exact.float(), "noisy": exact.float() + 2**-10}, {"calm": exact, "noisy": exact})
    assert allowed == {"calm": 1e-5, "noisy": 20 * 2**-10}


def test_a_release_that_passes_removes_the_failed_one_but_for_the_users_files(package, good, tmp_path):
    failed = keep_failed(shutil.copytree(good, tmp_path / "draft"), tmp_path / "release", ["It differs."])
    (failed / "notes.txt").write_text("mine")
    publish(package, tmp_path / "release")
    assert [path.name for path in failed.iterdir()] == ["notes.txt"]
