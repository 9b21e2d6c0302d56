"""What a card says of the models that a release was made from."""

import shutil

import pytest
from huggingface_hub import metadata_load

import burnish
from burnish.release.lineage import Base, carry_over, hub_metadata
from tests.models.tiny_text import save_tiny_model
from tests.recipes.seq2seq.tiny import write_data

DINOV3 = "license: other\nlicense_name: dinov3-license\nlicense_link: https://example.org/terms"


def base(folder, front_matter):
    folder.mkdir(exist_ok=True)
    (folder / "README.md").write_text(f"---\n{front_matter}\n---\n")
    if not (folder / "config.json").exists():
        (folder / "config.json").write_text("{}")
    return str(folder)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        (["license: gemma"], {"license": "gemma"}),
        (["license: gpl-3.0", "license: gpl-3.0"], {"license": "gpl-3.0"}),
        (["license: [mit, cc-by-nc-4.0]", "license: mit"], {"license": ["mit", "cc-by-nc-4.0"]}),
        (["license: Our Lab's Terms"], {"license": "other", "license_name": "our-lab-s-terms"}),
        ([DINOV3], {"license": "other", "license_name": "dinov3-license", "license_link": "https://example.org/terms"}),
        (["license: mit", "tags: [x]"], {}),
    ],
)
def test_licences_become_ids_that_the_hub_takes(stated, expected, tmp_path):
    names = [base(tmp_path / str(number), front) for number, front in enumerate(stated)]
    assert hub_metadata(carry_over(names, tmp_path / "out"), "finetune") == expected


def test_only_models_on_the_hub_are_named_with_their_relation():
    bases = [Base(name="lab/model", on_hub=True), Base(name="mine", on_hub=False)]
    assert hub_metadata(bases, "quantized") == {"base_model": ["lab/model"], "base_model_relation": "quantized"}


def test_the_licence_and_the_figures_follow_a_model_into_each_format_after_its_base_has_gone(tmp_path):
    start = save_tiny_model("t5", tmp_path / "start")
    base(start, DINOV3)
    (start / "LICENSE.md").write_text("Pass this on.")
    run = burnish.train(write_data(tmp_path), tmp_path / "run", preset="tiny", model=start, max_steps=1)
    shutil.rmtree(start)
    burnish.export(run.path, tmp_path / "half", dtype="bf16")
    burnish.export(run.path, tmp_path / "fast", format="ctranslate2")
    for folder in (run.path / "release", tmp_path / "half", tmp_path / "fast"):
        front = metadata_load(folder / "README.md")
        assert (folder / front["license_link"]).read_text() == "Pass this on."
        assert front["license_name"] == "dinov3-license" and "pipeline_tag" not in front
        assert "Built with DINOv3" in (folder / "README.md").read_text(encoding="utf-8")
        metrics = {each["type"]: each["value"] for each in front["model-index"][0]["results"][0]["metrics"]}
        assert metrics == pytest.approx(run.summary["after"], abs=0.01)
