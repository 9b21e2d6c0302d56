"""What only a GPU can show. `make gpu` runs these, on drawn data and random weights."""

import importlib.util

import pytest
import torch

from burnish.config.recipes import RECIPES
from burnish.errors import Interrupted, MachineError
from burnish.hardware import Machine
from tests.distributed.trips import logged, stop_on, trip, write_data
from tests.engine.test_strategy import Tokens, distance, one_pass

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

CUDA = {"train.device": "cuda"}


def has_capability(*least):
    return torch.cuda.get_device_capability() >= least


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-3), ("bf16", 0.1)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_starts_as_on_the_cpu_and_ends_verified(tmp_path, recipe, precision, tolerance):
    if precision == "bf16" and not has_capability(8, 0):
        pytest.skip("this GPU has no bf16")
    data = write_data(recipe, tmp_path)
    run = trip(recipe, data, tmp_path / "cuda", CUDA | {"train.precision": precision}, release=True)
    assert logged(run)[0] == pytest.approx(logged(trip(recipe, data, tmp_path / "cpu"))[0], rel=tolerance)
    assert run.summary["verified"] and run.summary["skipped_steps"] == 0


def test_fp16_finds_its_loss_scale_and_keeps_it_over_a_stop(tmp_path):
    data, settings = write_data("dino", tmp_path), CUDA | {"train.precision": "fp16"}
    whole = trip("dino", data, tmp_path / "whole", settings, max_steps=30)
    with pytest.raises(Interrupted):
        trip("dino", data, tmp_path / "run", settings, max_steps=30, fault=stop_on(0, 15))
    run = trip("dino", data, tmp_path / "run", settings, max_steps=30)
    assert len(logged(whole)) > 15
    assert 0.5 <= logged(run, "loss_scale")[-1] / logged(whole, "loss_scale")[-1] <= 2
    assert run.summary["skipped_steps"] <= whole.summary["skipped_steps"] + 1  # a lost scale would be sought again
    assert logged(run)[-1] == pytest.approx(logged(whole)[-1], rel=0.1)


@pytest.mark.parametrize("checkpointing", ["none", "selective", "full"])
def test_compiled_blocks_give_the_eager_gradient(checkpointing):
    task, machine = Tokens(), Machine(torch.device("cuda"))
    found = one_pass(task, machine, compile=True, activation_checkpointing=checkpointing)[0]
    assert distance(found, one_pass(task, machine)[0]) < 1e-2


@pytest.mark.parametrize("compiled", [False, True])
def test_fp8_products_are_near_bf16s(compiled):
    if not (has_capability(8, 9) and importlib.util.find_spec("torchao")):
        pytest.skip("needs torchao and a GPU with FP8")
    task, machine = Tokens(embed_dim=128), Machine(torch.device("cuda"), "bf16")
    found = one_pass(task, machine, fp8=True, compile=compiled)[0]  # 68 tokens, which is no multiple of 16
    assert 0.005 < distance(found, one_pass(task, machine)[0]) < 0.4


def test_a_gpu_without_fp8_says_so(tmp_path):
    if has_capability(8, 9):
        pytest.skip("this GPU has FP8")
    with pytest.raises(MachineError, match="needs a GPU with FP8"):
        trip("dino", write_data("dino", tmp_path), tmp_path / "run", CUDA | {"parallel.fp8": True})


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_gpus_give_one_gpus_losses(tmp_path, recipe, strategy):
    data, settings = write_data(recipe, tmp_path), CUDA | {"parallel.strategy": strategy}
    run, alone = trip(recipe, data, tmp_path / "two", settings, devices=2), trip(recipe, data, tmp_path / "one", CUDA)
    assert logged(run) == pytest.approx(logged(alone), rel=1e-2)
    assert run.summary["verified"]
