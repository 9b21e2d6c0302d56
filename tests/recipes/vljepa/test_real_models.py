import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

import burnish
from burnish.data.scenes import write_boards, write_scenes
from burnish.errors import MachineError
from burnish.models.pretrained import local_folder

pytestmark = pytest.mark.slow


def downloaded(name):
    try:
        return local_folder(name)
    except MachineError as error:
        pytest.skip(str(error))


def test_step_0_of_base_is_stock_siglip_2(tmp_path):
    folder = downloaded("google/siglip2-base-patch16-224")
    images = [Image.open(path) for path in write_scenes(tmp_path / "scenes", train=2, val=1).glob("train/*.png")]
    texts = ["Two Red circles", "a photo of a dog"]
    ours = burnish.load(folder, device="cpu", precision="fp32")
    image_vectors, text_vectors = ours.embed(images), ours.embed_texts(texts)
    del ours

    lowered, padding = [text.lower() for text in texts], {"padding": "max_length", "max_length": 64}
    inputs = AutoProcessor.from_pretrained(folder)(images=images, text=lowered, return_tensors="pt", **padding)
    with torch.no_grad():
        stock = AutoModel.from_pretrained(folder)(**inputs)
    np.testing.assert_allclose(image_vectors, stock.image_embeds, atol=1e-5)
    np.testing.assert_allclose(text_vectors, stock.text_embeds, atol=1e-5)


def test_small_learns_drawn_scenes_and_its_release_verifies(tmp_path):
    for name in ("facebook/dinov2-small", "sentence-transformers/all-MiniLM-L6-v2"):
        downloaded(name)
    scenes = write_boards(tmp_path / "scenes", train=250, val=80)
    frozen = {"tuning.image_blocks": 0, "train.batch_size": 256}  # as in the demo; tuning would take minutes
    summary = burnish.train(scenes, tmp_path / "run", preset="small", max_steps=150, settings=frozen).summary
    assert summary["verified"]
    assert summary["verdict"] == "better"
