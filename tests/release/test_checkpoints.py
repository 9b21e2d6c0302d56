"""`release` and `verify --against` on checkpoints that burnish did not train."""

import argparse
import json
import os
import pickle
import shutil
import stat
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import burnish
from burnish.cli import main
from burnish.errors import InputError
from burnish.release.vit import original
from tests.models.vit.small import perturbed, small_vit
from tests.release.planting import setting
from tests.release.sources import (
    DINOV2,
    DINOV3,
    GIANT,
    PLAIN,
    REGISTERS,
    SIDE,
    Lab,
    as_metas_dinov2,
    as_metas_dinov3,
    lab,
    photo,
    run_snippet,
    timm,
)

STAINED = (0.7, 0.58, 0.7), (0.21, 0.23, 0.18)


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def from_metas_trainer(convert):
    def state(owner):
        heads = {"dino_head.last_layer.weight": torch.ones(3, 2)}
        return {"teacher": prefixed("backbone.", convert(owner.model)) | heads}

    return state


# The model, its options, and how its owner saved it.
LAYOUTS = {
    "timm": (PLAIN, {}, Lab.flat),
    "timm with a classifier": (PLAIN, {"num_classes": 5}, Lab.flat),
    "timm without a qkv bias": (PLAIN, {"qkv_bias": False, "mlp_ratio": 2.5}, Lab.flat),
    "timm with positions for its registers": (PLAIN, {"reg_tokens": 2}, Lab.flat),
    "timm with layer scale": (DINOV2, {}, Lab.flat),
    "timm with registers and SwiGLU": (GIANT, {}, Lab.flat),
    "timm with a refine head": (GIANT, {"head": True}, Lab.flat),
    "timm's DINOv3": (DINOV3, {}, Lab.flat),
    "state_dict and module.": (REGISTERS, {"head": True}, lambda o: {"state_dict": prefixed("module.", o.flat())}),
    "model and _orig_mod.": (DINOV2, {}, lambda o: {"model": prefixed("_orig_mod.", o.flat()), "epoch": 3}),
    "backbone. and head.": (
        REGISTERS,
        {"head": True},
        lambda o: prefixed("backbone.", o.model.state_dict()) | prefixed("head.", o.head),
    ),
    "Meta's DINOv2": (DINOV2, {}, lambda o: as_metas_dinov2(o.model)),
    "Meta's DINOv2 trainer": (GIANT, {}, from_metas_trainer(as_metas_dinov2)),
    "Meta's DINOv3": (DINOV3, {}, lambda o: as_metas_dinov3(o.model)),
    "Meta's DINOv3 trainer": (DINOV3, {}, from_metas_trainer(as_metas_dinov3)),
}


def assert_is_faithful(owner, source, out, atol=1e-4, **options):
    """It passes each check, and its card's example gives what the owner's own model does."""
    made = burnish.export(source, out, image_size=SIDE, **options)
    assert made.passed and "timm's" in made.reference and "loaded strictly" in made.reference
    assert burnish.verify(out, against=source).passed
    found = torch.as_tensor(run_snippet(out, photo())["embedding"]).float()
    torch.testing.assert_close(found, owner.embed(photo()), atol=atol, rtol=0)


@pytest.fixture(scope="module")
def refined(tmp_path_factory):
    folder, owner = tmp_path_factory.mktemp("refined"), lab(head=True)
    burnish.export(owner.save(folder / "flat.pt"), folder / "release", mean=STAINED[0], std=STAINED[1])
    return owner, folder / "flat.pt", folder / "release"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_released(layout, tmp_path):
    name, options, saved = LAYOUTS[layout]
    owner = lab(name, **options)
    torch.save(saved(owner), tmp_path / "weights.pth")
    assert_is_faithful(owner, tmp_path / "weights.pth", tmp_path / "release")


@pytest.mark.parametrize(
    ("format_name", "layout"),
    [
        ("timm", "timm"),
        ("timm", "timm with positions for its registers"),
        ("timm", "timm with a refine head"),
        ("timm", "Meta's DINOv2 trainer"),
        ("timm", "Meta's DINOv3"),
        ("onnx", "timm with a refine head"),
        pytest.param("onnx", "Meta's DINOv3", marks=pytest.mark.slow),
    ],
)
def test_every_format_is_written(format_name, layout, tmp_path):
    if format_name == "onnx":
        pytest.importorskip("onnxruntime")
    name, options, saved = LAYOUTS[layout]
    owner = lab(name, **options)
    torch.save(saved(owner), tmp_path / "weights.pt")
    assert_is_faithful(owner, tmp_path / "weights.pt", tmp_path / "release", format=format_name)
    assert burnish.verify(tmp_path / "release").passed
    assert str(tmp_path).encode() not in b"".join(path.read_bytes() for path in tmp_path.glob("release/*.*"))


@pytest.mark.parametrize(
    ("format_name", "dtype", "layout"),
    [
        ("transformers", "bf16", "timm with a refine head"),
        ("transformers", "fp16", "Meta's DINOv2 trainer"),
        ("timm", "bf16", "timm with layer scale"),
        ("onnx", "bf16", "timm"),
        pytest.param("onnx", "fp16", "timm with a refine head", marks=pytest.mark.slow),
    ],
)
def test_16_bit_weights_halve_the_release(format_name, dtype, layout, tmp_path):
    if format_name == "onnx":
        pytest.importorskip("onnxruntime")
    name, options, saved = LAYOUTS[layout]
    owner, source, out = lab(name, **options), tmp_path / "weights.pt", tmp_path / "release"
    torch.save(saved(owner), source)
    assert_is_faithful(owner, source, out, atol=0.5, format=format_name, dtype=dtype)
    assert next(out.glob("model.*")).stat().st_size < 0.55 * source.stat().st_size
    assert burnish.verify(out).passed
    torch.save(saved(lab(name, seed=1, **options)), source)
    assert not burnish.verify(out, against=source).passed


def test_a_flat_checkpoint_comes_back_from_its_release_bit_for_bit(refined, tmp_path):
    owner, _, release = refined
    burnish.export(release, tmp_path / "flat", format="timm")
    torch.testing.assert_close(load_file(tmp_path / "flat/model.safetensors"), owner.flat(), atol=0, rtol=0)
    found = run_snippet(tmp_path / "flat", photo())["embedding"]
    torch.testing.assert_close(found, owner.embed(photo(), STAINED), atol=1e-4, rtol=0)
    assert burnish.verify(release, against=tmp_path / "flat/model.safetensors").passed


def test_a_16_bit_file_served_at_another_size(tmp_path):
    save_file({name: held.bfloat16() for name, held in lab(DINOV2).flat().items()}, tmp_path / "half.safetensors")
    for format_name in ("transformers", "timm"):
        made = burnish.export(tmp_path / "half.safetensors", tmp_path / format_name, format=format_name, image_size=12)
        assert made.passed and run_snippet(tmp_path / format_name, photo(41, 23))["patches"].shape == (1, 9, 128)


def test_a_transformers_folder_keeps_its_preprocessing(tmp_path):
    config = transformers.Dinov2Config(hidden_size=32, num_hidden_layers=2, num_attention_heads=4, patch_size=4)
    perturbed(transformers.Dinov2Model(config)).save_pretrained(tmp_path / "stock")
    sizes = {"size": {"shortest_edge": 23}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessor(**sizes, image_mean=STAINED[0], resample=2).save_pretrained(tmp_path / "stock")
    made = burnish.export(tmp_path / "stock", tmp_path / "release", format="timm")
    assert "Dinov2Model" in made.reference and not made.assumptions
    stored = json.loads((tmp_path / "release/config.json").read_text())["pretrained_cfg"]
    assert (stored["mean"], stored["interpolation"]) == (list(STAINED[0]), "bilinear")
    assert int(16 / stored["crop_pct"]) == 23


def test_the_two_commands(tmp_path, capsys):
    source, out = str(lab(head=True).save(tmp_path / "flat.pt")), str(tmp_path / "release")
    assert main(["release", source, "--out", out]) == 0
    said = capsys.readouterr()
    assert "Verified." in said.out
    assert all(words in said.err for words in ("2 attention heads", "16 px", "ImageNet's mean and std", "--resize"))
    assert "2 attention heads" in (tmp_path / "release/README.md").read_text()

    assert main(["verify", out, "--against", source, "--json"]) == 0
    rows = {row["name"]: row for row in json.loads(capsys.readouterr().out)["rows"]}
    views, cases = ("cls", "cls_mean", "patch tokens"), ("noise alone", "a batch", "another size")
    assert {"pixels", "file hashes", *(f"{view}, {case}" for view in views for case in cases)} < set(rows)
    assert main(["verify", out, "--against", source, "--atol", "1e-9"]) == 1
    assert main(["verify", out, "--against", source, "--vit.num_heads", "4"]) == 1
    assert "first diverge at block 0, attention" in capsys.readouterr().out
    assert main(["verify", out, "--against", source, "--device", "cuda:99"]) == 2


def test_what_the_owner_states_is_used_and_remembered(tmp_path, capsys):
    owner, out = lab(REGISTERS, num_heads=8, img_size=24), tmp_path / "release"
    source = str(owner.save(tmp_path / "flat.pt"))
    flags = ["--vit.num_heads", "8", "--vit.norm_eps", "1e-6", "--image-size", "24", "--resize", "squash"]
    assert main(["release", source, "--out", str(out), *flags, "--mean", "0.7,0.58,0.7", "--std", "0.2"]) == 0
    assert "assumes" not in capsys.readouterr().err
    oblong = photo(24, 24).resize((24, 72), 0)  # squashing all but undoes this, and a crop would not
    expected = owner.embed(oblong.resize((24, 24), 3), (STAINED[0], (0.2,) * 3))
    torch.testing.assert_close(run_snippet(out, oblong)["embedding"], expected, atol=0.05, rtol=0)
    assert burnish.verify(out, against=source).passed
    assert "the normalisation's mean" in burnish.verify(out, against=source, mean=[0.5]).rows[0].cause


def test_arch_gives_the_heads_and_the_colours(tmp_path):
    name = "test_vit"  # 64 wide, with 2 heads where one would be assumed
    owner = Lab(perturbed(timm.create_model(name, num_classes=0, img_size=32)))
    source, usual = owner.save(tmp_path / "flat.pt"), owner.model.pretrained_cfg
    burnish.export(source, tmp_path / "release", arch=name, resize="squash")
    expected = owner.embed(photo(32, 32), (usual["mean"], usual["std"]))
    found = run_snippet(tmp_path / "release", photo(32, 32))["embedding"]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    with pytest.raises(InputError, match=r"(?s)misshapen.*--arch vit_tiny_patch16_224 stands for"):
        burnish.export(source, tmp_path / "other", arch="vit_tiny_patch16_224")


def test_another_checkpoint_or_a_later_edit_fails(refined, tmp_path):
    owner, source, release = refined
    result = burnish.verify(release, against=Lab(owner.model).save(tmp_path / "headless.pt"))
    assert "first diverge at the head" in "\n".join(result.lines())

    copy = shutil.copytree(release, tmp_path / "copy")
    setting("preprocessor_config.json", "image_mean", value=[0.5] * 3)(copy)
    failed = [row.name for row in burnish.verify(copy, against=source).rows if not row.passed]
    assert (failed[0], failed[-1]) == ("pixels", "file hashes")


def test_a_checkpoint_with_a_nan_is_not_released(tmp_path):
    state = lab().flat()
    state["norm.bias"][0] = torch.nan
    torch.save(state, tmp_path / "flat.pt")
    assert main(["release", str(tmp_path / "flat.pt"), "--out", str(tmp_path / "release"), "--dtype", "fp16"]) == 1
    assert not (tmp_path / "release").exists()


def test_without_an_independent_reference_the_report_says_so(tmp_path, monkeypatch):
    torch.save(small_vit(norm_layer="rmsnorm").state_dict(), tmp_path / "rms.pt")
    made = burnish.export(tmp_path / "rms.pt", tmp_path / "rms", image_size=SIDE, settings={"vit.num_heads": 2})
    assert "burnish's own ViT" in made.reference and "timm has no RMSNorm" in made.reference
    with pytest.raises(InputError, match="timm has no RMSNorm"):
        burnish.export(tmp_path / "rms", tmp_path / "timm", format="timm")

    monkeypatch.setattr(original, "find_spec", lambda name: None)
    assert "timm is not installed" in burnish.export(lab().save(tmp_path / "flat.pt"), tmp_path / "flat").reference


def test_the_network_that_was_taken_is_named(tmp_path):
    student, teacher = lab(PLAIN), lab(PLAIN, seed=1)
    torch.save({"student": student.flat(), "teacher": teacher.flat()}, tmp_path / "both.pt")
    made = burnish.export(tmp_path / "both.pt", tmp_path / "release")
    assert 'those under "teacher", and not those under student' in made.assumptions[0]
    assert burnish.verify(tmp_path / "release", against=teacher.save(tmp_path / "teacher.pt")).passed


def test_a_head_that_lies_beside_the_wrapper_is_not_dropped_in_silence(refined, tmp_path):
    torch.save({"model": refined[0].model.state_dict(), "head": refined[0].head}, tmp_path / "apart.pt")
    assert "not those under head" in burnish.export(tmp_path / "apart.pt", tmp_path / "release").assumptions[0]


@pytest.mark.parametrize("name", ["eva02_tiny_patch14_224", "vit_small_patch16_rope_ape_224"])
def test_a_table_that_may_hide_rotary_positions_is_refused(name, tmp_path):
    source = lab(name, global_pool="token").save(tmp_path / "flat.pt")
    with pytest.raises(InputError, match="may add rotary positions"):
        burnish.export(source, tmp_path / "release")


def without(*names):
    return lambda state: {name: tensor for name, tensor in state.items() if name not in names}


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (without("blocks.1.ls1.gamma", "norm.bias"), "missing: blocks.1.ls1.gamma, norm.bias"),
        (without("pos_embed"), "it has no pos_embed"),
        (without("head.P", "head.mix.2.bias"), "missing: head.P, head.mix.2.bias"),
        (lambda state: state | {"fc_norm.weight": torch.ones(128)}, "no place for: fc_norm.weight"),
        (lambda state: state | {"head.scale": torch.ones(1)}, "no place for: head.scale"),
        (lambda state: state | {"head.Q": state["head.Q"].mT}, "head.Q is [3, 2, 128], not [3, 128, 2]"),
        (lambda state: state | {"norm.weight": torch.ones(3)}, "norm.weight is [3], not [128]"),
        (lambda state: {"model": state, "args": argparse.Namespace()}, "save its tensors alone"),
        (lambda state: {"model": state, "hook": os.getcwd}, "save its tensors alone"),
        (lambda state: [1, 2], "holds no vision transformer"),
    ],
)
def test_a_bad_checkpoint_is_refused_before_anything_is_written(refined, damage, complaint, tmp_path, capsys):
    torch.save(damage(refined[0].flat()), tmp_path / "flat.pt")
    assert main(["release", str(tmp_path / "flat.pt"), "--out", str(tmp_path / "release")]) == 2
    assert complaint in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["flat.pt"]


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_plain_pickle_is_refused_with_the_way_to_save_it_again(tmp_path):
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"cls_token": torch.ones(1)}, protocol=4))
    with pytest.raises(InputError, match="save its tensors alone"):
        burnish.export(tmp_path / "plain.pt", tmp_path / "release")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"image_size": 18}, "Try --image-size 16"),
        ({"mean": [124, 116, 104]}, "pixels that run from 0 to 1"),
        ({"std": [0.0]}, "above 0"),
        ({"arch": "vit_smal_patch16_224"}, "Did you mean vit_small_patch16_224"),
        ({"arch": "test_resnet"}, "not a plain vision transformer"),
        ({"settings": {"vit.heads": 2}}, "vit.num_heads"),
        ({"format": "gguf"}, "transformers, timm, onnx"),
        ({"push": "not/a/name"}, "not a name on the Hub"),
    ],
)
def test_a_bad_argument_names_its_cure(refined, options, complaint, tmp_path):
    with pytest.raises(InputError, match=complaint):
        burnish.export(refined[1], tmp_path / "release", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten_unasked(refined, tmp_path):
    _, source, release = refined
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    for out, complaint in ((tmp_path / "mine", "is not a release"), (source.parent, "holds the source")):
        with pytest.raises(InputError, match=complaint):
            burnish.export(source, out, overwrite=True)
    copy = shutil.copytree(release, tmp_path / "copy")
    with pytest.raises(InputError, match="--overwrite"):
        burnish.export(source, copy)
    (copy / ".git").mkdir()
    burnish.export(source, copy, format="timm", overwrite=True)
    assert (copy / ".git").is_dir() and sorted(path.name for path in tmp_path.iterdir()) == ["copy", "mine"]
    assert not (copy / "modeling_refine.py").exists() and (tmp_path / "mine/notes.txt").read_text() == "keep"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no umask")
@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_file_has_the_permissions_that_the_umask_gives(refined, umask, tmp_path):
    earlier = os.umask(umask)
    try:
        burnish.export(refined[1], tmp_path / "release")
    finally:
        os.umask(earlier)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*") if path.is_file()}
    assert modes == {0o666 & ~umask}


@pytest.mark.slow
def test_real_weights_as_a_flat_timm_checkpoint(tmp_path):
    try:
        stock = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    except OSError as error:
        pytest.skip(f"facebook/dinov2-small is not available: {error}")
    burnish.export("facebook/dinov2-small", tmp_path / "timm", format="timm", image_size=112)
    source = tmp_path / "timm/model.safetensors"
    for dtype in ("bf16", "fp32"):
        burnish.export(source, tmp_path / dtype, dtype=dtype)
        assert burnish.verify(tmp_path / dtype, against=source).passed
    names = run_snippet(tmp_path / "fp32", photo(112, 112))
    torch.testing.assert_close(names["embedding"], stock(names["pixel_values"]).pooler_output, atol=1e-3, rtol=0)
    setting("config.json", "layer_norm_eps", value=1e-5)(tmp_path / "fp32")
    assert "block 0, attention" in "\n".join(burnish.verify(tmp_path / "fp32", against=source).lines())
