"""The teacher as a release: a stock transformers class where the options allow, and otherwise our own files."""

from copy import deepcopy
from dataclasses import asdict
from pathlib import Path

import torch

from burnish.data.pixels import Preprocessing
from burnish.models.vit import architecture as architecture_file
from burnish.models.vit import block, network, positions
from burnish.models.vit.loading import PORTABLE_TYPE
from burnish.models.vit.network import VisionTransformer
from burnish.models.vit.stock import STOCK_CLASSES, stock_obstacles, stock_type, write_model_files, write_stock
from burnish.readers import open_image
from burnish.release.package import Card, Outputs, Package, Probes
from burnish.release.shipped_code import ship

_SNIPPET = """
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModel

processor = AutoImageProcessor.from_pretrained(path{trust})
model = AutoModel.from_pretrained(path{trust})

photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGBA")
image = Image.new("RGB", photo.size, "white")
image.paste(photo, mask=photo)  # as in training, what is transparent lies over white
with torch.no_grad():
    output = model(**processor(images=image, return_tensors="pt"))
embedding = output.pooler_output  # the class token
patches = output.last_hidden_state[:, {prefix}:]
print(embedding.shape, patches.shape)
"""


def backbone_package(model: VisionTransformer, preprocessing: Preprocessing, base_models: list[str]) -> Package:
    architecture = model.architecture
    obstacles, patch = stock_obstacles(architecture), architecture.patch_size
    height, width = preprocessing.size
    other_size = [patch * max(1, height // patch // 2), patch * max(1, width // patch - 1)]

    def write(folder: Path) -> None:
        if obstacles:
            _write_with_code(folder, model)
        else:
            write_stock(folder, architecture, model.state_dict(), height)
        preprocessing.image_processor().save_pretrained(folder)

    def reference(probes: Probes, dtype: torch.dtype) -> Outputs:
        trained = deepcopy(model).to("cpu", dtype).eval()
        pixels = torch.stack([preprocessing.resized(open_image(path)) for path in probes.images])
        pixels = preprocessing.normalised(pixels, dtype)
        tokens, other = trained(pixels), trained(pixels[:1, :, : other_size[0], : other_size[1]])
        return {
            "pixels": pixels,
            "class token": tokens.cls,
            "patch tokens": tokens.patches,
            "class token, one image alone": tokens.cls[:1].clone(),
            "all tokens, at another size": torch.cat([other.cls[:, None], other.storage, other.patches], dim=1),
        }

    form = f"a stock `{STOCK_CLASSES[stock_type(architecture)]}`"
    if obstacles:
        form = f"a model with its own code, since no stock class has {' or '.join(obstacles)}"
    limits = ["The processor cuts each image to its middle, and takes 8-bit images: scale deeper ones first."]
    if model.local_cls_norm and not obstacles:
        limits.append("The norm for local crops' class tokens is left out. Only training uses it.")
    card = Card(
        summary=f"A vision transformer that embeds images at {width} x {height} px, from a run of the DINOv3 method "
        f"that trained without labels. It is the teacher, the moving average of the student, as {form}.",
        snippet=_SNIPPET.format(trust=", trust_remote_code=True" * bool(obstacles), prefix=architecture.prefix_tokens),
        pipeline_tag="image-feature-extraction",
        base_models=base_models,
        tags=["dino", "vision"],
        limits=limits,
    )
    options = {"prefix_tokens": architecture.prefix_tokens, "other_size": other_size, "carries_code": bool(obstacles)}
    return Package("backbone", write, reference, card, options=options)


def _write_with_code(folder: Path, model: VisionTransformer) -> None:
    from burnish.models.vit import portable  # it imports transformers' models, which takes seconds

    config = {
        "model_type": PORTABLE_TYPE,
        "architectures": ["BurnishViTModel"],
        "auto_map": {"AutoConfig": "portable.BurnishViTConfig", "AutoModel": "portable.BurnishViTModel"},
        "hidden_size": model.architecture.embed_dim,
        "patch_size": model.architecture.patch_size,
        "num_register_tokens": model.architecture.n_storage_tokens,
        "vit": asdict(model.architecture),
    }
    write_model_files(folder, config, model.state_dict(prefix="backbone."))
    ship([architecture_file, positions, block, network, portable], folder)
