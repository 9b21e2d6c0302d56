"""Small vision transformers in which every tensor matters: fresh zeros, ones and tiny gains would hide mistakes."""

import torch

from burnish.config.vit import ViTSettings
from burnish.models.vit.network import VisionTransformer
from burnish.models.vit.sizes import resolve_architecture

SIZE = {"embed_dim": 32, "depth": 2, "num_heads": 2, "patch_size": 4}


@torch.no_grad()
def perturbed(model, seed=0):
    random = torch.Generator().manual_seed(seed)
    for name, tensor in model.named_parameters():
        is_gain = tensor.ndim == 1 and not name.endswith("bias")
        tensor.copy_(torch.randn(tensor.shape, generator=random) * 0.15 + is_gain)
    return model.eval()


def small_vit(**options):
    return perturbed(VisionTransformer(resolve_architecture(ViTSettings(**SIZE | options))))


def noise(height, width, samples=2, dtype=torch.float32):
    return torch.randn(samples, 3, height, width, generator=torch.Generator().manual_seed(height + width)).to(dtype)


def all_tokens(tokens):
    return torch.cat([tokens.cls[:, None], tokens.storage, tokens.patches], dim=1)
