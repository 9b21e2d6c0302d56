"""ONNX and CTranslate2 releases of every recipe, held to the PyTorch release that they were made from."""

import json
import shutil

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import burnish
from burnish.cli import main
from burnish.errors import InputError
from burnish.web.guard import Access
from burnish.web.playground import Catalogue, Options
from burnish.web.server import create_app
from tests.recipes.seq2seq.tiny import rows
from tests.recipes.vljepa.parts import save_stand_in
from tests.release.elsewhere import run_card
from tests.release.sources import photo

QUICK = [("classify", "onnx"), ("seq2seq", "ctranslate2")]
OTHERS = ["dino", "refine", "resnet", "segment", "vljepa", "siglip", "questions", "seq2seq", "flan", "bart"]
OTHERS += ["deep-classify"]
FORMS = QUICK + [
    pytest.param(*form, marks=pytest.mark.slow)
    for form in [*((name, "onnx") for name in OTHERS), ("flan", "ctranslate2"), ("bart", "ctranslate2")]
]
TEXTS = ["A Red Circle", "x", "two dogs run along the beach, " * 30]


def results(model, images):
    """Of all that a model can do: arrays, and texts."""
    arrays, texts = {}, {}
    if hasattr(model, "embed"):
        arrays["images"] = model.embed(images)
        if hasattr(model, "embed_texts"):
            arrays["texts"] = model.embed_texts(TEXTS)
            arrays["scores"] = np.array([row["score"] for row in model.classify(images, TEXTS)])
    if hasattr(model, "labels"):
        arrays["scores"] = np.array(sorted(row["score"] for row in model.classify(images, top=3)))
    if hasattr(model, "segment"):
        arrays["areas"] = np.array([list(found.areas.values()) for found in model.segment(images)]) / 1000
    if hasattr(model, "caption"):
        texts["captions"] = model.caption(images)
    if hasattr(model, "ask"):
        arrays["answers"] = np.array([model.ask(image, "What is it?")["score"] for image in images])
        texts["free"] = [model.ask(image, "What is it?", free=True) for image in images]
    if hasattr(model, "generate"):
        texts["generated"] = model.generate([row["input"] for row in rows()[::9]] + TEXTS, beams=1)
    assert arrays or texts
    return arrays, texts


@pytest.mark.parametrize(("name", "format"), FORMS)
def test_it_does_all_that_its_source_does_and_scores_alike(trained, exported, name, format):
    run, folder = trained(name), exported(name, format)
    images = [photo(97, 41), photo(41, 97), photo(32, 32)]
    ours, theirs = burnish.load(folder), burnish.load(run.path, precision="fp32")
    (arrays, texts), (expected, expected_texts) = results(ours, images), results(theirs, images)
    assert (ours.recipe, texts, arrays.keys()) == (theirs.recipe, expected_texts, expected.keys())
    for key, values in expected.items():
        np.testing.assert_allclose(arrays[key], values, atol=0.03 * np.abs(values).max(), err_msg=key)
    assert not list(folder.glob("*.safetensors")) and burnish.verify(folder).passed

    data, greedy = run.config["data"]["path"], {"eval.beams": 1} if format == "ctranslate2" else {}
    metrics = burnish.evaluate(run.path, data, settings={"train.precision": "fp32"} | greedy)
    assert burnish.evaluate(folder, data, settings=greedy) == pytest.approx(metrics, abs=7)
    with pytest.raises(InputError, match="neither trained nor converted"):
        burnish.export(folder, folder.with_name("again"))


@pytest.mark.parametrize(("name", "format"), FORMS)
def test_in_int8_it_is_measured_on_the_runs_own_examples(trained, exported, name, format):
    summary, folder = trained(name).summary, exported(name, format, "int8")
    report = json.loads((folder / "burnish.json").read_text())["int8"]
    task = report["task"]
    assert task["metric"] == summary["metric"]
    assert task["fp32"][task["metric"]] == pytest.approx(summary["after"][task["metric"]], abs=5)
    assert report["sizes"][1] < report["sizes"][0] * 1.1
    assert "## int8 against fp32" in (folder / "README.md").read_text(encoding="utf-8")
    assert burnish.verify(folder).passed
    results(burnish.load(folder), [photo(50, 30)])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "format"), FORMS)
def test_the_cards_example_runs_with_only_what_the_card_lists(exported, name, format, tmp_path):
    folder = shutil.copytree(exported(name, format), tmp_path / "release")
    printed = run_card(folder, tmp_path)
    assert not (tmp_path / "packages/torch").exists()
    if name in ("seq2seq", "flan", "bart"):
        assert printed == burnish.load(folder).generate("An input like those it was trained on") + "\n"
    else:
        assert printed.strip()
    assert burnish.verify(folder).passed


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["resnet", "siglip", "clip"])
def test_any_model_that_loads_has_an_int8_form(kind, tmp_path, capsys):
    source, images = save_stand_in(kind, tmp_path / kind), [photo(40, 30), photo(24, 24)]
    exact, rounded = (burnish.load(source, precision=each).embed(images) for each in ("fp32", "int8"))
    assert np.linalg.norm(rounded - exact) < 0.1 * np.linalg.norm(exact)
    assert "task was not checked" in capsys.readouterr().err


def test_fine_stripes_get_the_pixels_of_training_without_torch(trained, exported, tmp_path):
    from burnish.runtimes.images import Backbone

    stripes = np.broadcast_to((np.arange(901) // 2 % 2 * 255).astype(np.uint8), (613, 901))
    Image.fromarray(np.ascontiguousarray(stripes)).save(tmp_path / "stripes.png")
    own = burnish.load(trained("classify").path).encoder.preprocessing
    found = Backbone(exported("classify", "onnx")).processor([tmp_path / "stripes.png"])[0]
    grey_levels = 255 * max(own.std) * np.abs(found - own.normalised(own.load(tmp_path / "stripes.png")).numpy())
    assert grey_levels.max() < 1.1


def test_a_checkpoint_is_converted_as_a_release_is(trained, tmp_path):
    run = trained("seq2seq")
    checkpoint = run.path / "checkpoints" / f"step-{run.summary['last_step']:06d}"
    made = burnish.export(checkpoint, tmp_path / "last", format="ctranslate2")
    assert made.passed and not made.not_checked


def test_a_release_is_served_without_its_run(trained, exported, tmp_path):
    folder, data = exported("classify", "onnx", "int8"), trained("classify").config["data"]["path"]
    photo(40, 40).save(tmp_path / "photo.png")
    for options, abilities in ((Options(), ["classify"]), (Options(data), ["neighbours", "classify"])):
        app = create_app(Catalogue(folder, options), Access.when_bound_to("127.0.0.1", [], None))
        client = TestClient(app, base_url="http://127.0.0.1")
        assert client.get("/api/model").json()["abilities"] == abilities
        for route in abilities:
            assert client.post(f"/api/{route}", content=(tmp_path / "photo.png").read_bytes()).status_code == 200
        assert [client.get(page).status_code for page in ("/", "/report", "/live/run", "/docs")] == [200, 409, 409, 200]


def test_what_a_runtime_cannot_do_is_refused(trained, exported, tmp_path, capsys):
    run, data = str(trained("classify").path), trained("classify").config["data"]["path"]
    folder, out = str(exported("classify", "onnx")), ["--out", str(tmp_path / "out")]
    broken = shutil.copytree(folder, tmp_path / "broken")
    (broken / "model.onnx").write_bytes(b"cut short")
    for words, cure in [
        (["release", run, *out, "--dtype", "int8"], "--format onnx"),
        (["release", run, *out, "--format", "ctranslate2"], "Choose --format transformers, onnx"),
        (["release", run, *out, "--format", "onnx", "--int8.max_loss", "2"], "for an int8 release"),
        (["classify", folder, data, "--precision", "int8"], "name the model that it was made from"),
        (["classify", run, data, "--precision", "int8", "--device", "cuda"], "runs on the CPU"),
        (["classify", str(broken), data], "burnish verify"),
        (["train", data, *out, "--recipe", "classify", "--model", folder], "neither trained nor converted"),
    ]:
        assert main(words) == 2
        assert cure in capsys.readouterr().err
