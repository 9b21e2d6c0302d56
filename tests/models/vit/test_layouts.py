import argparse
import json
import re

import pytest
import torch
import transformers
from safetensors.torch import save_file

from burnish.config.vit import ViTSettings
from burnish.errors import InputError
from burnish.models.vit.layouts import read_state
from burnish.models.vit.loading import read_checkpoint
from burnish.models.vit.stock import stock_obstacles, write_stock
from tests.models.vit.small import all_tokens, noise, perturbed, small_vit

SHAPES = [(16, 16), (24, 24), (8, 8), (12, 28), (18, 13)]
STOCK_SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 16}
TWO_HEADS = ViTSettings(num_heads=2)


def assert_same_tokens(ours, theirs, shapes=SHAPES):
    for shape in shapes:
        pixels = noise(*shape, dtype=torch.float64)
        torch.testing.assert_close(all_tokens(ours.double()(pixels)), theirs(pixels), atol=1e-5, rtol=0)


def last_hidden_state(model):
    return lambda pixels: model.double()(pixels).last_hidden_state


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dinov2", {}),
        ("dinov2", {"use_swiglu_ffn": True, "qkv_bias": False, "layer_norm_eps": 1e-2}),
        ("dinov2_with_registers", {"num_register_tokens": 3}),
        ("dinov3_vit", {"intermediate_size": 48}),
        ("dinov3_vit", {"intermediate_size": 40, "use_gated_mlp": True, "hidden_act": "silu", "key_bias": True}),
        ("dinov3_vit", {"intermediate_size": 48, "num_register_tokens": 4, "rope_theta": 20.0, "value_bias": False}),
        ("dinov3_vit", {"intermediate_size": 48, "query_bias": False, "value_bias": False, "mlp_bias": False}),
    ],
)
def test_reads_what_transformers_saved(tmp_path, kind, options):
    stock = perturbed(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **STOCK_SIZE, **options))
    )
    stock.save_pretrained(tmp_path, max_shard_size="60KB")
    weights = read_checkpoint(tmp_path)
    assert (weights.layout, weights.notes, weights.heads) == ("transformers", [], {})
    assert_same_tokens(weights.model(), last_hidden_state(stock))

    pixels, mask = noise(16, 16, dtype=torch.float64), torch.arange(32).view(2, 16) % 3 == 0
    masked = stock(pixels, bool_masked_pos=mask).last_hidden_state
    torch.testing.assert_close(all_tokens(weights.model(torch.float64)(pixels, mask)), masked, atol=1e-5, rtol=0)

    in_memory = read_state(stock.float().state_dict(), "memory", TWO_HEADS)
    torch.testing.assert_close(in_memory.tensors, weights.tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "stock_class"),
    [
        ({"pos_embed_grid": 4}, "Dinov2Model"),
        ({"pos_embed_grid": 4, "ffn_layer": "swiglu", "ffn_bias": False, "proj_bias": False}, "Dinov2Model"),
        ({"pos_embed_grid": 4, "layerscale": 0, "mask_k_bias": True, "ffn_ratio": 2}, "Dinov2Model"),
        ({"pos_embed_grid": 4, "pos_embed_antialias": True}, "Dinov2WithRegistersModel"),
        ({"pos_embed_grid": 4, "pos_embed_antialias": True, "n_storage_tokens": 2}, "Dinov2WithRegistersModel"),
        ({"layerscale": 0, "qkv_bias": False, "proj_bias": False}, "DINOv3ViTModel"),
        ({"n_storage_tokens": 4, "mask_k_bias": True, "untie_global_and_local_cls_norm": True}, "DINOv3ViTModel"),
        ({"ffn_layer": "swiglu32", "pos_embed_rope_min_period": 1, "pos_embed_rope_max_period": 9}, "DINOv3ViTModel"),
    ],
)
def test_transformers_loads_what_we_wrote(tmp_path, options, stock_class):
    ours = small_vit(**options)
    write_stock(tmp_path, ours.architecture, ours.state_dict())
    stock, loaded = transformers.AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert type(stock).__name__ == stock_class
    assert not any(loaded.values())
    assert_same_tokens(ours, last_hidden_state(stock))
    assert_same_tokens(read_checkpoint(tmp_path).model(), last_hidden_state(stock), SHAPES[-1:])


@pytest.mark.parametrize(
    "options",
    [
        {"norm_layer": "rmsnorm"},
        {"untie_cls_and_patch_norms": True},
        {"pos_embed_rope_min_period": 0.5, "pos_embed_rope_max_period": 9},
        {"pos_embed_rope_normalize_coords": "max"},
        {"pos_embed_grid": 4, "ffn_ratio": 1.5},
        {"pos_embed_grid": 4, "n_storage_tokens": 2},
    ],
)
def test_options_without_a_stock_class_are_not_written_as_one(tmp_path, options):
    ours = small_vit(**options)
    (obstacle,) = stock_obstacles(ours.architecture)
    with pytest.raises(InputError, match=obstacle):
        write_stock(tmp_path, ours.architecture, ours.state_dict())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_small_patch14_dinov2", {}),
        ("vit_small_patch14_reg4_dinov2", {"num_classes": 5}),
        ("vit_giant_patch14_reg4_dinov2", {}),
        ("vit_small_patch16_224", {"reg_tokens": 2}),
        ("vit_small_patch16_dinov3_qkvb", {}),
        ("vit_small_plus_patch16_dinov3", {}),
    ],
)
def test_reads_timm(name, options):
    timm = pytest.importorskip("timm")
    size = {"embed_dim": 48, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16, "dynamic_img_size": True}
    theirs = perturbed(timm.create_model(name, **{"num_classes": 0} | size | options))
    weights = read_state(theirs.state_dict(), name, TWO_HEADS)
    assert weights.layout == "timm"
    assert set(weights.heads) == ({"head.weight", "head.bias"} if "num_classes" in options else set())
    assert any("no mask token" in note for note in weights.notes)
    assert_same_tokens(weights.model(), theirs.double().forward_features, SHAPES[:-1])


@pytest.mark.parametrize(
    "name", ["eva02_tiny_patch14_224", "vit_small_patch16_rope_ape_224", "vit_small_patch16_dinov3"]
)
def test_timms_other_rotary_positions_are_refused(tmp_path, name):
    theirs = pytest.importorskip("timm").create_model(name, num_classes=0, embed_dim=48, depth=1, num_heads=2)
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, "pretrained_cfg": {}}))
    if "dinov3" in name:
        assert read_checkpoint(tmp_path, TWO_HEADS).layout == "timm"
    else:
        with pytest.raises(InputError, match=f"{name}, whose rotary positions"):
            read_checkpoint(tmp_path, TWO_HEADS)


def metas_dinov3(model, bias_mask):
    state = dict(model.state_dict())
    state["rope_embed.periods"] = (100 ** (torch.arange(4) / 4)).bfloat16()
    return state | {f"blocks.{block}.attn.qkv.bias_mask": bias_mask for block in range(2)}


def test_reads_metas_dinov3_trainer_file(tmp_path):
    model = small_vit(n_storage_tokens=4, mask_k_bias=True, norm_layer="layernormbf16", ffn_layer="swiglu")
    state = metas_dinov3(model, torch.tensor([1.0, 0.0, 1.0]).repeat_interleave(32))
    state = {f"module.backbone.{name}": tensor for name, tensor in state.items()}
    torch.save({"teacher": state | {"module.dino_head.last_layer.weight": torch.ones(3, 2)}}, tmp_path / "teacher.pth")
    weights = read_checkpoint(tmp_path / "teacher.pth")
    assert (weights.layout, weights.architecture) == ("dinov3", model.architecture)
    assert list(weights.heads) == ["dino_head.last_layer.weight"]
    assert any("stored rounded" in note for note in weights.notes)
    assert_same_tokens(weights.model(), lambda pixels: all_tokens(model.double()(pixels)))


def test_a_bias_mask_of_zeros_switches_the_whole_bias_off():
    weights = read_state(metas_dinov3(small_vit(), torch.zeros(96)), "released.pth")
    assert not weights.tensors["blocks.1.attn.qkv.bias"].any()


def test_rope_periods_give_their_minimum_and_maximum():
    state = {**small_vit().state_dict(), "rope_embed.periods": torch.tensor([0.3, 0.9, 2.7, 8.1]).bfloat16()}
    found = read_state(state, "file").architecture
    assert (found.pos_embed_rope_base, found.pos_embed_rope_min_period, found.pos_embed_rope_max_period) == (
        None,
        0.3,
        8.1,
    )
    with pytest.raises(InputError, match="periods does not follow"):
        read_state(state, "file", ViTSettings(pos_embed_rope_base=100))


def test_reads_metas_dinov2_with_chunked_blocks_and_a_packed_swiglu():
    model = small_vit(pos_embed_grid=4, pos_embed_antialias=True, n_storage_tokens=4, ffn_layer="swiglu")
    state = dict(model.state_dict())
    state["register_tokens"] = state.pop("storage_tokens")
    for gate in [name for name in state if ".w1." in name]:
        state[gate.replace("w1", "w12")] = torch.cat([state.pop(gate), state.pop(gate.replace("w1", "w2"))])
    state = {re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", name): tensor for name, tensor in state.items()}
    weights = read_state({"state_dict": {f"_orig_mod.{name}": held for name, held in state.items()}}, "file", TWO_HEADS)
    assert (weights.layout, weights.architecture) == ("dinov2", model.architecture)
    torch.testing.assert_close(weights.tensors, dict(model.state_dict()), atol=0, rtol=0)


def test_of_a_student_and_a_teacher_the_teacher_is_read():
    student, teacher = small_vit(), perturbed(small_vit(), seed=1)
    state = student.state_dict(prefix="student.backbone.") | teacher.state_dict(prefix="teacher.backbone.")
    assert torch.equal(read_state(state, "file").tensors["cls_token"], teacher.cls_token)


def test_what_shapes_cannot_tell_is_said():
    (note,) = read_state(small_vit().state_dict(), "file").notes
    assert all(name in note for name in ("vit.num_heads", "vit.norm_eps", "vit.pos_embed_rope_base"))


def test_every_fault_is_listed():
    state = {**small_vit(depth=3).state_dict(), "fc_norm.weight": torch.ones(32), "norm.bias": torch.ones(31)}
    del state["blocks.0.ls1.gamma"]
    with pytest.raises(InputError) as refusal:
        read_state(state, "flat.pt")
    for line in (
        "flat.pt",
        "missing: blocks.0.ls1.gamma",
        "no place for: fc_norm.weight",
        "norm.bias is [31], not [32]",
    ):
        assert line in str(refusal.value)


def test_no_single_missing_tensor_goes_unnoticed():
    whole = small_vit(depth=3, ffn_layer="swiglu").state_dict()
    for name in [name for name in whole if not name.startswith(("blocks.1", "blocks.2", "mask_token"))]:
        with pytest.raises(InputError):
            read_state({key: tensor for key, tensor in whole.items() if key != name}, "file")


def test_settings_that_contradict_the_checkpoint_name_the_tensor():
    with pytest.raises(InputError, match="no place for: storage_tokens"):
        read_state(small_vit(n_storage_tokens=4).state_dict(), "file", ViTSettings(n_storage_tokens=0))


def test_unusable_files_are_refused_by_name(tmp_path):
    torch.save({"args": argparse.Namespace(), "teacher": {}}, tmp_path / "code.pt")
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\x00\x00")
    (tmp_path / "text.pt").write_text("hello there")
    save_file({"fc.weight": torch.ones(2)}, tmp_path / "resnet.safetensors")
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert" / "config.json").write_text(json.dumps({"model_type": "bert"}))
    reasons = {
        "code.pt": "needs code",
        "cut.safetensors": "not a readable",
        "text.pt": "not a readable",
        "resnet.safetensors": "no vision transformer",
        "bert": "not a DINO-style",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{name}.*{reason}"):
            read_checkpoint(tmp_path / name)


@pytest.mark.slow
def test_matches_the_stock_class_on_real_weights():
    try:
        stock = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small is not available: {error}")
    ours = read_checkpoint("facebook/dinov2-small").model()
    with torch.no_grad():
        pixels = noise(112, 112)
        theirs, mine = stock(pixels).last_hidden_state, all_tokens(ours(pixels))
        exact = stock.double()(pixels.double()).last_hidden_state
        assert (mine - exact).abs().max() < 5 * (theirs - exact).abs().max()
        assert_same_tokens(ours, last_hidden_state(stock), [(224, 224), (56, 56), (70, 126)])
