"""The model card of a vision transformer, in each format."""

from burnish.models.vit.stock import STOCK_CLASSES, stock_obstacles, stock_type
from burnish.release.package import Card
from burnish.release.vit.source import Source

_PHOTO = """
photo = ImageOps.exif_transpose(Image.open("photo.jpg")).convert("RGBA")
image = Image.new("RGB", photo.size, "white")
image.paste(photo, mask=photo)  # what is transparent lies over white"""

_TRANSFORMERS = """
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModel

processor = AutoImageProcessor.from_pretrained(path{trust})
model = AutoModel.from_pretrained(path{trust})
{photo}
pixel_values = processor(images=image, return_tensors="pt").pixel_values
with torch.no_grad():
"""
_TOKENS = """\
    output = model(pixel_values=pixel_values)
embedding = output.pooler_output  # the class token
patches = output.last_hidden_state[:, {prefix}:]
print(embedding.shape, patches.shape)
"""
_VIEWS = """\
    embedding = model.encode(pixel_values, "cls")  # the class token, through the head
    longer = model.encode(pixel_values, "cls_mean")  # that, joined to the mean of the patch tokens
print(embedding.shape, longer.shape)
"""

_TIMM = """
import timm
import torch
from PIL import Image, ImageOps
{loading}
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
{photo}
with torch.no_grad():
    tokens = model.forward_features(transform(image)[None])
    embedding, patches = {cls}, tokens[:, model.num_prefix_tokens :]
print(embedding.shape, patches.shape)
"""
_TIMM_ALONE = """
model = timm.create_model(f"local-dir:{path}", pretrained=True).eval()  # from the Hub: "hf-hub:NAME\""""
_TIMM_WITH_HEAD = """from runpy import run_path
from safetensors.torch import load_file

state = load_file(f"{path}/model.safetensors")  # a flat checkpoint, with the head under "head."
own = {name.removeprefix("head."): state.pop(name) for name in list(state) if name.startswith("head.")}
head = run_path(f"{path}/refine_head.py")["RefineHead"].from_tensors(own)
model = timm.create_model(f"local-dir:{path}").eval()
model.load_state_dict(state)"""

_ONNX = """
import onnxruntime
from PIL import Image, ImageOps
from transformers import AutoImageProcessor

processor = AutoImageProcessor.from_pretrained(path)
session = onnxruntime.InferenceSession(f"{{path}}/model.onnx")
{photo}
pixel_values = processor(images=image, return_tensors="pt").pixel_values.numpy()
embedding, longer, patches = session.run(["cls", "cls_mean", "patch_tokens"], {{"pixel_values": pixel_values}})
print(embedding.shape, longer.shape, patches.shape)
"""


def carries_code(source: Source) -> bool:
    return bool(source.head or stock_obstacles(source.architecture))


def vit_card(source: Source, format_name: str) -> Card:
    architecture, (height, width) = source.architecture, source.preprocessing.size
    summary = f"A vision transformer that embeds images at {width} x {height} px"
    summary += ", with a refine head on its class token." if source.head else "."
    limits = ["The preprocessing takes 8-bit images: scale deeper ones first."]
    if source.preprocessing.crop:
        limits.append("It cuts each image to its middle.")

    if format_name == "transformers":
        template = _TRANSFORMERS + (_VIEWS if source.head else _TOKENS)
        trust = ", trust_remote_code=True" * carries_code(source)
        snippet = template.format(trust=trust, photo=_PHOTO, prefix=architecture.prefix_tokens)
        if not carries_code(source):
            summary += f" It is a stock `{STOCK_CLASSES[stock_type(architecture)]}`."
        elif not source.head:
            summary += f" It has its own code, since no stock class has {' or '.join(stock_obstacles(architecture))}."
    elif format_name == "timm":
        loading, cls = (_TIMM_WITH_HEAD, "head(tokens[:, 0])") if source.head else (_TIMM_ALONE, "tokens[:, 0]")
        snippet = _TIMM.format(loading=loading, photo=_PHOTO, cls=cls)
    else:
        snippet = _ONNX.format(photo=_PHOTO)
    if format_name == "onnx" or (format_name == "timm" and architecture.pos_embed_grid):
        limits.append(f"In this format it takes images of {width} x {height} px only.")
    if format_name != "transformers" and (source.head or format_name == "onnx"):
        limits.append("The example needs a local folder: download this one first.")
    if architecture.untie_global_and_local_cls_norm and not (format_name == "transformers" and carries_code(source)):
        limits.append("The norm for local crops' class tokens is left out. Only training uses it.")
    tags = ["vision", *["refine"] * bool(source.head)]
    limits += source.assumptions
    return Card(summary, snippet, "image-feature-extraction", source.base_models, tags, limits, format_name)
