"""A release is the model that was measured: pins, what a run keeps, and the check on validation examples."""

import csv
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import burnish
from burnish.api import pipeline
from burnish.cli import main
from burnish.config.vit import ViTSettings
from burnish.data.scenes import write_scenes
from burnish.errors import CheckFailed, InputError
from burnish.files import sha256
from burnish.recipes.vljepa.recipe import VLJepaRecipe
from tests.recipes.dino.tiny import write_data as write_images
from tests.recipes.seq2seq.tiny import rows, write_rows

DECODER = {"decoder.enabled": True, "decoder.steps": 2}


def save_backbone(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_register_tokens": 2}
    config = transformers.Dinov2WithRegistersConfig(**sizes, image_size=32, patch_size=8)
    shutil.rmtree(folder, ignore_errors=True)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    transformers.BitImageProcessor(size={"shortest_edge": 39}, crop_size=32).save_pretrained(folder)
    return folder


def train(data, out, settings=None, *, stop_at=None, **options):
    class Stop(burnish.Callback):
        def on_checkpoint(self, folder):
            if folder.name == f"step-{stop_at or -1:06d}":
                raise KeyboardInterrupt

    settings = {"checkpoint.every_steps": 2, "monitor.enabled": False, **(settings or {})}
    with suppress(KeyboardInterrupt):
        burnish.train(data, out, preset="tiny", max_steps=4, settings=settings, callbacks=[Stop()], **options)
    return burnish.Run(Path(out).absolute())


def checkpoint(run, step):
    return run.path / "checkpoints" / f"step-{step:06d}"


def on_examples(verification):
    return [row for row in verification.rows if "validation examples" in row.name]


def assert_same_weights(folder, other):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, other)), rtol=0, atol=0)


@pytest.fixture
def scenes(tmp_path, monkeypatch):
    """In the working directory, with a backbone `base`."""
    monkeypatch.chdir(tmp_path)
    save_backbone(tmp_path / "base", seed=0)
    return write_scenes(tmp_path / "scenes", train=20, val=10, size=40)


def test_a_text_models_checkpoint_needs_no_data_and_is_held_to_its_answers(tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", rows())
    run = train(data, tmp_path / "run")
    released = checkpoint(run, run.summary["released_step"])
    data.unlink()
    made = burnish.export(released, tmp_path / "again")
    assert len(on_examples(made)) == 2 and not made.not_checked
    assert_same_weights(tmp_path / "again", run.path / "release")
    inputs = [row["input"] for row in rows()]
    assert burnish.load(tmp_path / "again").generate(inputs) == burnish.load(run.path).generate(inputs)
    assert not any(text in path.read_text(errors="ignore") for text in inputs for path in tmp_path.glob("again/*.*"))

    # The planted fault: a vocabulary in another order, as other data would give. Both sides of the probes share it.
    file = run.path / "stages/finetune/tokenizer.json"
    tokenizer = json.loads(file.read_text())
    tokenizer["model"]["vocab"][4:] = tokenizer["model"]["vocab"][:3:-1]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"tokenizer\.json is not as the run wrote it"):
        burnish.export(released, tmp_path / "wrong")
    record = json.loads(file.with_name("stage.json").read_text())
    record["sha256"][file.name] = sha256(file)
    file.with_name("stage.json").write_text(json.dumps(record))
    with pytest.raises(CheckFailed) as failure:
        burnish.export(released, tmp_path / "wrong")
    assert all(row.passed != ("validation examples" in row.name) for row in failure.value.verification.rows[:-1])


def test_a_starting_model_may_move_but_not_change(scenes, tmp_path):
    run = train(scenes, "run", {"x_encoder.name": "base"}, stop_at=2)
    assert run.config["x_encoder"]["name"] == str(tmp_path / "base")
    Path("base").rename("moved")
    save_backbone("base", seed=1)
    with pytest.raises(InputError, match=r"not the model that .* started from: model\.safetensors changed"):
        burnish.resume("run")
    with pytest.raises(InputError, match="not the model"):
        burnish.export(checkpoint(run, 2), "wrong")
    assert run.summary["status"] == "interrupted"

    Path("moved/README.md").write_text("A card changes no output.")
    scenes.rename("new")
    burnish.resume("run", settings={"x_encoder.name": "moved", "data.path": "new", **DECODER})
    assert run.config["x_encoder"]["name"] == str(tmp_path / "moved")
    assert run.config["data"]["path"] == str(tmp_path / "new")
    assert len(on_examples(burnish.verify(run.path))) == 3
    with pytest.raises(InputError, match="not the model"):
        burnish.resume("run", settings={"x_encoder.name": "base"})
    assert not any(key.startswith("x_encoder") for key in load_file(run.path / "stages/align/frozen.safetensors"))

    # The decoder's checkpoint, without the data and without the starting model.
    for folder in ("new", "moved"):
        shutil.rmtree(folder)
    final = int(run.summary["evaluations"]["after"][-11:-5])
    made = burnish.export(checkpoint(run, final), "again")
    assert_same_weights(tmp_path / "again", run.path / "release")
    assert not on_examples(made) and "was not made. The run's validation images" in made.lines()[-2]
    assert "needs the run" in burnish.verify("again").lines()[-2]


def test_an_encoder_that_changes_after_caching_fails_the_release(scenes, monkeypatch):
    def package_with_another_encoder(self, package=VLJepaRecipe.package):
        other = transformers.AutoModel.from_pretrained(save_backbone("other", seed=1))
        self.encoding.model.x_encoder.load_state_dict(other.state_dict())
        return package(self)

    monkeypatch.setattr(VLJepaRecipe, "package", package_with_another_encoder)
    with pytest.raises(CheckFailed) as failure:
        train(scenes, "run", model="base")
    assert [row.name for row in failure.value.verification.rows if not row.passed] == [
        "image_embeds, validation examples"
    ]
    assert not Path("run/release").exists() and not burnish.Run("run").summary["verified"]


@pytest.mark.slow
def test_a_run_without_pins_is_held_to_its_fingerprint_and_its_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenes = write_scenes(tmp_path / "scenes", train=200, val=60, size=32)
    run = train(scenes, "run", model=save_backbone("base", seed=0), stop_at=2)
    for path in (run.path / "pins.json", *run.path.glob("evaluations/outputs-*")):
        path.unlink()
    shutil.rmtree(run.path / "stages")
    assert "recorded no results" in burnish.export(checkpoint(run, 0), "first").not_checked

    Path("base").rename("own")
    save_backbone("base", seed=1)
    with pytest.raises(InputError, match="Its starting model has changed"):
        burnish.export(checkpoint(run, 0), "second")
    shutil.rmtree("base")
    Path("own").rename("base")

    image = next(scenes.rglob("*.png"))
    before = image.read_bytes()
    Image.new("RGB", (32, 32), "pink").save(image)
    with pytest.raises(InputError, match="need the data that they were trained on"):
        burnish.export(checkpoint(run, 0), "second")
    image.write_bytes(before)
    assert burnish.resume("run").summary["verified"] and (run.path / "pins.json").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dino", "refine"])
def test_a_backbone_is_held_to_its_vectors_in_every_format(recipe, tmp_path):
    images = write_images(tmp_path)
    for number, path in enumerate(sorted(images.rglob("*.png"))):  # none of these opens as it is seen
        image, exif = Image.open(path).resize((1100, 1300) if number % 3 == 2 else (47, 40)), Image.Exif()
        exif[0x0112] = 6
        path.unlink()
        if number % 3:
            image.save(path.with_suffix(".jpg"), exif=exif if number % 3 == 1 else b"")
        else:
            image.putalpha(128)
            image.save(path)
    settings = {f"vit.{name}": None for name in ViTSettings.model_fields}
    settings |= {"eval.start_size": "own"} if recipe == "dino" else {}
    run = train(images, tmp_path / "run", settings, recipe=recipe, model=save_backbone(tmp_path / "base", seed=0))
    for step, format in ((0, "timm"), (4, "onnx")):
        [row] = on_examples(burnish.export(checkpoint(run, step), tmp_path / format, format=format, dtype="bf16"))
        assert row.difference < 0.002
    for seed, code in ((0, 0), (1, 2)):  # the starting model in a new place, and another there
        assert main(["resume", str(run.path), "--model", str(save_backbone(tmp_path / "moved", seed))]) == code

    if recipe == "refine":  # another backbone in the release, from which its checkpoints would borrow
        weights = load_file(run.path / "release/model.safetensors")
        planted = {key: value.flip(0) if "patch_embed" in key else value.clone() for key, value in weights.items()}
        save_file(planted, run.path / "release/model.safetensors")
        assert on_examples(burnish.export(checkpoint(run, 4), tmp_path / "right"))


def test_a_lost_first_checkpoint_and_damaged_records_are_made_again(tmp_path):
    data = write_rows(tmp_path / "pairs.jsonl", rows())
    run = train(data, tmp_path / "run", {"train.lr": 1e-12}, stop_at=2)
    shutil.move(checkpoint(run, 0), tmp_path / "first")
    records = [*run.path.glob("evaluations/*-000000.*"), run.path / "stages/finetune/tokenizer.json"]
    before = [path.read_bytes() for path in records]
    for path in records:
        path.write_bytes(bytes(100))
    summary = burnish.resume(run.path).summary
    assert len(records) == 3 and [path.read_bytes() for path in records] == before
    assert (summary["released_step"], summary["verified"]) == (0, True)
    assert_same_weights(checkpoint(run, 0), tmp_path / "first")


@pytest.mark.slow
def test_a_stage_starts_again_where_the_checkpoint_under_it_is_lost(scenes, monkeypatch):
    monkeypatch.setattr(pipeline.Measurements, "validation_score", lambda self, step: step)
    whole, run = train(scenes, "whole", DECODER), train(scenes, "run", DECODER, stop_at=6)
    for step in (0, 4):
        shutil.rmtree(checkpoint(run, step))
    burnish.resume("run")
    assert_same_weights(run.path / "release", whole.path / "release")


@pytest.mark.slow
def test_a_finished_run_keeps_its_figures_until_an_added_stage_is_released(scenes, monkeypatch):
    def results():
        return {key: run.summary[key] for key in ("after", "measured_on", "verified", "verification", "evaluations")}

    monkeypatch.setattr(pipeline.Measurements, "validation_score", lambda self, step: step == 4)
    with open("test.csv", "w", newline="") as file:
        others = sorted(write_scenes(Path("others"), train=6, val=2, size=44).rglob("*.png"))
        csv.writer(file).writerows([("image", "caption"), *((path, f"scene {path.stem}") for path in others)])
    run = train(scenes, "run", test="test.csv")
    before, weights = results(), (run.path / "release/model.safetensors").read_bytes()
    for other_data in ({"data.test": ""}, {"data.val": "test.csv"}):
        with pytest.raises(InputError, match="other settings or data"):
            burnish.resume("run", settings=DECODER | other_data)
    checkpoint(run, 4).rename("aside")
    checkpoint(run, 6).mkdir()
    with pytest.raises(InputError, match="release was made from it"):
        burnish.resume("run", settings=DECODER)
    checkpoint(run, 6).rmdir()
    Path("aside").rename(checkpoint(run, 4))
    assert run.summary["status"] == "done" and not run.config["decoder"]["enabled"]

    train(scenes, "run", {**DECODER, "decoder.steps": 4}, stop_at=6)  # the same command, without the test data
    assert run.summary["status"] == "interrupted" and results() == before
    burnish.resume("run", settings={"decoder.enabled": False})
    assert run.summary["status"] == "done" and results() == before and not checkpoint(run, 6).exists()
    assert (run.path / "release/model.safetensors").read_bytes() == weights

    train(scenes, "run", {**DECODER, "decoder.steps": 4}, stop_at=6)
    summary = burnish.resume("run", settings={"decoder.width": 16}).summary
    assert summary["measured_on"] == "test" and summary["after"].items() > before["after"].items()
    assert json.loads((run.path / "release/config.json").read_text())["text_decoder"]["width"] == 16
