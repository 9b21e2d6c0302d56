import pytest
import torch

from burnish.config.vit import ViTSettings
from burnish.models.split import load_vit
from burnish.recipes.classify.inputs import choose_preprocessing
from burnish.recipes.classify.settings import InputSettings
from burnish.recipes.classify.task import chosen_patches


def test_a_small_spot_stays_in_view_and_the_rest_varies():
    torch.manual_seed(0)
    samples, prefix, patches, count = 400, 3, 100, 20
    activations = (5 + torch.randn(1, prefix + patches, 8)).repeat(samples, 1, 1)
    activations[:, :prefix] = -100  # the class token and the registers are no patches
    activations[:, prefix + 17] = 0
    kept = chosen_patches(activations, torch.rand(samples, patches), count)
    assert all(len(set(row)) == count for row in kept.tolist())
    assert (kept == 17).any(dim=1).float().mean() > 0.8  # by chance alone, a fifth
    assert len(kept.unique()) > 2 * count


def test_before_the_embedding_chance_alone_chooses():
    draws = torch.tensor([[0.1, 0.9, 0.5, 0.7]])
    assert chosen_patches(torch.rand(1, 3, 16, 16), draws, 2).tolist() == [[1, 3]]


@pytest.mark.parametrize(
    ("own", "chosen"),
    [((28, 28), (112, 112)), ((160, 160), (112, 112)), ((180, 180), (224, 224)), ((4000, 1000), (112, 448))],
)
def test_the_size_follows_the_images(own, chosen):
    backbone = load_vit(None, ViTSettings(embed_dim=16, depth=1, num_heads=2, patch_size=14, pos_embed_grid=4))
    assert choose_preprocessing(InputSettings(), backbone, None, [own]).size == chosen
