"""Small checkpoints as their owners save them, and what they compute, with none of burnish's code."""

import re
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from tests.models.vit.small import perturbed

timm = pytest.importorskip("timm")

WIDTH, SIDE = 128, 16  # two heads of 64, which is what burnish assumes
PLAIN, DINOV2, REGISTERS = "vit_small_patch16_224", "vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"
GIANT, DINOV3 = "vit_giant_patch14_reg4_dinov2", "vit_small_plus_patch16_dinov3_qkvb"
SIZE = {"embed_dim": WIDTH, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": SIDE}
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class Lab:
    """Somebody's timm model, with or without a refine head."""

    model: torch.nn.Module
    head: dict | None = None

    def flat(self):
        return {**self.model.state_dict(), **{f"head.{name}": held for name, held in (self.head or {}).items()}}

    def save(self, path):
        torch.save(self.flat(), path)
        return path

    @torch.no_grad()
    def embed(self, image, colours=IMAGENET):
        mean, std = torch.tensor(colours)
        pixels = (torch.tensor(np.asarray(image)) / 255 - mean) / std
        cls = self.model.forward_features(pixels.permute(2, 0, 1)[None])[:, 0]
        return through_head(self.head, cls[0])[None] if self.head else cls


@torch.no_grad()
def lab(name=GIANT, *, head=False, seed=0, **options):
    model = perturbed(timm.create_model(name, **{"num_classes": 0} | SIZE | options), seed)
    for key, tensor in model.named_parameters():
        if key.startswith(("cls_token", "reg_token", "pos_embed", "patch_embed")):
            tensor *= 0.1  # small, as in trained models, where the norm's epsilon matters
    return Lab(model, random_head(model.embed_dim) if head else None)


def random_head(width, atoms=3, rank=2, hidden=8):
    shapes = {"P": (atoms, width, rank), "Q": (atoms, width, rank)}
    for name, out in (("mix", atoms), ("shift", width)):
        shapes |= {f"{name}.0.weight": (hidden, width), f"{name}.0.bias": (hidden,)}
        shapes |= {f"{name}.2.weight": (out, hidden), f"{name}.2.bias": (out,)}
    random = torch.Generator().manual_seed(1)
    return {name: 0.15 * torch.randn(shape, generator=random) for name, shape in shapes.items()}


def through_head(head, embedding):
    def two_layers(name):
        hidden = functional.gelu(head[f"{name}.0.weight"] @ embedding + head[f"{name}.0.bias"])
        return head[f"{name}.2.weight"] @ hidden + head[f"{name}.2.bias"]

    refined = embedding + two_layers("shift")
    for atom, weight in enumerate(two_layers("mix")):
        refined = refined + weight * head["Q"][atom] @ (head["P"][atom].T @ embedding)
    return refined


def renamed(state, *rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def as_metas_dinov2(model):
    state = {**model.state_dict(), "mask_token": torch.ones(1, WIDTH)}
    if "reg_token" in state:  # Meta's table has a row for the class token
        row = torch.full((1, 1, WIDTH), 0.01)
        state["pos_embed"], state["cls_token"] = torch.cat([row, state["pos_embed"]], 1), state["cls_token"] - row
    gated = [(r"mlp\.fc1", "mlp.w12"), (r"mlp\.fc2", "mlp.w3")] if hasattr(model.blocks[0].mlp, "chunk_dim") else []
    return renamed(state, ("^reg_token", "register_tokens"), *gated)


def as_metas_dinov3(model):
    state = {**model.state_dict(), "mask_token": torch.ones(1, WIDTH)}
    state["rope_embed.periods"] = (100 ** (torch.arange(16) / 16)).bfloat16()
    for number in range(2):
        stem = f"blocks.{number}.attn."
        query, value = state.pop(f"{stem}q_bias"), state.pop(f"{stem}v_bias")
        state[f"{stem}qkv.bias"] = torch.cat([query, torch.ones(WIDTH), value])
        state[f"{stem}qkv.bias_mask"] = torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(WIDTH)
    names = [("^reg_token", "storage_tokens"), (r"gamma_(\d)", r"ls\1.gamma")]
    return renamed(state, *names, ("fc1_g", "w1"), ("fc1_x", "w2"), ("fc2", "w3"))


def photo(width=SIDE, height=SIDE):
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))


def run_snippet(release, image):
    """The variables that the card's example leaves."""
    snippet = re.search(r"```python\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    picture = release.parent / "photo.jpg"
    image.save(picture, "PNG")
    names = {}
    exec(snippet.replace('path = "."', f"path = {str(release)!r}").replace('"photo.jpg"', repr(str(picture))), names)
    return names
