import pytest
import torch

from burnish.errors import InputError
from burnish.models import build_student_teacher, load_teacher
from tests.models.vit.small import SIZE, noise, small_vit


@pytest.mark.parametrize(
    ("settings", "published"),
    [
        ("dinov3_vits16", 21_601_152),
        ("dinov3_vits16plus", 28_697_472),
        ("dinov3_vitb16", 85_669_632),
        ("dinov3_vitl16", 303_154_176),
        ("dinov3_vitl16plus", 403_915_776),
        ({"arch": "vit_so400m", "n_storage_tokens": 4}, 415_411_200),
        ({"arch": "vit_huge2", "n_storage_tokens": 4}, 630_754_560),
        ("dinov3_vith16plus", 840_633_600),
        ({"vit": {"arch": "vit_giant2", "n_storage_tokens": 4}}, 1_134_577_152),
        ("dinov3_vit7b16", 6_716_043_264),
        ("dinov2_vits14", 22_056_576),
    ],
)
def test_sizes_have_the_published_parameter_counts_and_allocate_nothing(settings, published):
    for model in build_student_teacher(settings):
        assert sum(tensor.numel() for tensor in model.parameters()) == published
        assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_the_teacher_is_a_frozen_copy_without_drop_path():
    student, teacher = build_student_teacher(SIZE | {"drop_path_rate": 0.3}, "cpu")
    torch.testing.assert_close(teacher.state_dict(), student.state_dict(), atol=0, rtol=0)
    assert student.training and all(tensor.requires_grad for tensor in student.parameters())
    assert not teacher.training and not any(tensor.requires_grad for tensor in teacher.parameters())
    assert (student.blocks[0].drop_path_rate, teacher.blocks[0].drop_path_rate) == (0.3, 0)


@pytest.mark.parametrize(
    "options",
    [
        {"pos_embed_grid": 2, "n_storage_tokens": 2, "mask_k_bias": True, "untie_cls_and_patch_norms": True},
        {"norm_layer": "rmsnorm", "ffn_layer": "swiglu", "untie_global_and_local_cls_norm": True},
    ],
)
def test_initialising_reaches_every_tensor(options):
    student, _ = build_student_teacher(SIZE | options)
    for tensor in student.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    assert all(tensor.isfinite().all() for tensor in student.initialise().state_dict().values())
    assert student.blocks[0].attn.qkv.weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_load_teacher_from_nothing_and_from_a_consolidated_file(tmp_path, capsys):
    pixels, model = noise(8, 8), small_vit(norm_eps=1e-5)
    assert load_teacher(SIZE)(pixels).cls.isfinite().all()
    state = model.state_dict(prefix="backbone.") | {"dino_head.last_layer.weight": torch.ones(2, 2)}
    torch.save({"teacher": state}, tmp_path / "teacher.pth")
    teacher = load_teacher(SIZE | {"drop_path_rate": 0.3}, tmp_path / "teacher.pth", shard=True)
    torch.testing.assert_close(teacher.train()(pixels).cls, model(pixels).cls)
    assert "without dino_head.last_layer.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("resnet50", "not a known architecture.*vit_small.*vit_7b"),
        ({"patchsize": 8}, "Did you mean vit.patch_size"),
        ({"depth": 0}, "vit.depth"),
        ({"num_heads": 5}, "cannot have 5 heads"),
        ({"pos_embed_rope_min_period": 1}, "or both"),
        ({"pos_embed_rope_base": 9, "pos_embed_rope_min_period": 1, "pos_embed_rope_max_period": 2}, "Give either"),
    ],
)
def test_bad_settings_say_what_to_do(settings, message):
    with pytest.raises(InputError, match=message):
        build_student_teacher(settings)
