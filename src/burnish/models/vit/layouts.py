"""Read a state dict in Meta's DINOv2 or DINOv3 layout, timm's or transformers'. Its shapes give the architecture."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from burnish.config.vit import ViTSettings
from burnish.errors import InputError
from burnish.models.vit.architecture import Architecture
from burnish.models.vit.positions import rope_periods
from burnish.models.vit.sizes import chosen_options, resolve_architecture, usual_heads
from burnish.models.vit.weights import Weights, require_fit, some_of

State = dict[str, Tensor]

_WRAPPERS = ("teacher", "state_dict", "model")
_WRAPPER_NAMES = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module)\.")
_HEADS = ("head.", "dino_head.", "ibot_head.", "classifier.")
_EVA_NAMES = re.compile(r"\.(attn\.q_bias|gamma_1)$")
_PERIODS = "rope_embed.periods"
_BF16_ROUNDING = 2**-7
# With a learned position table these widths are timm's so400m, huge, giant and gigantic, and not DINOv3's sizes.
_SIXTEEN_HEADS = (1152, 1280, 1408, 1664)

# Applied in order. A key that none of them knows keeps its name, and is then refused by name.
_RENAMES = [
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.(projection\.)?", "patch_embed.proj."),
    (r"^embeddings\.", ""),
    (r"^(register_tokens|reg_token)$", "storage_tokens"),
    (r"^layernorm\.", "norm."),
    (r"^(encoder\.|model\.)?layer\.", "blocks."),
    (r"^blocks\.\d+\.(\d+)\.", r"blocks.\1."),  # DINOv2's trainer groups its blocks in chunks
    (r"\.attention\.attention\.([qkv])[a-z]+\.", r".attn.\1."),
    (r"\.(attention|attn)\.([qkv])_proj\.", r".attn.\2."),
    (r"\.attn\.([qkv])_bias$", r".attn.\1.bias"),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.(layer_scale([12])\.lambda1|gamma_([12]))$", r".ls\2\3.gamma"),
    (r"\.mlp\.(up_proj|weights_in|w12)\.", ".mlp.fc1."),
    (r"\.mlp\.(down_proj|weights_out)\.", ".mlp.fc2."),
    (r"\.mlp\.(gate_proj|fc1_g)\.", ".mlp.w1."),
    (r"\.mlp\.fc1_x\.", ".mlp.w2."),
]


def read_state(state: Any, where: str, settings: ViTSettings | None = None, stated: Mapping[str, Any] = {}) -> Weights:
    """Recognise a loaded checkpoint, bare or wrapped. `where` names it in messages.

    `stated` holds fields of `Architecture` from the checkpoint's own configuration. `settings` supply or override what
    shapes cannot tell; where they contradict the shapes, the tensors are refused by name.
    """
    settings = settings or ViTSettings()
    notes: list[str] = []
    found, heads = _backbone(_unwrapped(state, notes), where, notes)
    layout = _layout_of(found)
    if layout == "timm" and "pos_embed" in found and (odd := [name for name in found if _EVA_NAMES.search(name)]):
        raise InputError(
            f"{where} has a position table and EVA's names, such as {odd[0]}. Such models may add rotary positions, "
            "which no tensor shows and burnish's ViT does not have. Name a DINOv2, a DINOv3 or a plain ViT."
        )
    tensors = {_renamed(name): tensor for name, tensor in found.items()}
    if len(tensors) < len(found):
        twice = [name for name, count in Counter(map(_renamed, found)).items() if count > 1]
        raise InputError(f"{where} holds {some_of(twice)} twice, under different names. Keep one of each.")
    try:
        if "pos_embed" not in tensors and _needs_a_table(found, layout):
            raise KeyError("pos_embed")
        periods = tensors.pop(_PERIODS, None)
        key_bias_masked = _join_attention(tensors)
        _split_feed_forward(tensors)
        _tidy_tokens(tensors, notes)
        architecture = _architecture_of(tensors, layout, key_bias_masked, periods)
    except (KeyError, IndexError, RuntimeError, ValueError) as error:
        problem = f"it has no {error.args[0]}" if isinstance(error, KeyError) else f"its shapes disagree: {error}"
        raise InputError(
            f"{where} is not a whole DINOv2-style or DINOv3-style vision transformer: {problem}."
        ) from error

    told = set(stated) | set(chosen_options(settings))
    architecture = resolve_architecture(settings, replace(architecture, **stated))
    cure = "The architecture comes from the checkpoint: leave out any vit setting that contradicts it."
    require_fit(
        tensors, architecture, where, cure if chosen_options(settings) else "Is the file whole, and a plain ViT?"
    )
    notes += _assumptions(architecture, layout, told, periods, where)
    return Weights(architecture, tensors, layout, heads, notes, as_found=found)


def _unwrapped(state: Any, notes: list[str]) -> State:
    while isinstance(state, Mapping):
        wrapper = next((name for name in _WRAPPERS if isinstance(state.get(name), Mapping)), None)
        if wrapper is None:
            return {_WRAPPER_NAMES.sub("", str(key)): held for key, held in state.items() if isinstance(held, Tensor)}
        if others := [str(name) for name, held in state.items() if name != wrapper and _is_network(held)]:
            notes.append(f'The weights are those under "{wrapper}", and not those under {some_of(others)}.')
        state = state[wrapper]
    return {}


def _is_network(held: Any) -> bool:
    """A backbone or a refine head."""
    return isinstance(held, Mapping) and any(str(name).endswith(("cls_token", "mix.0.weight")) for name in held)


def _backbone(state: State, where: str, notes: list[str]) -> tuple[State, State]:
    """The backbone's tensors without their prefix, and the heads beside it. Of several networks, take the teacher."""
    prefixes = [found[1] for name in state if (found := re.fullmatch(r"(|.*?\.)(embeddings\.)?cls_token", name))]
    prefixes = [prefix.removesuffix("embeddings.") for prefix in prefixes]
    if not prefixes:
        raise InputError(
            f"{where} holds no vision transformer with a class token. Its tensors are: {some_of(state) or 'none'}."
        )
    prefix = prefixes[0]
    if len(prefixes) > 1:
        teachers = [name for part in ("ema", "model_ema", "teacher") for name in prefixes if part in name.split(".")]
        if not teachers:
            raise InputError(f"{where} holds several networks, under {some_of(prefixes)}. Save the one that you want.")
        prefix = teachers[0]
        notes.append(f'The checkpoint holds several networks. The weights are the teacher\'s, under "{prefix}".')
    parent = re.sub(r"(backbone|dinov2|dinov2_with_registers|dinov3_vit)\.$", "", prefix)
    backbone, heads = {}, {}
    for name, tensor in state.items():
        if name.startswith(tuple(parent + head for head in _HEADS)):
            heads[name.removeprefix(parent)] = tensor
        elif name.startswith(prefix) or len(prefixes) == 1:  # so that a stray tensor is refused, not lost
            backbone[name.removeprefix(prefix)] = tensor
    return backbone, heads


def _layout_of(state: State) -> str:
    if "embeddings.cls_token" in state:
        return "transformers"
    if "mask_token" not in state:
        return "timm"
    return "dinov2" if "pos_embed" in state else "dinov3"


def _needs_a_table(state: State, layout: str) -> bool:
    """Whether it has names that no rotary model has. Otherwise a lost position table would pass for RoPE."""
    names = r"^register_tokens$|\.w12\.|\.patch_embeddings\.projection\."
    if layout == "timm" and not {_PERIODS, "storage_tokens"} & set(state):
        names += r"|\.ls1\.|\.qkv\.bias$"
    return any(re.search(names, name) for name in state)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _blocks(tensors: State) -> list[str]:
    numbers = {int(found[1]) for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))}
    return [f"blocks.{number}." for number in sorted(numbers)]


def _join_attention(tensors: State) -> bool:
    """Make one projection of queries, keys and values. Returns whether the keys' bias is held at zero."""
    masked = False
    for block in _blocks(tensors):
        stem = f"{block}attn."
        if all(f"{stem}{part}.weight" in tensors for part in "qkv"):
            tensors[f"{stem}qkv.weight"] = torch.cat([tensors.pop(f"{stem}{part}.weight") for part in "qkv"])
        biases = [tensors.pop(f"{stem}{part}.bias", None) for part in "qkv"]
        if present := [bias for bias in biases if bias is not None]:
            masked |= biases[1] is None
            tensors[f"{stem}qkv.bias"] = torch.cat([torch.zeros_like(present[0]) if b is None else b for b in biases])
        if f"{stem}qkv.bias_mask" in tensors:
            mask = tensors.pop(f"{stem}qkv.bias_mask")
            masked |= not mask.chunk(3)[1].any()
            tensors[f"{stem}qkv.bias"] = tensors[f"{stem}qkv.bias"] * mask
    return masked


def _split_feed_forward(tensors: State) -> None:
    """Name a SwiGLU's parts w1 (the gate), w2 and w3, whether its first two came apart or packed."""
    for block in _blocks(tensors):
        stem = f"{block}mlp."
        first, last = (
            tensors.get(f"{stem}fc1.weight"),
            tensors.get(f"{stem}fc2.weight", tensors.get(f"{stem}w3.weight")),
        )
        packed = first is not None and last is not None and len(first) == 2 * last.shape[-1]
        if not packed and f"{stem}w1.weight" not in tensors:
            continue
        for kind in ("weight", "bias"):
            if (first := tensors.pop(f"{stem}fc1.{kind}", None)) is not None:
                names = [f"{stem}w1.{kind}", f"{stem}w2.{kind}"] if packed else [f"{stem}w2.{kind}"]
                tensors.update(zip(names, first.chunk(len(names))))
            if (last := tensors.pop(f"{stem}fc2.{kind}", None)) is not None:
                tensors[f"{stem}w3.{kind}"] = last


def _is_square(number: int) -> bool:
    return number > 0 and math.isqrt(number) ** 2 == number


def _tidy_tokens(tensors: State, notes: list[str]) -> None:
    """Give the mask token its shape, and the position table a row for the class token and none for storage tokens."""
    if "mask_token" not in tensors:
        tensors["mask_token"] = torch.zeros_like(tensors["cls_token"])
        notes.append("The checkpoint has no mask token, so it starts at zero. Only training uses it.")
    tensors["mask_token"] = tensors["mask_token"].reshape(1, -1)
    storage = tensors["storage_tokens"].shape[1] if "storage_tokens" in tensors else 0
    if not storage:
        tensors.pop("storage_tokens", None)
    table = tensors.get("pos_embed")
    if table is None or _is_square(table.shape[1] - 1):
        return
    if _is_square(table.shape[1]):
        tensors["pos_embed"] = torch.cat([torch.zeros_like(table[:, :1]), table], dim=1)
    elif _is_square(table.shape[1] - 1 - storage):
        tensors["storage_tokens"] = tensors["storage_tokens"].float() + table[:, 1 : 1 + storage]
        tensors["pos_embed"] = torch.cat([table[:, :1], table[:, 1 + storage :]], dim=1)
    else:
        raise ValueError(f"the position table's {table.shape[1]} rows make no square grid")


def _architecture_of(tensors: State, layout: str, key_bias_masked: bool, periods: Tensor | None) -> Architecture:
    width, _, _, patch_size = tensors["patch_embed.proj.weight"].shape
    blocks = _blocks(tensors)

    def usual(ending: str) -> bool:
        """Most blocks decide, so that a fault in one is reported as such."""
        return 2 * sum(block + ending in tensors for block in blocks) >= max(len(blocks), 1)

    first = "mlp.w1" if usual("mlp.w1.weight") else "mlp.fc1"
    hidden = Counter(len(tensors[name]) for block in blocks if (name := f"{block}{first}.weight") in tensors)
    if not hidden:
        raise KeyError("blocks.0.mlp.fc1.weight")
    storage = tensors["storage_tokens"].shape[1] if "storage_tokens" in tensors else 0
    grid = math.isqrt(tensors["pos_embed"].shape[1] - 1) if "pos_embed" in tensors else 0
    heads = 16 if grid and width in _SIXTEEN_HEADS else usual_heads(width)
    return Architecture(
        embed_dim=width,
        depth=int(blocks[-1].split(".")[1]) + 1,
        num_heads=heads if periods is None else width // (4 * len(periods)),
        ffn_hidden=hidden.most_common(1)[0][0],
        patch_size=patch_size,
        n_storage_tokens=storage,
        ffn_layer="swiglu" if first == "mlp.w1" else "mlp",
        qkv_bias=usual("attn.qkv.bias"),
        mask_k_bias=key_bias_masked,
        proj_bias=usual("attn.proj.bias"),
        ffn_bias=usual(f"{first}.bias"),
        layerscale=1e-5 if usual("ls1.gamma") else 0.0,
        norm_layer="layernorm" if usual("norm1.bias") else "rmsnorm",
        norm_eps=1e-6 if grid else 1e-5,
        untie_cls_and_patch_norms="cls_norm.weight" in tensors,
        untie_global_and_local_cls_norm="local_cls_norm.weight" in tensors,
        pos_embed_grid=grid,
        pos_embed_antialias=bool(grid) and (storage > 0 or layout == "timm"),
        **({} if periods is None else _rope_options(periods)),
    )


def _rope_options(periods: Tensor) -> dict[str, Any]:
    """The round numbers behind stored periods, which Meta's files hold in bf16."""
    shortest, longest, count = float(periods[0]), float(periods[-1]), len(periods)
    rounded = torch.equal(periods.float(), periods.bfloat16().float())

    def roundest(number: float) -> float:
        candidates = (float(f"{number:.{digits}g}") for digits in range(1, 18))
        return next(
            near for near in candidates if math.isclose(near, number, rel_tol=_BF16_ROUNDING if rounded else 1e-6)
        )

    if shortest == 1:
        return {"pos_embed_rope_base": roundest(longest ** (count / (count - 1))) if count > 1 else 100.0}
    ends = {"pos_embed_rope_min_period": roundest(shortest), "pos_embed_rope_max_period": roundest(longest)}
    return {"pos_embed_rope_base": None, **ends}


def _assumptions(
    architecture: Architecture, layout: str, told: set[str], periods: Tensor | None, where: str
) -> list[str]:
    notes, assumed = [], []
    if periods is not None:
        computed = rope_periods(architecture)
        if computed.shape != periods.shape or not torch.allclose(computed, periods.double(), rtol=2 * _BF16_ROUNDING):
            raise InputError(f"{where}: {_PERIODS} does not follow from the RoPE settings and the number of heads.")
        if not torch.allclose(computed, periods.double(), rtol=1e-5):
            notes.append(f"{_PERIODS} is stored rounded. It is computed afresh, as transformers and timm do.")
    elif "num_heads" not in told:
        assumed.append(f"{architecture.num_heads} attention heads (vit.num_heads)")
    if not told & {"norm_eps", "norm_layer"}:
        assumed.append(f"a norm epsilon of {architecture.norm_eps:g} (vit.norm_eps)")
    rope_is_known = periods is not None or told & {"pos_embed_rope_base", "pos_embed_rope_min_period"}
    if not architecture.pos_embed_grid and not rope_is_known:
        assumed.append("rotary positions with a base of 100 (vit.pos_embed_rope_base)")
    if assumed:
        notes.append(f"Shapes cannot tell these, so burnish assumes {' and '.join(assumed)}.")
    if layout == "dinov2" and not architecture.n_storage_tokens and "pos_embed_antialias" not in told:
        notes.append("The position table is resized as transformers does it, without the offset of Meta's code.")
    return notes
