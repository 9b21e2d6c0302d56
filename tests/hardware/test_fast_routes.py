import pytest
import torch
from torch.nn import functional
from transformers import BertConfig, BertModel, SiglipVisionConfig, SiglipVisionModel

from burnish.hardware import Machine
from burnish.hardware import attention as routes
from burnish.hardware import frozen as shortcuts
from burnish.hardware.frozen import FrozenPass, can_pack
from burnish.hardware.machine import cpu_has

needs_bf16 = pytest.mark.skipif(not cpu_has("avx512_bf16"), reason="this CPU has no bf16 instructions")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.mark.parametrize("masking", ["none", "padding", "bias", "causal"])
def test_plain_attention_and_its_gradients_are_torchs(masking, monkeypatch):
    monkeypatch.setattr(routes, "is_faster_plainly", lambda *_: True)
    torch.manual_seed(0)
    joint = torch.randn(3, 2, 4, 7, 8, dtype=torch.float64, requires_grad=True)
    seen = (torch.arange(7) < torch.tensor([[7], [3]]))[:, None, None]
    mask = {"padding": seen, "bias": torch.randn(4, 7, 7, dtype=torch.float64)}.get(masking)
    ours = routes.attention(*joint, mask, causal=masking == "causal")
    stock = functional.scaled_dot_product_attention(*joint, mask, is_causal=masking == "causal")
    weights = torch.randn_like(stock)
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(*(torch.autograd.grad(output, joint, weights) for output in (ours, stock)))


@pytest.fixture(autouse=True)
def packing_for_few_rows(monkeypatch):
    monkeypatch.setattr(shortcuts, "_FEWEST_ROWS", 4)


def image_tower():
    model = SiglipVisionModel(SiglipVisionConfig(image_size=32, patch_size=8, **SIZES))
    return model, lambda: {"pixel_values": torch.randn(3, 3, 32, 32)}


def text_tower():
    mask = (torch.arange(9) < torch.tensor([[9], [2], [5]])).long()
    model = BertModel(BertConfig(vocab_size=50, **SIZES))
    return model, lambda: {"input_ids": torch.randint(50, (3, 9)), "attention_mask": mask}


@needs_bf16
@pytest.mark.parametrize("tower", [image_tower, text_tower])
def test_a_frozen_pass_is_as_near_to_fp32_as_plain_autocast_is(tower):
    torch.manual_seed(0)
    model, draw = tower()
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    machine = Machine(torch.device("cpu"), "bf16")
    frozen = FrozenPass(machine)
    for _ in range(3):
        inputs = draw()
        exact = model(**inputs).pooler_output
        with machine.autocast():
            plain = model(**inputs).pooler_output
        with frozen():
            fast = model(**inputs).pooler_output
        assert 0 < (fast - exact).norm() < 2 * (plain - exact).norm()


@pytest.mark.skipif(not can_pack(), reason="weights are packed only on x86")
@pytest.mark.parametrize("tower", [image_tower, text_tower])
def test_a_frozen_pass_in_fp32_packs_what_it_has_room_for_and_changes_nothing(tower, monkeypatch):
    packed, pack = [], shortcuts.packed_linear
    monkeypatch.setattr(shortcuts, "packed_linear", lambda weight, rows: packed.append(weight) or pack(weight, rows))
    monkeypatch.setattr(shortcuts, "_SMALLEST_PACKED", 32 * 64)
    monkeypatch.setitem(shortcuts._MOST_PACKED_BYTES, torch.float32, 3 * 4 * 32 * 64)
    torch.manual_seed(0)
    model, draw = tower()
    for parameter in model.eval().requires_grad_(False).parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    frozen = FrozenPass(Machine(torch.device("cpu")))
    for _ in range(3):
        inputs = draw()
        with frozen():
            fast = model(**inputs).pooler_output
        torch.testing.assert_close(fast, model(**inputs).pooler_output)
    assert [weight.numel() for weight in packed] == [32 * 64] * 3


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=needs_bf16)])
def test_a_batch_gives_the_same_bits_wherever_it_comes_in_a_frozen_pass(precision):
    layer, inputs = torch.nn.Linear(1536, 384), torch.randn(600, 1536)
    frozen = FrozenPass(Machine(torch.device("cpu"), precision))
    with frozen():
        assert torch.equal(layer(inputs), layer(inputs))


@needs_bf16
def test_a_frozen_pass_leaves_fp32_parts_in_fp32():
    layer, inputs = torch.nn.Linear(8, 8), torch.randn(4, 8)
    frozen = FrozenPass(Machine(torch.device("cpu"), "bf16"))
    for _ in range(3):
        with frozen(), torch.autocast("cpu", enabled=False):
            output = layer(inputs)
        assert torch.equal(output, layer(inputs))
