"""transformers' classes for this network: reading their configuration, and writing a folder that they load."""

import math
import re
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.errors import InputError
from burnish.files import write_json
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.sizes import feed_forward_width

STOCK_CLASSES = {
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
}

# The names in the files. In memory, transformers has others.
_SHARED_NAMES = [
    (r"^(cls|mask)_token$", r"embeddings.\1_token"),
    (r"^storage_tokens$", "embeddings.register_tokens"),
    (r"\.ls([12])\.gamma$", r".layer_scale\1.lambda1"),
]
_DINOV2_NAMES = [
    (r"^pos_embed$", "embeddings.position_embeddings"),
    (r"^patch_embed\.proj\.", "embeddings.patch_embeddings.projection."),
    (r"^norm\.", "layernorm."),
    (r"^blocks\.", "encoder.layer."),
    (r"\.attn\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.attn\.proj\.", ".attention.output.dense."),
    (r"\.mlp\.w1\.", ".mlp.weights_in."),
    (r"\.mlp\.w3\.", ".mlp.weights_out."),
]
_DINOV3_NAMES = [
    (r"^patch_embed\.proj\.", "embeddings.patch_embeddings."),
    (r"^blocks\.", "layer."),
    (r"\.attn\.(q|k|v)(uery|ey|alue)\.", r".attention.\1_proj."),
    (r"\.attn\.proj\.", ".attention.o_proj."),
    (r"\.mlp\.w1\.", ".mlp.gate_proj."),
    (r"\.mlp\.(w2|fc1)\.", ".mlp.up_proj."),
    (r"\.mlp\.(w3|fc2)\.", ".mlp.down_proj."),
]


def stated_by_config(config: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The fields of `Architecture` that a stock class's `config.json` gives and shapes do not."""
    kind = config["model_type"]
    rotary = kind == "dinov3_vit"
    if not config.get("use_swiglu_ffn"):
        activation, wanted = config.get("hidden_act", "gelu"), "silu" if config.get("use_gated_mlp") else "gelu"
        if activation != wanted:
            raise InputError(
                f'{where}: "hidden_act" is "{activation}", and this vision transformer has only "{wanted}".'
            )
    stated = {
        "depth": config.get("num_hidden_layers", 12),
        "num_heads": config.get("num_attention_heads", 6 if rotary else 12),
        "norm_eps": config.get("layer_norm_eps", 1e-5 if rotary else 1e-6),
        "norm_layer": "layernorm",
        "layerscale": config.get("layerscale_value") or 1.0,
        "n_storage_tokens": config.get("num_register_tokens", 4 if kind == "dinov2_with_registers" else 0),
    }
    if not rotary:
        return stated | {
            "pos_embed_antialias": kind == "dinov2_with_registers",
            "qkv_bias": config.get("qkv_bias", True),
        }
    return stated | {
        "pos_embed_rope_base": config.get("rope_theta", 100.0),
        "pos_embed_rope_shift_coords": config.get("pos_embed_shift"),
        "pos_embed_rope_jitter_coords": config.get("pos_embed_jitter"),
        "pos_embed_rope_rescale_coords": config.get("pos_embed_rescale", 2.0),
    }


def stock_obstacles(architecture: Architecture) -> list[str]:
    """The options that no stock class can express. A missing bias or gain is no obstacle: it is written as 0 or 1."""
    learned = bool(architecture.pos_embed_grid)
    obstacles = {
        "RMSNorm": architecture.norm_layer != "layernorm",
        "a separate norm for the class token": architecture.untie_cls_and_patch_norms,
        "a shortest RoPE period other than 1": not learned and _rope_base(architecture) is None,
        "RoPE coordinates that keep the aspect ratio": not learned
        and architecture.pos_embed_rope_normalize_coords != "separate",
        "a feed-forward width that no whole ratio gives": learned and _whole_ratio(architecture) is None,
        "storage tokens with a position table that is not antialiased": learned
        and architecture.n_storage_tokens > 0
        and not architecture.pos_embed_antialias,
    }
    return [name for name, applies in obstacles.items() if applies]


def stock_type(architecture: Architecture) -> str:
    """The key in `STOCK_CLASSES`. The class with registers is the one that antialiases, and may have no register."""
    if not architecture.pos_embed_grid:
        return "dinov3_vit"
    return "dinov2_with_registers" if architecture.pos_embed_antialias else "dinov2"


def stock_config(architecture: Architecture, image_size: int = 224) -> dict[str, Any]:
    kind, gated = stock_type(architecture), architecture.ffn_layer == "swiglu"
    config = {
        "model_type": kind,
        "architectures": [STOCK_CLASSES[kind]],
        "transformers_version": version("transformers"),
        "hidden_size": architecture.embed_dim,
        "num_hidden_layers": architecture.depth,
        "num_attention_heads": architecture.num_heads,
        "patch_size": architecture.patch_size,
        "num_channels": 3,
        "layer_norm_eps": architecture.norm_eps,
    }
    if kind != "dinov2":
        config["num_register_tokens"] = architecture.n_storage_tokens
    if architecture.pos_embed_grid:
        return config | {
            "image_size": architecture.pos_embed_grid * architecture.patch_size,  # it sizes the table
            "hidden_act": "gelu",
            "mlp_ratio": _whole_ratio(architecture),
            "use_swiglu_ffn": gated,
            "qkv_bias": architecture.qkv_bias,
        }
    return config | {
        "image_size": image_size,
        "hidden_act": "silu" if gated else "gelu",
        "intermediate_size": architecture.ffn_hidden,
        "use_gated_mlp": gated,
        "query_bias": architecture.qkv_bias,
        "key_bias": architecture.qkv_bias and not architecture.mask_k_bias,
        "value_bias": architecture.qkv_bias,
        "proj_bias": architecture.proj_bias,
        "mlp_bias": architecture.ffn_bias,
        "rope_theta": _rope_base(architecture),
        "pos_embed_shift": architecture.pos_embed_rope_shift_coords,
        "pos_embed_jitter": architecture.pos_embed_rope_jitter_coords,
        "pos_embed_rescale": architecture.pos_embed_rope_rescale_coords,
    }


def stock_tensors(architecture: Architecture, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our tensors as the stock class's file holds them. The local crops' norm is left out: only training uses it."""
    learned, like = bool(architecture.pos_embed_grid), ours["cls_token"]
    tensors = {name: tensor for name, tensor in ours.items() if not name.startswith("local_cls_norm.")}
    if stock_type(architecture) != "dinov2":
        tensors.setdefault("storage_tokens", like[:, :0])
    if not learned:
        tensors["mask_token"] = tensors["mask_token"][None]
    for number in range(architecture.depth):
        block = f"blocks.{number}."
        for gain in ("ls1", "ls2"):
            tensors.setdefault(f"{block}{gain}.gamma", like.new_ones(architecture.embed_dim))
        for kind in ("weight", "bias")[: 1 + architecture.qkv_bias]:
            names = [f"{block}attn.{part}.{kind}" for part in ("query", "key", "value")]
            tensors.update(zip(names, tensors.pop(f"{block}attn.qkv.{kind}").chunk(3)))
        if architecture.qkv_bias and architecture.mask_k_bias:
            key_bias = tensors.pop(f"{block}attn.key.bias")
            if learned:
                tensors[f"{block}attn.key.bias"] = torch.zeros_like(key_bias)
        if learned:
            _fit_dinov2_block(tensors, block)
    names_in_file = _SHARED_NAMES + (_DINOV2_NAMES if learned else _DINOV3_NAMES)
    renamed = {}
    for name, tensor in tensors.items():
        for pattern, replacement in names_in_file:
            name = re.sub(pattern, replacement, name)
        renamed[name] = tensor
    return renamed


def write_stock(folder: Path, architecture: Architecture, tensors: Mapping[str, Tensor], image_size: int = 224) -> None:
    """Write `config.json` and `model.safetensors`, in the tensors' own type."""
    if obstacles := stock_obstacles(architecture):
        raise InputError(f"No stock transformers class has {' or '.join(obstacles)}.")
    write_model_files(folder, stock_config(architecture, image_size), stock_tensors(architecture, tensors))


def write_model_files(folder: Path, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    write_json(folder / "config.json", {**config, "dtype": dtype})
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(plain, folder / "model.safetensors", metadata={"format": "pt"})


def _fit_dinov2_block(tensors: dict[str, Tensor], block: str) -> None:
    """The DINOv2 classes always have these biases, and pack a SwiGLU's first two layers, the gate first."""
    for layer in ("attn.proj", "mlp.fc1", "mlp.fc2", "mlp.w1", "mlp.w2", "mlp.w3"):
        if (weight := tensors.get(f"{block}{layer}.weight")) is not None:
            tensors.setdefault(f"{block}{layer}.bias", weight.new_zeros(len(weight)))
    for kind in ("weight", "bias"):
        if (second := tensors.pop(f"{block}mlp.w2.{kind}", None)) is not None:
            tensors[f"{block}mlp.w1.{kind}"] = packed(tensors[f"{block}mlp.w1.{kind}"], second)


def packed(first: Tensor, second: Tensor) -> Tensor:
    """The rows of both. Halves of one tensor are joined without a copy, which for a ViT-g would take 2 GB."""
    follows = second.data_ptr() == first.data_ptr() + first.nbytes and first.is_contiguous() and second.is_contiguous()
    if follows and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr():
        return first.as_strided((len(first) + len(second), *first.shape[1:]), first.stride())
    return torch.cat([first, second])


def _rope_base(architecture: Architecture) -> float | None:
    shortest, longest = architecture.pos_embed_rope_min_period, architecture.pos_embed_rope_max_period
    if not (shortest and longest):
        return architecture.pos_embed_rope_base
    count = architecture.head_dim // 4
    return math.pow(longest, count / max(count - 1, 1)) if shortest == 1 else None


def _whole_ratio(architecture: Architecture) -> int | None:
    width, hidden, layer = architecture.embed_dim, architecture.ffn_hidden, architecture.ffn_layer
    ratios = range(1, 2 * hidden // width + 2)
    return next((ratio for ratio in ratios if feed_forward_width(width, ratio, layer) == hidden), None)
