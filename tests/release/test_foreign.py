"""Releases that somebody else packaged, with no manifest, against their flat checkpoints."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

import burnish
from burnish.cli import main
from burnish.errors import InputError
from tests.release.planting import code, setting, weights
from tests.release.sources import DINOV2, GIANT, PLAIN, SIDE, SIZE, WIDTH, lab, renamed, timm

STOCK = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": SIDE}
SHARED_NAMES = [
    ("^cls_token", "embeddings.cls_token"),
    ("^pos_embed", "embeddings.position_embeddings"),
    ("^patch_embed.proj", "embeddings.patch_embeddings.projection"),
    ("^blocks", "encoder.layer"),
    ("^norm", "layernorm"),
    ("attn.proj", "attention.output.dense"),
    (r"ls(\d).gamma", r"layer_scale\1.lambda1"),
]
VIT_NAMES = [
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
]

THEIR_CODE = f"""
import timm
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling


class TileConfig(PreTrainedConfig):
    model_type = "tile"


class Head(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.P, self.Q = nn.Parameter(torch.zeros(3, width, 2)), nn.Parameter(torch.zeros(3, width, 2))
        self.mix = nn.Sequential(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, 3))
        self.shift = nn.Sequential(nn.Linear(width, 8), nn.GELU(), nn.Linear(8, width))

    def forward(self, e):
        return e + torch.einsum("ba,bd,adr,afr->bf", self.mix(e), e, self.P, self.Q) + self.shift(e)


class TileModel(PreTrainedModel):
    config_class = TileConfig

    def __init__(self, config):
        super().__init__(config)
        self.backbone = timm.create_model("{GIANT}", num_classes=0, **{SIZE})
        self.head = Head(config.hidden_size)
        self.post_init()

    def encode(self, pixel_values, feature_view):
        tokens = self.backbone.forward_features(pixel_values)
        cls = self.head(tokens[:, 0])
        return cls if feature_view == "cls" else torch.cat([cls, tokens[:, 5:].mean(1)], 1)

    def forward(self, pixel_values, feature_view="cls_mean"):
        return BaseModelOutputWithPooling(pooler_output=self.encode(pixel_values, feature_view))
"""


def with_processor(folder):
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}, resample=3).save_pretrained(folder)


def stock_release(folder, kind):
    owner = lab(PLAIN if kind == "vit" else DINOV2)
    state = owner.flat()
    for name in [name for name in state if ".qkv." in name]:
        for part, tensor in zip(("query", "key", "value"), state.pop(name).chunk(3)):
            state[name.replace("attn.qkv", f"attention.attention.{part}")] = tensor.clone()
    if kind == "vit":
        state = renamed(state, *SHARED_NAMES, *VIT_NAMES)
        config = transformers.ViTConfig(**STOCK, intermediate_size=4 * WIDTH, layer_norm_eps=1e-6)
    else:
        state = renamed(state, *SHARED_NAMES) | {"embeddings.mask_token": torch.zeros(1, WIDTH)}
        config = transformers.Dinov2Config(**STOCK)
    config.save_pretrained(folder / "release")
    save_file(state, folder / "release/model.safetensors", {"format": "pt"})
    with_processor(folder / "release")
    return folder / "release", owner.save(folder / "flat.pt")


@pytest.fixture
def custom(tmp_path):
    owner, release = lab(head=True), tmp_path / "release"
    with_processor(release)
    (release / "modeling_tile.py").write_text(THEIR_CODE)
    classes = {"AutoConfig": "modeling_tile.TileConfig", "AutoModel": "modeling_tile.TileModel"}
    config = {"model_type": "tile", "auto_map": classes, "hidden_size": WIDTH, "image_size": SIDE}
    (release / "config.json").write_text(json.dumps(config))
    save_file(renamed(owner.flat(), (r"^(?!head\.)", "backbone.")), release / "model.safetensors", {"format": "pt"})
    return release, owner.save(tmp_path / "flat.pt")


def report(release, source, **options):
    return "\n".join(burnish.verify(release, against=source, **options).lines())


@pytest.mark.parametrize("kind", ["vit", "dinov2"])
def test_a_stock_class_passes_until_its_epsilon_is_wrong(kind, tmp_path):
    release, source = stock_release(tmp_path, kind)
    files = sorted(tmp_path.rglob("*"))
    assert main(["verify", str(release), "--against", str(source)]) == 0
    assert sorted(tmp_path.rglob("*")) == files
    setting("config.json", "layer_norm_eps", value=1e-12)(release)
    assert "first diverge at block 0, attention" in report(release, source)


def test_its_normalisation_is_taken_on_trust_unless_it_is_stated(tmp_path):
    release, source = stock_release(tmp_path, "dinov2")
    assert any("mean and std, so the release's word" in n for n in burnish.verify(release, against=source).assumptions)
    assert burnish.verify(release, against=source, mean=[0.5], std=[0.5]).passed
    assert "at the normalisation's mean" in report(release, source, mean=[0.7], std=[0.5])


def test_a_table_that_is_resized_by_another_rule_fails(tmp_path):
    release, source = stock_release(tmp_path, "dinov2")
    setting("preprocessor_config.json", "size", value={"height": 12, "width": 12})(release)
    assert "first diverge at the patch, position and prefix embeddings" in report(release, source)
    assert burnish.verify(release, against=source, settings={"vit.pos_embed_antialias": False}).passed


def test_a_release_in_16_bits_is_held_to_the_rounded_checkpoint(tmp_path):
    release, source = stock_release(tmp_path, "dinov2")
    weights(lambda tensors: tensors.update({name: held.bfloat16() for name, held in tensors.items()}))(release)
    assert burnish.verify(release, against=source).passed
    setting("config.json", "hidden_act", value="gelu_new")(release)
    assert "first diverge at block 0, feed-forward" in report(release, source)


def test_without_a_processor_it_is_checked_on_noise(tmp_path):
    release, source = stock_release(tmp_path, "dinov2")
    (release / "preprocessor_config.json").unlink()
    result = burnish.verify(release, against=source)
    assert result.passed and "noise alone" in result.assumptions[-1]


def test_without_a_checkpoint_there_is_nothing_to_compare(tmp_path):
    with pytest.raises(InputError, match="--against"):
        burnish.verify(stock_release(tmp_path, "dinov2")[0])


def test_a_folder_that_timm_saved(tmp_path):
    owner = lab(DINOV2)
    owner.model.pretrained_cfg = {**owner.model.pretrained_cfg, "input_size": (3, SIDE, SIDE)}
    timm.models.save_for_hf(owner.model, str(tmp_path / "release"), model_args=SIZE, safe_serialization=True)
    assert burnish.verify(tmp_path / "release", against=owner.save(tmp_path / "flat.pt")).passed
    assert not burnish.verify(tmp_path / "release", against=lab(DINOV2, seed=1).save(tmp_path / "other.pt")).passed


def test_a_timm_model_that_transformers_saved(tmp_path):
    owner, usual = lab(DINOV2), timm.get_pretrained_cfg(DINOV2).to_dict() | {"input_size": (3, SIDE, SIDE)}
    config = transformers.TimmWrapperConfig(architecture=DINOV2, model_args=SIZE, pretrained_cfg=usual)
    wrapper = transformers.TimmWrapperModel(config)
    wrapper.timm_model.load_state_dict(owner.flat())
    wrapper.save_pretrained(tmp_path / "release")
    assert report(tmp_path / "release", owner.save(tmp_path / "flat.pt")).endswith("Verified.")


def test_custom_code_runs_only_when_trusted(custom, tmp_path, capsys):
    release, source = custom
    with open(release / "modeling_tile.py", "a") as file:
        file.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    command = ["verify", str(release), "--against", str(source)]
    assert main(command) == 2
    assert "--trust-remote-code" in capsys.readouterr().err and not (tmp_path / "ran").exists()
    assert main([*command, "--trust-remote-code"]) == 0
    assert "patch tokens, a batch" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("tokens[:, 5:]", "tokens[:, 1:]", "at the mean of the patch tokens"),
        ("self.head(tokens[:, 0])", "tokens[:, 0]", "at the head on the class token"),
        ("nn.GELU()", "nn.GELU('tanh')", "at the head on the class token"),
        ("'num_heads': 2", "'num_heads': 4", "at block 0, attention"),
    ],
)
def test_a_fault_in_custom_code_is_placed(custom, old, new, finding):
    code("modeling_tile.py", old, new)(custom[0])
    assert f"first diverge {finding}" in report(*custom, trust_remote_code=True)
