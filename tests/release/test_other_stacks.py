"""Releases where their cards say that they work: in pipelines, in sentence-transformers, and under transformers 4."""

import os
import re
from contextlib import nullcontext

import numpy as np
import pytest
from huggingface_hub import metadata_load

import burnish
from burnish.config.recipes import BUILT_IN
from burnish.release import fresh_process
from tests.release.elsewhere import run_card
from tests.release.sources import photo

KINDS = [*BUILT_IN, "siglip", "clip", "questions", "flan", "bart", "resnet"]
TEXTS = ["A Red Circle", "x", "two dogs run along the beach, " * 30]

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def version_4():
    if not (folder := os.environ.get("BURNISH_TRANSFORMERS_4")):
        pytest.skip("`make test-slow` installs transformers 4.57 aside")
    return folder


@pytest.fixture(scope="module")
def process_with_version_4(version_4, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", version_4)
        process = fresh_process.FreshProcess(tmp_path_factory.mktemp("version-4"))
    yield process
    process.close()


@pytest.mark.parametrize("name", [*KINDS, "dinov2", "deep-classify", "deep-vljepa"])
def test_it_gives_the_verified_outputs_under_transformers_4(trained, process_with_version_4, name, monkeypatch):
    run = trained(name)
    monkeypatch.setattr(fresh_process, "started", lambda: nullcontext(process_with_version_4))
    result = burnish.verify(run.path)
    assert result.passed, "\n".join(result.lines())


@pytest.mark.parametrize("name", [*BUILT_IN, "questions"])
def test_the_cards_example_prints_the_same_with_what_it_lists_under_either_version(trained, version_4, name, tmp_path):
    printed = [run_card(trained(name).path / "release", tmp_path, first) for first in (None, version_4)]
    rounded = [re.sub(r"(\.\d{3})\d+", r"\1", each) for each in printed]
    assert printed[0] and rounded[0] == rounded[1]


@pytest.mark.parametrize("name", KINDS)
def test_a_declared_task_works_in_its_pipeline(trained, name):
    from transformers import pipeline

    release = trained(name).path / "release"
    task = metadata_load(release / "README.md").get("pipeline_tag")
    assert (task is None) == (name in ("seq2seq", "flan", "bart", "questions"))
    if task:
        labels = {"candidate_labels": TEXTS, "hypothesis_template": "{}"} if "zero-shot" in task else {}
        found = pipeline(task, str(release), trust_remote_code=True)(photo(50, 40), **labels)
        assert len(found)
        if labels:
            [ours] = burnish.load(release, precision="fp32").classify([photo(50, 40)], TEXTS)
            assert (found[0]["label"], found[0]["score"]) == (ours["text"], pytest.approx(ours["score"], abs=1e-4))


@pytest.mark.parametrize("name", ["vljepa", "siglip", "clip"])
def test_sentence_transformers_gives_burnishs_vectors_and_saves_them_again(trained, name, tmp_path):
    from sentence_transformers import SentenceTransformer

    release, images = trained(name).path / "release", [photo(50, 40), photo(20, 33)]
    ours, theirs = burnish.load(release, precision="fp32"), SentenceTransformer(str(release), trust_remote_code=True)
    expected = np.concatenate([ours.embed(images), ours.embed_texts(TEXTS)])
    np.testing.assert_allclose(np.concatenate([theirs.encode(images), theirs.encode(TEXTS)]), expected, atol=1e-5)
    np.testing.assert_allclose(theirs.encode(TEXTS[0]), expected[2], atol=1e-5)
    images[0].save(tmp_path / "photo.png")
    np.testing.assert_allclose(theirs.encode(str(tmp_path / "photo.png")), expected[0], atol=1e-5)
    theirs.save(str(tmp_path / "saved"), create_model_card=False)
    again = SentenceTransformer(str(tmp_path / "saved"), trust_remote_code=True)
    np.testing.assert_allclose(again.encode(images), expected[:2], atol=1e-5)
