"""A run on deep images, held to the same run on the 8-bit pictures that its range makes of them."""

import json
from ast import literal_eval
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import burnish
from burnish.data.preprocessing import Preprocessing
from burnish.errors import InputError
from burnish.readers import images, samples
from tests.readers.deep import levels, save_deep, save_dicom, scene
from tests.readers.drawn import as_lines, save, save_picture

BANDS = {"data.bands": "4,2,1"}


def tiles(folder, count=24):
    folder.mkdir()
    for n in range(count):
        values = scene(n, 20_000, 20_500 + 100 * n, bands=5, size=(40, 40))
        tifffile.imwrite(folder / f"{n}.tif", values, photometric="minisblack", planarconfig="contig")
    return folder


def note_on(folder, **settings):
    report = burnish.check(folder, settings={f"data.{name}": value for name, value in settings.items()})
    return "\n".join(
        line for line in report.notes + report.warnings if "data.intensity" in line or "data.bands" in line
    )


def test_the_range_comes_from_the_training_images_alone(tmp_path):
    for n in range(6):
        save_deep(tmp_path / f"train/{n}.png", scene(n, high=300 + 700 * n))
        save_deep(tmp_path / f"val/{n}.png", scene(10 + n, high=60_000))
    assert "0 is black and 4095 is white" in note_on(tmp_path)
    assert "0 is black and 65535 is white" in note_on(tmp_path, intensity_range="full")
    assert "-5 is black and 900 is white" in note_on(tmp_path, intensity_range="-5,900")
    assert note_on(tmp_path, reading=1, intensity_range="full") == ""


def test_ordinary_images_have_no_range_and_a_setting_that_does_nothing_is_named(tmp_path):
    for n in range(4):
        save_picture(tmp_path / f"{n}.png", n)
    assert note_on(tmp_path) == ""
    assert "these have 8" in note_on(tmp_path, intensity_range="0,100")
    assert "these are not such" in note_on(tmp_path, bands="3,2,1")
    assert set(Preprocessing(8).as_json()) == {"resize", "crop", "resample", "mean", "std"}


def test_dicom_files_keep_their_windows(tmp_path):
    for n in range(4):
        save_dicom(tmp_path / f"{n}.dcm", scene(n), WindowCenter=1000 + n, WindowWidth=800)
    save(tmp_path / "scans.jsonl", as_lines({"image": f"{n}.dcm"} for n in range(4)))
    assert "through its DICOM window" in note_on(tmp_path / "scans.jsonl")


def test_bands_are_asked_for_and_checked(tmp_path):
    folder = tiles(tmp_path / "tiles", 4)
    assert "5 bands, and only the first three" in note_on(folder)
    assert "has 5 bands, and data.bands" in burnish.check(folder, settings={"data.bands": 6}).refusals[0]


def test_the_check_looks_at_the_chosen_bands_of_every_file(tmp_path):
    for n in range(12):
        values = scene(n, bands=5 if n else 4) * np.uint16([0, 0, 0, 1, 1][: 5 if n else 4])
        tifffile.imwrite(tmp_path / f"{n}.tif", values, photometric="minisblack", planarconfig="contig")
    assert any("duplicate" in line for line in burnish.check(tmp_path).warnings)
    report = burnish.check(tmp_path, settings={"data.bands": 5})
    assert [row.file for row in report.skipped] == [str(tmp_path / "0.tif")] and not report.refusals
    assert not any("duplicate" in line for line in report.warnings)


def test_deep_images_that_had_no_say_in_the_range_are_named(tmp_path):
    for n in range(4):
        save_picture(tmp_path / f"train/{n}.png", n)
    save_deep(tmp_path / "val/deep.png", scene(0))
    assert note_on(tmp_path) == note_on(tmp_path) and "deep.png" in note_on(tmp_path)
    assert note_on(tmp_path, intensity_range="0,4095") == ""


@pytest.mark.parametrize("name, value", [("bands", "0,1,2"), ("bands", "1,2"), ("intensity_range", "9,1")])
def test_a_setting_that_cannot_work_is_refused(tmp_path, name, value):
    with pytest.raises(InputError, match=f"data.{name} is .*such as"):
        note_on(tmp_path, **{name: value})


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["dino", "refine", "vljepa"])
def test_every_path_to_a_tensor_takes_the_stored_range(tmp_path, monkeypatch, recipe):
    data = tiles(tmp_path / "tiles")
    if recipe == "vljepa":
        data = save(data / "a.jsonl", as_lines({"image": f"{n}.tif", "caption": f"tile number {n}"} for n in range(24)))
    used, picture = set(), samples.Samples.picture

    def noted(found, wanted):
        used.add(found.range(wanted))
        return picture(found, wanted)

    for settings in ({}, BANDS):  # the check looks at each image by its own range, and remembers it
        burnish.check(data, settings=settings)
    monkeypatch.setattr(samples.Samples, "picture", noted)
    monkeypatch.setattr(images, "_warned", set())
    options = {"recipe": recipe, "preset": "tiny", "max_steps": 2, "settings": {**BANDS, "train.workers": 0}}
    run = burnish.train(data, tmp_path / "run", **options)
    low, high = run.config["data"]["intensity_range"]
    assert 20_000 <= low < 20_010 and 22_400 < high <= 22_800 and run.summary["verified"]
    burnish.evaluate(run.path, data)
    file = tmp_path / "tiles/3.tif"
    values = tifffile.imread(file)
    twin = Image.fromarray(np.rint(levels(values[..., [3, 1, 0]], low, high)).astype(np.uint8))
    model = burnish.load(run.path)
    assert np.allclose(model.embed([file]), model.embed([twin]), atol=1e-3)
    assert used == {(low, high)} and not images._warned
    assert burnish.train(data, tmp_path / "run", **options).config == run.config

    release = run.path / "release"
    assert json.loads((release / "burnish.json").read_text())["images"][-1] == "deep.tif"
    if recipe == "dino":
        checkpoint = max((run.path / "checkpoints").glob("*[0-9]"))
        assert burnish.export(checkpoint, tmp_path / "again").passed
        assert Preprocessing.from_folder(tmp_path / "again").intensity == model.encoder.preprocessing.intensity
    config = next(release.glob("*processor_config.json"))
    config.write_text(config.read_text().replace(str(high), str(high + 100)))
    assert not next(row for row in burnish.verify(release).rows if row.name.startswith("pixel")).passed


@pytest.mark.slow
def test_a_classifiers_card_shows_the_model_what_training_saw(tmp_path, monkeypatch, capsys):
    rows = [{"image": scene(n, high=1000 + 3000 * (n % 2)), "label": "ab"[n % 2]} for n in range(24)]
    run = burnish.train(rows, tmp_path / "run", recipe="classify", preset="tiny", max_steps=2)
    monkeypatch.chdir(run.path / "release")
    [own] = burnish.load(run.path, precision="fp32").classify([rows[0]["image"]])
    photo = str(save_deep(tmp_path / "dark.png", rows[0]["image"]))
    code = Path("README.md").read_text().partition("```python")[2].partition("```")[0]
    capsys.readouterr()
    exec(code.replace('"photo.jpg"', repr(photo)), {})
    best = literal_eval(capsys.readouterr().out)[0]
    assert (best["label"], best["score"]) == (own["text"], pytest.approx(own["score"], abs=1e-4))
