"""Any image backbone, split into a frozen front and a trainable tail."""

from pathlib import Path

from burnish.config.vit import ViTSettings
from burnish.files import read_json
from burnish.models.pretrained import local_folder
from burnish.models.split.base import SplitBackbone
from burnish.models.split.stock import SplitStock
from burnish.models.split.vit import SplitViT
from burnish.models.vit.build import announce
from burnish.models.vit.loading import PORTABLE_TYPE, REFINED_TYPE, read_checkpoint
from burnish.models.vit.sizes import resolve_architecture
from burnish.models.vit.stock import STOCK_CLASSES
from burnish.models.vit.weights import on_meta
from burnish.runs import is_run

__all__ = ["SplitBackbone", "SplitStock", "SplitViT", "is_own_vit", "load_backbone", "load_vit"]


def load_backbone(name: str | Path | None, options: ViTSettings | None = None) -> SplitBackbone:
    """A run, a checkpoint, or a transformers or timm model, wholly frozen until `split` is called."""
    if name is None or is_own_vit(name):
        return load_vit(name, options)
    return SplitStock.load(name)


def load_vit(name: str | Path | None, options: ViTSettings | None = None) -> SplitViT:
    """Whatever burnish's own vision transformer can hold. Without a name, `options` shape one with random weights."""
    if name is None:
        return SplitViT(on_meta(resolve_architecture(options or ViTSettings())).initialise(), None)
    weights = read_checkpoint(name, options)
    announce(weights, str(name))
    weights.tensors = {key: tensor.clone() for key, tensor in weights.tensors.items()}  # they may be mapped
    return SplitViT(weights.model(), weights.folder)


def is_own_vit(name: str | Path) -> bool:
    """Bare files, training checkpoints, and models of the DINO family in transformers' layout."""
    path = Path(name).expanduser()
    if path.exists() and not is_run(path) and not (path / "config.json").is_file():
        return True
    kind = read_json(local_folder(name) / "config.json").get("model_type")
    return kind in (*STOCK_CLASSES, PORTABLE_TYPE, REFINED_TYPE)
