"""The options of the vision transformer. They have the names that DINOv3's configuration files use."""

from typing import Literal

from pydantic import Field

from burnish.config.shared import Section


class ViTSettings(Section):
    """An option left at `None` comes from the starting model, or else from `arch`."""

    arch: str | None = None
    """A named size, from vit_tiny to vit_7b, or a published model's layout, such as dinov3_vits16."""
    embed_dim: int | None = Field(None, ge=4)
    """The width of a token."""
    depth: int | None = Field(None, ge=1)
    """The number of blocks."""
    num_heads: int | None = Field(None, ge=1)
    """The number of attention heads."""
    patch_size: int | None = Field(None, ge=1)
    """The side of a patch, in pixels."""
    n_storage_tokens: int | None = Field(None, ge=0)
    """Storage tokens, also called registers."""
    ffn_layer: Literal["mlp", "swiglu", "swiglu32", "swiglu64", "swiglu128"] | None = None
    """The feed-forward layer. The number is the multiple to which its hidden width is rounded up (8 without one)."""
    ffn_ratio: float | None = Field(None, gt=0)
    """The feed-forward layer's hidden width over `embed_dim`. SwiGLU takes two thirds of that."""
    ffn_hidden: int | None = Field(None, ge=1)
    """That hidden width itself, in place of `ffn_ratio`."""
    qkv_bias: bool | None = None
    """A bias on queries, keys and values."""
    mask_k_bias: bool | None = None
    """Hold the keys' bias at zero."""
    proj_bias: bool | None = None
    """A bias on the attention's output."""
    ffn_bias: bool | None = None
    """Biases in the feed-forward layer."""
    layerscale: float | None = Field(None, ge=0)
    """The starting gain of each branch. 0 removes the gain."""
    norm_layer: Literal["layernorm", "layernormbf16", "rmsnorm"] | None = None
    """layernorm has an epsilon of 1e-6; layernormbf16, an ordinary LayerNorm, and rmsnorm have 1e-5."""
    norm_eps: float | None = Field(None, gt=0)
    """Another epsilon."""
    untie_cls_and_patch_norms: bool | None = None
    """Give the class and storage tokens a final norm of their own."""
    untie_global_and_local_cls_norm: bool | None = None
    """In training, give those of the local crops another."""
    pos_embed_grid: int | None = Field(None, ge=0)
    """The side of a learned position table, as in DINOv2. 0 selects rotary positions (RoPE), as in DINOv3."""
    pos_embed_antialias: bool | None = None
    """Antialias that table when resizing it."""
    pos_embed_rope_base: float | None = Field(None, gt=0)
    """The base of RoPE's periods. Give this, or the next two."""
    pos_embed_rope_min_period: float | None = Field(None, gt=0)
    """RoPE's shortest period."""
    pos_embed_rope_max_period: float | None = Field(None, gt=0)
    """RoPE's longest period."""
    pos_embed_rope_normalize_coords: Literal["separate", "min", "max"] | None = None
    """Divide each coordinate by its own side of the patch grid, by the shorter, or by the longer."""
    pos_embed_rope_shift_coords: float | None = Field(None, ge=0)
    """In training, shift each axis by up to this much."""
    pos_embed_rope_jitter_coords: float | None = Field(None, ge=1)
    """In training, stretch or shrink each axis by up to this factor."""
    pos_embed_rope_rescale_coords: float | None = Field(None, ge=1)
    """In training, stretch or shrink both axes together by up to this factor."""
    drop_path_rate: float | None = Field(None, ge=0, lt=1)
    """The share of samples that skip each branch of the student."""
