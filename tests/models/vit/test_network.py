import math

import pytest
import torch

from burnish.models.vit.positions import patch_coordinates, resized_table, rope_periods
from tests.models.vit.small import all_tokens, noise, small_vit


@pytest.mark.parametrize("options", [{"n_storage_tokens": 2}, {"pos_embed_grid": 3}])
def test_packed_crops_give_what_each_gives_alone(options):
    model, crops = small_vit(**options), [noise(16, 16), noise(8, 12, samples=3)]
    for together, class_only, crop in zip(model(crops), model(crops, class_only=True), crops):
        torch.testing.assert_close(all_tokens(together), all_tokens(model(crop)))
        torch.testing.assert_close(class_only.cls, together.cls)


def test_dropped_paths_are_not_computed_and_the_rest_are_scaled_up():
    model, plain = small_vit(depth=1, drop_path_rate=0.5).train(), small_vit(depth=1)
    with torch.no_grad():
        model.blocks[0].ls1.gamma.zero_()
        plain.blocks[0].ls1.gamma.zero_()
        plain.blocks[0].ls2.gamma.zero_()
    crops, rows = [noise(8, 8, samples=4), noise(4, 4, samples=6)], []
    model.blocks[0].mlp.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    outputs, skipped = model(crops), plain(crops)
    assert rows == [2 * 5 + 3 * 2]

    with torch.no_grad():
        plain.blocks[0].ls2.gamma.copy_(2 * model.blocks[0].ls2.gamma)
    for output, without, doubled in zip(outputs, skipped, plain(crops)):
        was_skipped, was_kept = (torch.isclose(output.cls, other.cls, atol=1e-5).all(1) for other in (without, doubled))
        assert torch.equal(was_kept, ~was_skipped)
        assert was_kept.sum() == len(was_kept) // 2
    model.eval()(crops)
    assert rows[-1] == 4 * 5 + 6 * 2


def test_the_masked_key_bias_has_no_effect_and_no_gradient():
    model, pixels = small_vit(mask_k_bias=True), noise(8, 8)
    before, bias = model(pixels).cls, model.blocks[0].attn.qkv.bias
    before.pow(3).sum().backward()
    assert [bool(third.any()) for third in bias.grad.chunk(3)] == [True, False, True]
    bias.data[32:64] += 1
    assert torch.equal(model(pixels).cls, before)


def test_each_untied_norm_serves_its_own_tokens():
    model = small_vit(n_storage_tokens=1, untie_cls_and_patch_norms=True, untie_global_and_local_cls_norm=True)
    for value, norm in enumerate((model.norm, model.cls_norm, model.local_cls_norm)):
        torch.nn.init.zeros_(norm.weight)
        torch.nn.init.constant_(norm.bias, value)

    def served_by():
        return [[part.unique().item() for part in tokens] for tokens in model([noise(8, 8), noise(4, 4)])]

    assert served_by() == [[1, 1, 0], [1, 1, 0]]
    model.train()
    assert served_by() == [[1, 1, 0], [2, 2, 0]]


def test_rmsnorm_follows_its_formula():
    norm, tokens = small_vit(norm_layer="rmsnorm").norm, torch.randn(3, 32) * 0.01
    torch.testing.assert_close(norm(tokens), tokens / (tokens.pow(2).mean(1, keepdim=True) + 1e-5).sqrt() * norm.weight)


@pytest.mark.parametrize(
    ("way", "last_patch"), [("separate", [0.5, 0.75]), ("min", [0.5, 2.5]), ("max", [-0.25, 0.75])]
)
def test_coordinates(way, last_patch):
    architecture = small_vit(pos_embed_rope_normalize_coords=way).architecture
    assert patch_coordinates(architecture, 2, 4, augment=False)[-1].tolist() == last_patch


def test_periods_run_from_the_minimum_to_the_maximum():
    architecture = small_vit(pos_embed_rope_min_period=0.5, pos_embed_rope_max_period=4).architecture
    assert rope_periods(architecture).tolist() == pytest.approx([0.5, 1, 2, 4])


@pytest.mark.parametrize("kind", ["shift", "jitter", "rescale"])
def test_coordinates_are_augmented_within_their_bounds_and_in_training_only(kind):
    torch.manual_seed(0)
    model = small_vit(**{f"pos_embed_rope_{kind}_coords": 2})
    plain = patch_coordinates(model.architecture, 2, 2, augment=False)
    drawn = torch.stack([patch_coordinates(model.architecture, 2, 2, augment=True) for _ in range(100)])
    change, bound = (drawn - plain, 2) if kind == "shift" else ((drawn / plain).log(), math.log(2))
    torch.testing.assert_close(change, change[:, :1].expand_as(change))
    assert -bound <= change.min() < -0.9 * bound and 0.9 * bound < change.max() <= bound
    assert torch.allclose(change[..., 0], change[..., 1]) == (kind == "rescale")

    pixels = noise(8, 8)
    assert torch.equal(model(pixels).cls, model(pixels).cls)
    assert not torch.equal(model.train()(pixels).cls, model(pixels).cls)


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")
def test_an_antialiased_table_has_the_cpus_gradient_on_mps():
    values = torch.randn(1, 16, 8)
    tables = [values.clone().to(device).requires_grad_() for device in ("cpu", "mps")]
    for table in tables:
        resized = resized_table(table, 3, 2, antialias=True)
        assert resized.device == table.device
        resized.square().sum().backward()
    torch.testing.assert_close(tables[0].grad, tables[1].grad.cpu())
