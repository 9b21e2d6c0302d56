"""Mistakes that conversion scripts make. Each is planted before any hash or reference output is written."""

from dataclasses import replace

import pytest
import torch

import burnish
from burnish.release.publish import ReleaseFailed, publish
from burnish.release.vit.formats import vit_package
from burnish.release.vit.source import Statements, read_source
from tests.release.planting import code, setting, weights
from tests.release.sources import DINOV3, GIANT, REGISTERS, lab

RELEASES = {
    "refined": (GIANT, True, "transformers"),
    "stock": (REGISTERS, False, "transformers"),
    "rotary": (DINOV3, False, "transformers"),
    "timm": (GIANT, True, "timm"),
    "onnx": (REGISTERS, True, "onnx"),
}
PROCESSOR, MODEL, BLOCK = "preprocessor_config.json", "modeling_refine.py", "backbone.blocks."
EMBEDDINGS, HEAD = "at the patch, position and prefix embeddings", "at the head on the class token"


def changed(name, change):
    return weights(lambda tensors: tensors.update({name: change(tensors[name])}))


def swapped(one, other):
    def swap(tensors):
        for name in [name for name in tensors if name.startswith(one)]:
            partner = other + name.removeprefix(one)
            tensors[name], tensors[partner] = tensors[partner], tensors[name]

    return weights(swap)


def keys_first(qkv):
    query, key, value = qkv.chunk(3)
    return torch.cat([key, query, value])


def transposed_grid(table):
    return torch.cat([table[:, :1], table[:, 1:].unflatten(1, (4, 4)).transpose(1, 2).flatten(1, 2)], dim=1)


def fewer_registers(folder):
    changed("embeddings.register_tokens", lambda tokens: tokens[:, :2])(folder)
    setting("config.json", "num_register_tokens", value=2)(folder)


def graph(change):
    def plant(folder):
        onnx = pytest.importorskip("onnx")
        model = onnx.load(folder / "model.onnx")
        change(model.graph)
        onnx.save(model, folder / "model.onnx")

    return plant


def frozen_batch(graph):
    graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


def another_epsilon(graph):
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.name == "epsilon":
            attribute.f = 1e-5


# The release, the fault, and what the report must say of it.
FAULTS = {
    "swapped q and k": ("refined", changed(f"{BLOCK}1.attn.qkv.weight", keys_first), "at block 1, attention"),
    "a transposed square matrix": ("refined", changed(f"{BLOCK}0.attn.proj.weight", torch.t), "at block 0, attention"),
    "a dropped layer scale": ("refined", changed(f"{BLOCK}0.ls2.gamma", torch.ones_like), "at block 0, feed-forward"),
    "a dropped bias": ("refined", changed(f"{BLOCK}1.mlp.w3.bias", torch.zeros_like), "at block 1, feed-forward"),
    "swapped norms": ("refined", swapped(f"{BLOCK}1.norm1", f"{BLOCK}1.norm2"), "at block 1, attention"),
    "swapped SwiGLU halves": ("refined", swapped(f"{BLOCK}1.mlp.w1", f"{BLOCK}1.mlp.w2"), "at block 1, feed-forward"),
    "swapped blocks": ("stock", swapped("encoder.layer.0.", "encoder.layer.1."), "at block 0, attention"),
    "a fresh final norm": ("stock", changed("layernorm.weight", torch.ones_like), "at the final norm"),
    "BGR patches": ("refined", changed("backbone.patch_embed.proj.weight", lambda w: w.flip(1)), EMBEDDINGS),
    "a transposed position grid": ("refined", changed("backbone.pos_embed", transposed_grid), EMBEDDINGS),
    "weights that went through fp16": (
        "stock",
        weights(lambda tensors: tensors.update({name: held.half().float() for name, held in tensors.items()})),
        "first diverge",
    ),
    "a NaN": ("refined", changed("head.shift.2.bias", lambda bias: bias * torch.nan), "NaN"),
    "a missing tensor": ("stock", weights(lambda tensors: tensors.pop("layernorm.bias")), "missing keys"),
    "the wrong epsilon": ("stock", setting("config.json", "layer_norm_eps", value=1e-5), "at block 0, attention"),
    "the wrong activation": ("stock", setting("config.json", "hidden_act", value="relu"), "at block 0, feed-forward"),
    "GELU by tanh": ("stock", setting("config.json", "hidden_act", value="gelu_new"), "at block 0, feed-forward"),
    "the wrong number of heads": (
        "stock",
        setting("config.json", "num_attention_heads", value=4),
        "at block 0, attention",
    ),
    "too few registers": ("stock", fewer_registers, EMBEDDINGS),
    "the wrong RoPE base": ("rotary", setting("config.json", "rope_theta", value=10_000.0), "at block 0, attention"),
    "registers counted as patches": (
        "refined",
        code(MODEL, "tokens.patches.mean(", "torch.cat([tokens.storage, tokens.patches], 1).mean("),
        "at the mean of the patch tokens",
    ),
    "a skipped head": ("refined", code(MODEL, "refined = self.head(tokens.cls)", "refined = tokens.cls"), HEAD),
    "a head skipped in pooler_output alone": (
        "refined",
        code(MODEL, "pooler_output=self.head(tokens.cls)", "pooler_output=tokens.cls"),
        "failed: default output",
    ),
    "swapped P and Q": ("refined", swapped("head.P", "head.Q"), HEAD),
    "a softmax on the mixture": (
        "refined",
        code("refine_head.py", "self.mix(embeddings)", "self.mix(embeddings).softmax(1)"),
        HEAD,
    ),
    "images that leak into each other": (
        "refined",
        code(
            MODEL, "refined = self.head(tokens.cls)", "refined = self.head(tokens.cls.lerp(tokens.cls.mean(0), 0.01))"
        ),
        "failed: cls, a batch",
    ),
    "positions resized without antialiasing": (
        "refined",
        setting("config.json", "vit", "pos_embed_antialias", value=False),
        "where positions are fitted",
    ),
    "positions resized bilinearly": ("refined", code("positions.py", "bicubic", "bilinear"), "where positions are"),
    "the wrong mean": ("refined", setting(PROCESSOR, "image_mean", value=[0.5] * 3), "the normalisation's mean"),
    "the wrong std": ("stock", setting(PROCESSOR, "image_std", value=[0.5] * 3), "the normalisation's std"),
    "no scaling to 0..1": ("stock", setting(PROCESSOR, "do_rescale", value=False), "the scaling to 0..1"),
    "the wrong resampling": ("stock", setting(PROCESSOR, "resample", value=2), "the resizing: its filter"),
    "a squash for a crop": ("stock", setting(PROCESSOR, "size", value={"height": 16, "width": 16}), "the resizing"),
    "the wrong size": ("stock", setting(PROCESSOR, "crop_size", value={"height": 12, "width": 12}), "the size of"),
    "timm: the wrong mean": (
        "timm",
        setting("config.json", "pretrained_cfg", "mean", value=[0.5] * 3),
        "the normalisation's mean",
    ),
    "timm: swapped SwiGLU halves": (
        "timm",
        changed("blocks.0.mlp.fc1.weight", lambda packed: packed.roll(len(packed) // 2, 0)),
        "at block 0, feed-forward",
    ),
    "timm: atoms a little too strong": ("timm", changed("head.Q", lambda q: q * 1.01), HEAD),
    "onnx: a frozen batch": ("onnx", graph(frozen_batch), "failed: loads and runs"),
    "onnx: the wrong epsilon": ("onnx", graph(another_epsilon), "at or before the final norm"),
}


@pytest.fixture(scope="module")
def correct(tmp_path_factory):
    """Each kind's package, and its files as the real writer left them. Without a fault, they pass."""
    made = {}

    def make(kind):
        if kind not in made:
            name, head, format_name = RELEASES[kind]
            if format_name == "onnx":
                pytest.importorskip("onnxruntime")
            folder = tmp_path_factory.mktemp(kind)
            source = read_source(lab(name, head=head).save(folder / "flat.pt"), Statements(image_size=16))
            package = vit_package(source, format_name)
            assert publish(package, folder / "release").passed
            files = [path for path in (folder / "release").iterdir() if path.is_file()]
            made[kind] = package, [path for path in files if path.name not in ("burnish.json", "README.md")]
        return made[kind]

    return make


@pytest.mark.parametrize("fault", FAULTS)
def test_the_numbers_catch(fault, correct, tmp_path):
    kind, plant, finding = FAULTS[fault]
    package, files = correct(kind)

    def write(folder):
        for path in files:
            (folder / path.name).write_bytes(path.read_bytes())
        plant(folder)

    with pytest.raises(ReleaseFailed) as failure:
        publish(replace(package, write=write), tmp_path / "release")
    assert finding in str(failure.value)
    assert [path.name for path in tmp_path.iterdir()] == ["release-failed"]

    downloaded = burnish.verify(tmp_path / "release-failed", trust_remote_code=True)
    assert not downloaded.passed and finding in "\n".join(downloaded.lines())
    assert (downloaded.rows[-1].name, downloaded.rows[-1].passed) == ("file hashes", True)


def test_rounding_to_16_bits_hides_no_fault(correct, tmp_path):
    package, _ = correct("stock")

    def write(folder):
        package.write(folder)
        FAULTS["the wrong epsilon"][1](folder)

    with pytest.raises(ReleaseFailed, match="block 0, attention"):
        publish(replace(package, write=write), tmp_path / "release", dtype="bf16")
