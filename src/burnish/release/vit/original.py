"""A checkpoint in the implementation that it came from, loaded from its own keys and not through burnish's."""

import math
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from burnish.files import read_json
from burnish.models.pretrained import load_strictly
from burnish.models.vit.stock import STOCK_CLASSES
from burnish.models.vit.weights import Weights
from burnish.release.vit.timm import foreign_to_timm, without_weights


class Original(NamedTuple):
    model: nn.Module
    tokens: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From pixels to the class token and the patch tokens, after the final norm."""


Opener = Callable[[Weights], Original]


def choose_original(weights: Weights, arch: str | None, *, is_checkpoint: bool) -> tuple[Opener, str]:
    """How to open the most independent implementation that is installed, and its name in words."""
    kind = read_json(weights.folder / "config.json").get("model_type") if weights.folder else None
    if kind in STOCK_CLASSES:
        return _stock, f"transformers' {STOCK_CLASSES[kind]}, loaded from the source"
    if is_checkpoint or str(kind).startswith("burnish"):
        return own_network, "burnish's own ViT, the class that it was trained as"

    if weights.layout == "transformers":
        lack = "the file has no config.json for transformers"
    elif find_spec("timm") is None:
        lack = 'timm is not installed: in your clone of burnish, run pip install ".[timm]"'
    elif obstacles := foreign_to_timm(weights.architecture, weights.tensors):
        lack = f"timm has no {' or '.join(obstacles)}"
    else:
        try:
            model = _timm(weights, arch).model
        except (RuntimeError, KeyError, TypeError):
            lack = "timm cannot load these keys"
        else:
            through = "" if weights.layout == "timm" else " through timm's converter (Meta's code is not installed)"
            return partial(_timm, arch=arch), f"timm's {type(model).__name__}, loaded strictly{through}"
    return own_network, f"burnish's own ViT, which shares the release's reading of the keys ({lack})"


def own_network(weights: Weights) -> Original:
    model = weights.model()
    return Original(model, lambda pixels: model(pixels)[::2])


def _stock(weights: Weights) -> Original:
    from transformers import AutoModel

    assert weights.folder
    model = load_strictly(AutoModel, weights.folder)
    prefix = 1 + getattr(model.config, "num_register_tokens", 0)
    return Original(model, lambda pixels: _split(model(pixel_values=pixels).last_hidden_state, prefix))


def _timm(weights: Weights, arch: str | None) -> Original:
    from timm import layers
    from timm.models import eva, vision_transformer

    # Only what shapes cannot tell is shared with the release. A size that is wrong fails the strict load.
    told, state = weights.architecture, _unchunked(weights.as_found)
    width, registers, gated = told.embed_dim, told.n_storage_tokens, told.ffn_layer == "swiglu"
    sizes: dict[str, Any] = {
        "patch_size": told.patch_size,
        "embed_dim": width,
        "depth": told.depth,
        "num_heads": told.num_heads,
        "qkv_bias": told.qkv_bias,
        "norm_layer": partial(nn.LayerNorm, eps=told.norm_eps),
        "dynamic_img_size": True,
        "global_pool": "token",
        **({"init_values": 1.0} if told.layerscale else {}),
    }
    if told.pos_embed_grid:
        if "register_tokens" in state:  # timm's converter adds these two, and must not do so in 16 bits
            state["cls_token"] = state["cls_token"].float()
        model = without_weights(
            arch or "vit_base_patch16_224",
            img_size=told.pos_embed_grid * told.patch_size,
            mlp_ratio=(told.ffn_hidden * (1 + gated) + 0.5) / width,
            reg_tokens=registers,
            no_embed_class="register_tokens" in state or state["pos_embed"].shape[1] == told.pos_embed_grid**2,
            proj_bias=told.proj_bias,
            **({"mlp_layer": layers.SwiGLUPacked, "act_layer": nn.SiLU} if gated else {}),
            **sizes,
        )
        state = state if weights.layout == "timm" else vision_transformer.checkpoint_filter_fn(state, model)
    else:
        model = without_weights(
            arch or "vit_base_patch16_dinov3",
            mlp_ratio=(told.ffn_hidden + 0.5) / width,
            num_reg_tokens=registers,
            rope_temperature=told.pos_embed_rope_base,
            swiglu_mlp=gated,
            swiglu_align_to=1,
            **sizes,
        )
        for name in [name for name in state if name.endswith(".bias_mask")]:  # timm's converter ignores the mask
            state[name.removesuffix("_mask")] = state[name.removesuffix("_mask")] * state[name]
        state = state if weights.layout == "timm" else eva.checkpoint_filter_fn(state, model)
    model.load_state_dict(state, strict=True, assign=True)

    def tokens(pixels: Tensor) -> tuple[Tensor, Tensor]:
        if not told.pos_embed_grid or told.pos_embed_antialias:
            return _split(model.forward_features(pixels), model.num_prefix_tokens)
        # timm always antialiases, so it is handed a table that needs no resizing.
        table, embedding = model.pos_embed.data, model.patch_embed
        grid = [side // told.patch_size for side in pixels.shape[2:]]
        prefix = table.shape[1] - math.prod(embedding.grid_size)
        stored, embedding.grid_size = embedding.grid_size, tuple(grid)
        model.pos_embed.data = layers.resample_abs_pos_embed(table, grid, stored, prefix, antialias=False)
        features = model.forward_features(pixels)
        model.pos_embed.data, embedding.grid_size = table, stored
        return _split(features, model.num_prefix_tokens)

    return Original(model, tokens)


def _unchunked(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """DINOv2's trainer groups its blocks in chunks, which timm's converter does not know."""
    return {re.sub(r"^blocks\.\d+\.(\d+\.)", r"blocks.\1", name): tensor for name, tensor in state.items()}


def _split(tokens: torch.Tensor, prefix: int) -> tuple[Tensor, Tensor]:
    return tokens[:, 0], tokens[:, prefix:]
