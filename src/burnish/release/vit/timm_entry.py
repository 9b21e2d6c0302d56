"""What a name in timm's registry says about a checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from PIL import Image
from torch import nn

from burnish.errors import InputError, import_extra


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
