"""timm: what a name in its registry says about a checkpoint, and our tensors as a folder that it loads."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from burnish.data.preprocessing import Preprocessing
from burnish.errors import InputError, import_extra
from burnish.files import write_json
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.stock import packed


@dataclass(frozen=True)
class TimmEntry:
    vit: dict[str, Any]
    """As `vit` settings."""
    side: int
    crop_share: float
    resample: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def timm_entry(name: str) -> TimmEntry:
    timm = import_extra("timm", "timm", "--arch")
    if ":" in name or not timm.is_model(name):  # with a colon, timm would fetch it
        nearest = get_close_matches(name, timm.list_models("*vit*"), n=1, cutoff=0)[0]
        raise InputError(f'--arch: timm has no model "{name}". Did you mean {nearest}?')
    try:
        model = without_weights(name)
    except RuntimeError as error:  # an unknown tag after the dot
        raise InputError(f"--arch: {error}") from error
    if type(model).__name__ not in ("VisionTransformer", "Eva"):
        raise InputError(f"--arch: {name} is not a plain vision transformer. Name one such as vit_base_patch16_224.")
    block, usual = model.blocks[0], model.pretrained_cfg
    vit = {
        "embed_dim": model.embed_dim,
        "depth": len(model.blocks),
        "num_heads": block.attn.num_heads,
        "patch_size": model.patch_embed.patch_size[0],
        "norm_eps": block.norm1.eps,
    }
    # Labs add gains and registers to an entry that lacks them, so only their presence is stated.
    if any("gamma" in key for key in block.state_dict()):
        vit["layerscale"] = 1e-5
    if model.num_prefix_tokens > 1:
        vit["n_storage_tokens"] = model.num_prefix_tokens - 1
    resample = Image.Resampling[usual["interpolation"].upper()].value
    return TimmEntry(vit, usual["input_size"][-1], usual["crop_pct"], resample, usual["mean"], usual["std"])


def without_weights(name: str, **arguments: Any) -> Any:
    """A timm backbone whose parameters take no memory until they are assigned."""
    import timm

    with _parameters_on_meta():
        return timm.create_model(name, num_classes=0, **arguments).eval()


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real, since no checkpoint holds those that a model computes."""
    hook = nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, parameter: nn.Parameter(parameter.to("meta"))  # type: ignore[arg-type]
    )
    try:
        yield
    finally:
        hook.remove()


_SIZE_NAMES = {384: "small", 1024: "large"}
_ROTARY_NAMES = [
    (r"\.ls([12])\.gamma$", r".gamma_\1"),
    (r"\.mlp\.w1\.", ".mlp.fc1_g."),
    (r"\.mlp\.w2\.", ".mlp.fc1_x."),
]


def foreign_to_timm(architecture: Architecture, tensors: Mapping[str, Tensor]) -> list[str]:
    """The options that timm's classes do not have."""
    rotary = not architecture.pos_embed_grid
    key_biases = (tensor.chunk(3)[1] for name, tensor in tensors.items() if name.endswith("attn.qkv.bias"))
    obstacles = {
        "RMSNorm": architecture.norm_layer != "layernorm",
        "separate norm for the class token": architecture.untie_cls_and_patch_norms,
        "RoPE periods without a base": rotary and architecture.pos_embed_rope_base is None,
        "RoPE coordinates that keep the aspect ratio": rotary
        and architecture.pos_embed_rope_normalize_coords != "separate",
        "bias on keys together with RoPE": rotary
        and not architecture.mask_k_bias
        and any(bias.any() for bias in key_biases),
    }
    return [name for name, applies in obstacles.items() if applies]


def timm_obstacles(architecture: Architecture, tensors: Mapping[str, Tensor]) -> list[str]:
    """Those, and what a config.json cannot ask of them."""
    epsilons = (1e-6,) if architecture.pos_embed_grid else (1e-6, 1e-5)
    odd = [] if architecture.norm_eps in epsilons else [f"setting for a norm epsilon of {architecture.norm_eps:g}"]
    return foreign_to_timm(architecture, tensors) + odd


def write_timm(
    folder: Path,
    architecture: Architecture,
    ours: Mapping[str, Tensor],
    head: Mapping[str, Tensor] | None,
    preprocessing: Preprocessing,
) -> None:
    """A position table must already have the size that is served."""
    name, arguments = _learned_model(architecture) if architecture.pos_embed_grid else _rotary_model(architecture)
    side, resize = preprocessing.size[0], preprocessing.resize
    resized = resize if isinstance(resize, int) else resize[0]
    crop_share = side / resized
    config = {
        "architecture": name,
        "num_classes": 0,
        "num_features": architecture.embed_dim,
        "global_pool": "token",
        "model_args": {
            "img_size": side,
            "patch_size": architecture.patch_size,
            "embed_dim": architecture.embed_dim,
            "depth": architecture.depth,
            "num_heads": architecture.num_heads,
            "qkv_bias": architecture.qkv_bias,
            "global_pool": "token",
            "init_values": 1e-5 if architecture.layerscale else None,
            **arguments,
        },
        "pretrained_cfg": {
            "input_size": [3, side, side],
            "fixed_input_size": bool(architecture.pos_embed_grid),
            "interpolation": Image.Resampling(preprocessing.resample).name.lower(),
            # timm rounds side / crop_pct down.
            "crop_pct": crop_share if math.floor(side / crop_share) == resized else side / (resized + 0.5),
            "crop_mode": "center" if isinstance(resize, int) else "squash",
            "mean": list(preprocessing.mean),
            "std": list(preprocessing.std),
            "num_classes": 0,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    write_json(folder / "config.json", config)
    tensors = _timm_tensors(architecture, ours) | {f"head.{key}": tensor for key, tensor in (head or {}).items()}
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def _learned_model(architecture: Architecture) -> tuple[str, dict[str, Any]]:
    """Only the giant entries have a SwiGLU, and JSON cannot name one."""
    gated, registers = architecture.ffn_layer == "swiglu", architecture.n_storage_tokens
    size = "giant" if gated else _SIZE_NAMES.get(architecture.embed_dim, "base")
    ratio = _ratio(architecture.ffn_hidden * (1 + gated), architecture.embed_dim)
    arguments = {"mlp_ratio": ratio, "reg_tokens": registers, "no_embed_class": registers > 0}
    return f"vit_{size}_patch14_{'reg4_' * bool(registers)}dinov2", arguments


def _rotary_model(architecture: Architecture) -> tuple[str, dict[str, Any]]:
    """The entry decides the norm's epsilon, which JSON cannot. All else is given."""
    dinov3 = f"vit_{_SIZE_NAMES.get(architecture.embed_dim, 'base')}_patch16_dinov3"
    return dinov3 if architecture.norm_eps == 1e-5 else "eva_giant_patch14_224", {
        "mlp_ratio": _ratio(architecture.ffn_hidden, architecture.embed_dim),
        "swiglu_mlp": architecture.ffn_layer == "swiglu",
        "swiglu_align_to": 1,
        "num_reg_tokens": architecture.n_storage_tokens,
        "dynamic_img_size": True,
        "use_abs_pos_emb": False,
        "use_rot_pos_emb": True,
        "rope_type": "dinov3",
        "rope_temperature": architecture.pos_embed_rope_base,
        "rope_rotate_half": True,
        "use_fc_norm": False,
    }


def _ratio(hidden: int, width: int) -> float:
    """timm rounds width * ratio down."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width


def _timm_tensors(architecture: Architecture, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {name: tensor for name, tensor in ours.items() if not name.startswith(("mask_token", "local_cls_norm."))}
    for name in [name for name in tensors if re.search(r"\.(attn\.proj|mlp\.\w+)\.weight$", name)]:
        tensors.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(tensors[name])))
    if architecture.pos_embed_grid and architecture.n_storage_tokens:  # such models' tables cover only the patches
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        tensors["pos_embed"] = tensors["pos_embed"][:, 1:]

    names = [(r"^storage_tokens$", "reg_token"), (r"\.mlp\.w3\.", ".mlp.fc2.")]
    if architecture.pos_embed_grid:
        for name in [name for name in tensors if ".mlp.w1." in name]:
            tensors[name.replace(".w1.", ".fc1.")] = packed(
                tensors.pop(name), tensors.pop(name.replace(".w1.", ".w2."))
            )
    else:
        names += _ROTARY_NAMES
        for name in [name for name in tensors if name.endswith(".qkv.bias")]:
            query, _, value = tensors.pop(name).chunk(3)
            tensors |= {name.replace("qkv.bias", "q_bias"): query, name.replace("qkv.bias", "v_bias"): value}
    for pattern, replacement in names:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors
