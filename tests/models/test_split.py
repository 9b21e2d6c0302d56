import numpy as np
import pytest
import torch
from PIL import Image

import burnish
from burnish.data.preprocessing import Preprocessing
from burnish.errors import InputError
from burnish.hardware import choose_machine
from burnish.inference.activations import FrozenFront
from burnish.models.split import SplitViT, load_backbone
from tests.models.backbones import save_backbone
from tests.models.vit.small import all_tokens, noise, small_vit


def with_patch_mean(prefix):
    return lambda out: torch.cat([out.pooler_output, out.last_hidden_state[:, prefix:].mean(1)], 1)


POOLED = {
    "dinov2": with_patch_mean(1),
    "dinov2_with_registers": with_patch_mean(3),
    "dinov3_vit": lambda out: out.pooler_output,
    "vit": lambda out: out.last_hidden_state[:, 0],
    "resnet": lambda out: out.pooler_output.flatten(1),
    "swin": lambda out: out.pooler_output,
    "timm resnet": lambda out: out,
    "timm vit": lambda out: out,
}


@pytest.mark.parametrize("kind", POOLED)
def test_the_two_parts_give_the_whole_and_only_the_tail_trains(kind, tmp_path):
    stock, side = save_backbone(kind, tmp_path), 160 if "timm" in kind else 32
    backbone, pixels = load_backbone(tmp_path), noise(side, side, 3)
    for tuned in (0, len(backbone.all_blocks()), 1):
        backbone.split(tuned, (side, side))
        torch.testing.assert_close(backbone(pixels), POOLED[kind](stock(pixels)), atol=1e-4, rtol=1e-4)
    before, activations = {name: each.clone() for name, each in backbone.state_dict().items()}, backbone.front(pixels)
    assert bool(backbone.droppable_tokens) == ("vit" in kind or "dino" in kind)
    if patches := backbone.droppable_tokens:
        shuffled = torch.rand(3, patches).argsort(1)
        torch.testing.assert_close(backbone.tail(activations, shuffled), backbone(pixels), atol=1e-4, rtol=1e-4)

    backbone.train().tail(activations).square().sum().backward()
    trained = [parameter for parameter in backbone.parameters() if parameter.requires_grad]
    assert all(parameter.grad is not None for parameter in trained)
    assert set(backbone.all_blocks()[-1].parameters()) <= set(trained)
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)  # batch norms' statistics too
    torch.optim.SGD(trained, 1.0).step()
    assert torch.equal(backbone.front(pixels), activations)


@pytest.mark.parametrize("grid", [0, 4])
def test_tokens_of_any_depth_continue_to_the_networks_own(grid):
    network, pixels = small_vit(depth=3, pos_embed_grid=grid), noise(8, 20)
    backbone = SplitViT(network, None)
    first, _ = backbone.after_blocks(backbone.embedded(pixels), 0, [1, 2], (8, 20))
    (last,) = backbone.after_blocks(first, 1, [3], (8, 20))
    torch.testing.assert_close(network.norm(last), all_tokens(network(pixels)))


def write_noise(folder, count):
    paths = [str(folder / f"{number}.png") for number in range(count)]
    for number, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)).save(path)
    return paths


def test_activations_past_the_bound_are_computed_again_and_not_stored(tmp_path):
    backbone, preprocessing, paths = SplitViT(small_vit(), None), Preprocessing((8, 8)), write_noise(tmp_path, 5)
    backbone.split(1, (8, 8))
    front = FrozenFront(backbone, preprocessing, choose_machine("cpu", "fp32"), "small")
    inputs = front.inputs(paths, paths, front.fitting(2.5 * front.row_bytes / 1e9), "Encoding")
    assert (front.cache().folder / "rows.bin").stat().st_size == 2 * front.row_bytes
    whole = backbone(preprocessing.normalised(torch.stack([preprocessing.load(path) for path in paths])))
    for order in ([4, 0, 3, 1], [1, 0], [2]):
        found = front.tail_pass(backbone.tail, inputs).rows(order)
        torch.testing.assert_close(found, whole[order], atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", ["resnet", "vit_mae", "timm resnet"])
def test_embed_search_and_eval_take_any_backbone(kind, tmp_path):
    stock = save_backbone(kind, tmp_path / "model")
    for label in "ab":
        (tmp_path / "data" / label).mkdir(parents=True)
    paths = write_noise(tmp_path / "data" / "a", 4)
    Image.new("RGB", (32, 32), "red").save(tmp_path / "data" / "b" / "red.png")
    model = burnish.load(tmp_path / "model", precision="fp32")
    if kind == "resnet":
        pixels = torch.from_numpy(np.array(Image.open(paths[0]))).permute(2, 0, 1)[None] / 127.5 - 1
        np.testing.assert_allclose(model.embed(paths[:1]), stock(pixels).pooler_output.detach().flatten(1), atol=1e-4)
    np.testing.assert_allclose(model.embed(paths), model.embed(paths), atol=1e-5)
    assert model.search(paths, paths[2])[0]["score"] == pytest.approx(1, abs=1e-3)
    assert "knn_top1" in burnish.evaluate(tmp_path / "model", tmp_path / "data")
    with pytest.raises(InputError, match="no patch tokens"):
        model.embed(paths, "cls_mean")
