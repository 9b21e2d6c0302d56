import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

import burnish
from burnish.errors import InputError
from tests.models.vit.small import perturbed
from tests.recipes.dino.by_hand import pretrained
from tests.recipes.dino.tiny import write_data


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return pretrained(tmp_path_factory.mktemp("backbone") / "model", pos_embed_grid=0, n_storage_tokens=3)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return sorted(write_data(tmp_path_factory.mktemp("images"), each=3, labelled=False).iterdir())


def test_both_views_are_the_stock_models(folder, paths):
    pixels = AutoImageProcessor.from_pretrained(folder)(images=list(map(Image.open, paths)), return_tensors="pt")
    tokens = AutoModel.from_pretrained(folder)(**pixels).last_hidden_state.detach()
    model = burnish.load(folder, precision="fp32")
    np.testing.assert_allclose(model.embed(paths[0].parent), tokens[:, 0], atol=1e-4)
    joined = torch.cat([tokens[:, 0], tokens[:, 4:].mean(1)], dim=1)
    np.testing.assert_allclose(model.embed(paths, view="cls_mean"), joined, atol=1e-4)


def test_a_timm_folder_is_used_with_its_own_preprocessing(paths, tmp_path):
    timm = pytest.importorskip("timm")
    size = {"embed_dim": 32, "depth": 1, "num_heads": 2, "img_size": 28}
    theirs = perturbed(timm.create_model("vit_small_patch14_reg4_dinov2", **size))
    theirs.pretrained_cfg |= {"input_size": (3, 28, 28), "crop_pct": 0.875, "mean": (0.7, 0.6, 0.5)}
    timm.models._hub.save_for_hf(theirs, tmp_path, model_args=size, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    expected = theirs(transform(Image.open(paths[0]))[None]).detach()
    np.testing.assert_allclose(burnish.load(tmp_path, precision="fp32").embed(paths[0]), expected, atol=0.02)


def test_search_ranks_by_cosine_from_files_and_from_pictures(folder, paths):
    model = burnish.load(folder, precision="fp32")
    vectors = torch.from_numpy(model.embed(paths))
    cosines, rows = torch.cosine_similarity(vectors[4:5], vectors).topk(3)
    for images, query in ((paths, paths[4]), (list(map(Image.open, paths)), Image.open(paths[4]))):
        found = model.search(images, query, top=3)
        assert [hit["path"] for hit in found] == [str(paths[row]) for row in rows]
        assert [hit["score"] for hit in found] == pytest.approx(cosines.tolist(), abs=1e-3)
    assert len(model.search(paths, paths[0], top=99)) == len(paths)


def test_bad_requests_say_what_to_do(folder, paths):
    model = burnish.load(folder)
    with pytest.raises(InputError, match="searches by an example image"):
        model.search(paths, "a dog on a beach " * 40)
    with pytest.raises(InputError, match="Choose cls or cls_mean"):
        model.embed(paths, view="mean")
    with pytest.raises(InputError, match=r"gone\.png"):
        model.search([*paths, paths[0].with_name("gone.png")], paths[0])
