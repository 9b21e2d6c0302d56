"""Named sizes, and the way from settings to an architecture."""

from dataclasses import asdict
from typing import Any

from burnish.config.vit import ViTSettings
from burnish.errors import InputError
from burnish.models.vit.architecture import Architecture

_DEFAULT_ARCH = "vit_small"
_ROPE_BASE, _ROPE_PERIODS = "pos_embed_rope_base", ("pos_embed_rope_min_period", "pos_embed_rope_max_period")


def _size(width: int, depth: int, heads: int, ratio: float = 4, **options: Any) -> dict[str, Any]:
    return {"embed_dim": width, "depth": depth, "num_heads": heads, "ffn_ratio": ratio, **options}


def _dinov3(size: str, **options: Any) -> dict[str, Any]:
    released = {"patch_size": 16, "n_storage_tokens": 4, "mask_k_bias": True, "norm_layer": "layernormbf16"}
    return {**_SIZES[size], **released, "pos_embed_rope_rescale_coords": 2.0, **options}


def _dinov2(size: str, registers: int, **options: Any) -> dict[str, Any]:
    released = {"patch_size": 14, "pos_embed_grid": 37, "pos_embed_antialias": registers > 0}
    return {**_SIZES[size], **released, "n_storage_tokens": registers, **options}


_SIZES = {
    "vit_tiny": _size(192, 12, 3),
    "vit_small": _size(384, 12, 6),
    "vit_base": _size(768, 12, 12),
    "vit_large": _size(1024, 24, 16),
    "vit_so400m": _size(1152, 27, 18, 3.777777778),
    "vit_huge2": _size(1280, 32, 20),
    "vit_giant2": _size(1536, 40, 24),
    "vit_7b": _size(4096, 40, 32, 3, ffn_layer="swiglu64", qkv_bias=False, untie_global_and_local_cls_norm=True),
}
ARCHS = {
    **_SIZES,
    "dinov3_vits16": _dinov3("vit_small"),
    "dinov3_vits16plus": _dinov3("vit_small", ffn_layer="swiglu", ffn_ratio=6),
    "dinov3_vitb16": _dinov3("vit_base"),
    "dinov3_vitl16": _dinov3("vit_large"),
    "dinov3_vitl16plus": _dinov3("vit_large", ffn_layer="swiglu", ffn_ratio=6),
    "dinov3_vith16plus": _dinov3("vit_huge2", ffn_layer="swiglu", ffn_ratio=6),
    "dinov3_vit7b16": _dinov3("vit_7b"),
    **{
        f"dinov2_vit{letter}14{suffix}": _dinov2(size, registers, ffn_layer="swiglu" if letter == "g" else "mlp")
        for letter, size in (("s", "vit_small"), ("b", "vit_base"), ("l", "vit_large"), ("g", "vit_giant2"))
        for suffix, registers in (("", 0), ("_reg", 4))
    },
}


def feed_forward_width(width: int, ratio: float, layer: str) -> int:
    hidden = int(width * ratio)
    if layer == "mlp":
        return hidden
    multiple = int(layer.removeprefix("swiglu") or 8)
    return -(-(2 * hidden // 3) // multiple) * multiple


def usual_heads(width: int) -> int:
    """The number of heads that published models of this width have."""
    known = {size["embed_dim"]: size["num_heads"] for size in _SIZES.values()}
    return known.get(width, width // 64 if width % 64 == 0 else 1)


def chosen_options(settings: ViTSettings) -> dict[str, Any]:
    """What `settings` asks for: its own options, over those of its `arch`."""
    if settings.arch is not None and settings.arch not in ARCHS:
        raise InputError(f'vit.arch: "{settings.arch}" is not a known architecture. Choose from {", ".join(ARCHS)}.')
    return ARCHS.get(settings.arch or "", {}) | settings.model_dump(exclude_none=True, exclude={"arch"})


def resolve_architecture(settings: ViTSettings, found: Architecture | None = None) -> Architecture:
    """Apply `settings` to the architecture `found` in a checkpoint, or else to a named size."""
    chosen = chosen_options(settings)
    if found is None and settings.arch is None:
        chosen = ARCHS[_DEFAULT_ARCH] | chosen
    options = (asdict(found) if found else {}) | chosen

    ratio, layer = options.pop("ffn_ratio", None), options.get("ffn_layer", "mlp")
    if ratio is not None and "ffn_hidden" not in chosen:
        options["ffn_hidden"] = feed_forward_width(options["embed_dim"], ratio, layer)
    options["ffn_layer"] = "mlp" if layer == "mlp" else "swiglu"

    if "norm_layer" in chosen:
        options["norm_eps"] = chosen.get("norm_eps", 1e-6 if chosen["norm_layer"] == "layernorm" else 1e-5)
        options["norm_layer"] = chosen["norm_layer"].removesuffix("bf16")

    periods = [name for name in _ROPE_PERIODS if name in chosen]
    if len(periods) == 1 or (periods and _ROPE_BASE in chosen):
        raise InputError(f"Give either vit.{_ROPE_BASE}, or both vit.{_ROPE_PERIODS[0]} and vit.{_ROPE_PERIODS[1]}.")
    if periods:
        options[_ROPE_BASE] = None
    elif _ROPE_BASE in chosen:
        options |= dict.fromkeys(_ROPE_PERIODS)

    architecture = Architecture(**options)
    multiple = architecture.num_heads * (1 if architecture.pos_embed_grid else 4)
    if architecture.embed_dim % multiple:
        raise InputError(
            f"A width of {architecture.embed_dim} cannot have {architecture.num_heads} heads: it must be a multiple of "
            f"{multiple}. Change vit.embed_dim or vit.num_heads."
        )
    return architecture
