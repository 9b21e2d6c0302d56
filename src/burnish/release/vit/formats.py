"""A source, written in each format and ready to publish."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.errors import InputError
from burnish.models.refine import refine_head
from burnish.models.vit import architecture as architecture_file
from burnish.models.vit import block, network, positions
from burnish.models.vit.loading import PORTABLE_TYPE, REFINED_TYPE
from burnish.models.vit.stock import write_model_files, write_stock
from burnish.models.vit.weights import Weights
from burnish.release.onnx_file import write_onnx
from burnish.release.package import Package
from burnish.release.shipped_code import ship
from burnish.release.vit.cards import carries_code, vit_card
from burnish.release.vit.reference import reference_outputs
from burnish.release.vit.source import Source
from burnish.release.vit.timm import timm_obstacles, write_timm


def _transformers(source: Source, folder: Path) -> None:
    architecture, tensors = source.architecture, _in_fp32(source).tensors
    source.preprocessing.image_processor().save_pretrained(folder)
    if not carries_code(source):
        write_stock(folder, architecture, tensors, source.preprocessing.size[0])
        return
    from burnish.models.refine import modeling_refine  # these import transformers' models, which takes seconds
    from burnish.models.vit import portable

    kind, file, name = PORTABLE_TYPE, "portable", "BurnishViT"
    modules, sizes = [portable], {}
    if source.head:
        kind, file, name = REFINED_TYPE, "modeling_refine", "RefinedViT"
        (atoms, _, rank), hidden = source.head["P"].shape, len(source.head["mix.0.weight"])
        modules = [refine_head, modeling_refine]
        sizes = {"head_num_atoms": atoms, "head_rank": rank, "head_hidden_size": hidden}
    config = {
        "model_type": kind,
        "architectures": [f"{name}Model"],
        "auto_map": {"AutoConfig": f"{file}.{name}Config", "AutoModel": f"{file}.{name}Model"},
        "hidden_size": architecture.embed_dim,
        "image_size": source.preprocessing.size[0],
        "patch_size": architecture.patch_size,
        "num_register_tokens": architecture.n_storage_tokens,
        **sizes,
        "vit": asdict(architecture),
    }
    parts = {"backbone": tensors, "head": source.head or {}}
    write_model_files(folder, config, {f"{part}.{key}": parts[part][key] for part in parts for key in parts[part]})
    ship([architecture_file, positions, block, network, *modules], folder)


def _timm(source: Source, folder: Path) -> None:
    weights = _at_served_size(source)
    if obstacles := timm_obstacles(weights.architecture, weights.tensors):
        raise InputError(f"timm has no {' or '.join(obstacles)}, which this model needs. Choose another --format.")
    write_timm(folder, weights.architecture, weights.tensors, source.head, source.preprocessing)
    if source.head:
        ship([refine_head], folder)


def _onnx(source: Source, folder: Path) -> None:
    head = refine_head.RefineHead.from_tensors(source.head) if source.head else nn.Identity()
    example = {"pixel_values": torch.zeros(2, 3, *source.preprocessing.size)}
    module = _BothViews(_at_served_size(source).model(), head)
    write_onnx(folder / "model.onnx", module, example, ["cls", "cls_mean", "patch_tokens"], ["batch"])
    source.preprocessing.image_processor().save_pretrained(folder)


WRITERS: dict[str, Callable[[Source, Path], None]] = {"transformers": _transformers, "timm": _timm, "onnx": _onnx}


class _BothViews(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, pixel_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = self.backbone(pixel_values)
        cls = self.head(tokens.cls)
        return cls, torch.cat([cls, tokens.patches.mean(dim=1)], dim=1), tokens.patches


def _in_fp32(source: Source) -> Weights:
    weights = source.read()
    return replace(weights, tensors={name: tensor.float() for name, tensor in weights.tensors.items()})


def _at_served_size(source: Source) -> Weights:
    """With the position table resized once, by the model's own rule, so that no other library's rule applies."""
    weights, (height, width) = _in_fp32(source), source.preprocessing.size
    if height != width:
        raise InputError(f"This format serves square images, not {width} x {height} px. Give --image-size.")
    if (table := weights.tensors.get("pos_embed")) is not None:
        grid, antialias = height // weights.architecture.patch_size, weights.architecture.pos_embed_antialias
        patches = positions.resized_table(table[:, 1:], grid, grid, antialias=antialias)
        weights.tensors["pos_embed"] = torch.cat([table[:, :1], patches], dim=1)
        weights.architecture = replace(weights.architecture, pos_embed_grid=grid)
    return weights


def vit_package(source: Source, format_name: str, about: str = "", tags: Sequence[str] = ()) -> Package:
    """`about` is added to the card's summary, and `tags` to its tags."""
    patch, (height, width) = source.architecture.patch_size, source.preprocessing.size
    options: dict[str, Any] = {"size": [height, width], "patch_size": patch}
    if format_name == "transformers":  # the others serve one size
        options["other_size"] = [patch * max(1, height // patch // 2), patch * max(1, width // patch - 1)]
    card = vit_card(source, format_name)
    card.summary, card.tags = f"{card.summary} {about}".strip(), [*tags, *card.tags]
    return Package(
        runner=f"vit_{format_name}",
        write=partial(WRITERS[format_name], source),
        reference=partial(reference_outputs, source, by_pillow=format_name == "timm"),
        card=card,
        options=options,
        reference_name=source.original_name,
        assumptions=source.assumptions,
        source=source.as_record(),
    )
