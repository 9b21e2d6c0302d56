"""Recomputing, compiling and FP8, in one process."""

import copy
import importlib.util
import os
import shutil

import pytest
import torch

from burnish.config.shared import ParallelSettings
from burnish.engine.strategy import apply_strategy
from burnish.engine.task import Loss, Task
from burnish.errors import InputError, MachineError
from burnish.hardware.fp8 import require_fp8
from burnish.models import build_student_teacher
from tests.distributed.trips import checkpoint, logged, trip, write_data
from tests.engine.toys import CPU, Regression

needs_torchao = pytest.mark.skipif(
    not (importlib.util.find_spec("torchao") or os.environ.get("BURNISH_REQUIRE_TORCHAO")),
    reason="needs torchao: make test-fp8",
)
EMULATED = {"fp8": True, "fp8_emulate": True}


class Tokens(Task):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        vit = {"embed_dim": 32, "depth": 4, "num_heads": 2, "patch_size": 8, "mask_k_bias": True, "layerscale": 1}
        self.vit = build_student_teacher(vit | options, "cpu")[0].train()
        for param in self.parameters():
            param.data += 0.1 * torch.randn_like(param)

    def count(self, batch):
        return len(batch)

    def forward(self, batch, step):
        return Loss(self.vit(batch).patches.sin().sum())

    def blocks(self):
        return list(self.vit.blocks)


def one_pass(task, machine=CPU, **settings):
    """The gradients, and the bytes that the forward pass kept for them."""
    task, kept = copy.deepcopy(task), []
    strategy = apply_strategy(task, machine, ParallelSettings(**settings))
    torch.manual_seed(1)
    pixels = torch.randn(4, 3, 32, 32).to(machine.device)
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.nbytes) or t, lambda t: t),
        machine.autocast(),
    ):
        loss = strategy.loss(pixels, 0)
    loss.total.backward()
    strategy.close()
    assert not any("forward" in vars(module) for module in task.modules())
    return {name: param.grad for name, param in task.named_parameters() if param.grad is not None}, sum(kept)


def distance(gradients, others):
    one, other = (torch.cat([gradient.flatten() for gradient in some.values()]) for some in (gradients, others))
    return float((one - other).norm() / other.norm())


@pytest.mark.filterwarnings("ignore:A saved_tensors_hooks context")
@pytest.mark.parametrize("kind", ["selective", "full"])
def test_recomputing_keeps_the_gradient_and_the_dropped_paths(kind):
    task = Tokens(drop_path_rate=0.3)
    (expected, usual), (found, kept) = one_pass(task), one_pass(task, activation_checkpointing=kind)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kept < usual / 4  # what selective checkpointing holds besides, it keeps to itself


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_blocks_share_one_graph():
    from torch._dynamo.utils import counters

    task, before = Tokens(), counters["stats"]["unique_graphs"]
    assert distance(one_pass(task, compile=True, activation_checkpointing="full")[0], one_pass(task)[0]) < 1e-4
    assert counters["stats"]["unique_graphs"] - before == 1


def test_the_limit_on_compiled_graphs_is_raised_only_while_training():
    config = importlib.import_module("torch._dynamo").config
    before = config.recompile_limit
    strategy = apply_strategy(Tokens(), CPU, ParallelSettings(compile=True))
    with strategy.plain():
        assert config.recompile_limit == before
    assert config.recompile_limit == 64 != before
    strategy.close(together=False)
    assert config.recompile_limit == before


def test_a_model_without_blocks_is_told_so():
    with pytest.raises(InputError, match="this model trains none"):
        apply_strategy(Regression(), CPU, ParallelSettings(compile=True))


def test_fp8_is_refused_on_hardware_without_it():
    with pytest.raises(MachineError, match="needs a GPU with FP8"):
        require_fp8(ParallelSettings(fp8=True), CPU)


@needs_torchao
def test_fp8_rounds_the_products_and_keeps_the_keys_bias_masked():
    task = Tokens()
    expected, found = one_pass(task)[0], one_pass(task, **EMULATED)[0]
    assert 0.005 < distance(found, expected) < 0.2  # e4m3 has three bits after the point
    assert not found["vit.blocks.0.attn.qkv.bias"].chunk(3)[1].any()


@needs_torchao
def test_fp8_takes_the_layers_that_match_and_fit(capsys):
    task = Tokens(ffn_hidden=40)
    one_pass(task, **EMULATED, fp8_filter=r"blocks\.[01]\.")
    assert "in 4 linear layers. Left out: vit.blocks.*.mlp.fc1 (32 x 40, not" in capsys.readouterr().err
    for pattern, message in (("mlp", "do not fit"), ("nothing", "No linear layer")):
        with pytest.raises(InputError, match=message):
            one_pass(task, **EMULATED, fp8_filter=pattern)


@needs_torchao
def test_a_run_with_fp8_leaves_the_same_kind_of_checkpoint_and_release(tmp_path):
    data, settings = write_data("dino", tmp_path), {f"parallel.{name}": on for name, on in EMULATED.items()}
    whole = {"crops.token_share": 1}  # on half of 16 patches, rounding moves the second step's loss by a tenth
    usual = trip("dino", data, tmp_path / "usual", whole)
    run = trip("dino", data, tmp_path / "run", settings | whole, release=True)
    assert "in 32 linear layers" in (run.path / "run.log").read_text()  # student, teacher, and two Gram teachers
    assert logged(run) != logged(usual) and logged(run)[:2] == pytest.approx(logged(usual)[:2], rel=0.05)
    assert run.summary["verified"] and run.summary["before"] == usual.summary["before"]
    assert (checkpoint(run) / "model.json").read_text() == (checkpoint(usual) / "model.json").read_text()
