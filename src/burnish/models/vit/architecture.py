"""Everything that decides what a vision transformer computes, apart from its weights."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    embed_dim: int
    depth: int
    num_heads: int
    ffn_hidden: int
    patch_size: int = 16
    n_storage_tokens: int = 0
    ffn_layer: str = "mlp"  # or "swiglu"
    qkv_bias: bool = True
    mask_k_bias: bool = False
    proj_bias: bool = True
    ffn_bias: bool = True
    layerscale: float = 1e-5  # the starting gain; 0 means that there is none
    norm_layer: str = "layernorm"  # or "rmsnorm"
    norm_eps: float = 1e-6
    untie_cls_and_patch_norms: bool = False
    untie_global_and_local_cls_norm: bool = False
    pos_embed_grid: int = 0  # the side of the learned table; 0 means rotary positions
    pos_embed_antialias: bool = False
    pos_embed_rope_base: float | None = 100.0
    pos_embed_rope_min_period: float | None = None
    pos_embed_rope_max_period: float | None = None
    pos_embed_rope_normalize_coords: str = "separate"
    pos_embed_rope_shift_coords: float | None = None
    pos_embed_rope_jitter_coords: float | None = None
    pos_embed_rope_rescale_coords: float | None = None
    drop_path_rate: float = 0.0

    @property
    def head_dim(self) -> int:
        return self.embed_dim // self.num_heads

    @property
    def prefix_tokens(self) -> int:
        """The class token and the storage tokens, which stand before the patches."""
        return 1 + self.n_storage_tokens

    def flops(self, side: int) -> float:
        """Floating-point operations in one forward pass over a square image of `side` pixels."""
        width, tokens = self.embed_dim, self.prefix_tokens + (side // self.patch_size) ** 2
        ffn = (3 if self.ffn_layer == "swiglu" else 2) * width * self.ffn_hidden
        block = 4 * width**2 + ffn + 2 * tokens * width
        return 2.0 * tokens * (self.depth * block + 3 * self.patch_size**2 * width)
