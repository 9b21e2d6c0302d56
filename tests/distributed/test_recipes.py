"""Every recipe on several ranks, against the same run in one process."""

import json
import shutil
import signal
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish.checkpoints import DamagedCheckpoint, read_weights
from burnish.config.recipes import RECIPES
from burnish.config.vit import ViTSettings
from burnish.errors import InputError, Interrupted, MachineError
from burnish.models import load_teacher
from tests.distributed.trips import (
    assert_identical,
    assert_same_training,
    checkpoint,
    logged,
    stop_on,
    trip,
    write_data,
)
from tests.engine.test_strategy import needs_torchao
from tests.readers.streams import SMALL, write_stream
from tests.recipes.dino.by_hand import pretrained
from tests.recipes.dino.tiny import NOISY

pytestmark = pytest.mark.slow

DDP, FSDP = {"parallel.strategy": "ddp"}, {"parallel.strategy": "fsdp"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A recipe's data, and its run in one process."""

    @cache
    def made(recipe, **settings):
        folder = tmp_path_factory.mktemp(recipe)
        data = write_data(recipe, folder)
        return data, trip(recipe, data, folder / "run", settings)

    return made


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_two_ranks_give_one_ranks_result(crews, alone, tmp_path, recipe, strategy):
    (data, reference), crew = alone(recipe), crews(2)
    run, other = crew.run(trip, recipe, data, tmp_path, {"parallel.strategy": strategy}, release=strategy == "fsdp")
    assert_same_training(run, reference)
    assert (run.summary["status"], run.summary["verified"]) == ("done", strategy == "fsdp")
    assert (checkpoint(run) / "model").is_dir() == (strategy == "fsdp")
    assert other.path == run.path and crew.said(1) == ""
    assert crew.said(0).count("Before training") == 1 and "rank0" not in crew.said(0)


@pytest.mark.parametrize("recipe", RECIPES)
def test_ranks_with_fewer_samples_than_passes_add_nothing(crews, alone, tmp_path, recipe):
    data, reference = alone(recipe)
    settings = FSDP | {"train.micro_batch_size": 1}
    assert_same_training(crews(3).run(trip, recipe, data, tmp_path, settings)[0], reference)


@pytest.mark.parametrize(("recipe", "strategy"), [("dino", "fsdp"), ("vljepa", "ddp")])
def test_a_batch_may_be_smaller_than_the_ranks(crews, alone, tmp_path, recipe, strategy):
    data, reference = alone(recipe, **{"train.batch_size": 2})
    settings = {"parallel.strategy": strategy, "train.batch_size": 2}
    assert_same_training(crews(3).run(trip, recipe, data, tmp_path, settings)[0], reference)
    assert "work for only 2 of the ranks" in crews(3).said()


def test_pretrained_and_frozen_teachers_are_sharded_too(crews, alone, tmp_path):
    settings = {"model": pretrained(tmp_path / "start"), "teacher.distil_from": pretrained(tmp_path / "teacher")}
    settings |= {f"vit.{name}": None for name in ViTSettings.model_fields}
    data, reference = alone("dino", **settings)
    assert_same_training(crews(2).run(trip, "dino", data, tmp_path / "run", FSDP | settings)[0], reference)


def test_two_nodes_shard_within_each_and_fill_their_own_caches(crews, alone, tmp_path):
    data, reference = alone("vljepa", **{"x_encoder.lr_multiplier": 0})
    crew = crews(4, ranks_on_node=2)
    run = crew.run(trip, "vljepa", data, tmp_path, FSDP | {"x_encoder.lr_multiplier": 0})[0]
    assert "2 ranks share one copy of the model, in 2 groups" in crew.said()
    assert_same_training(run, reference)


def test_each_feature_is_cached_by_one_rank(crews, tmp_path):
    crew = crews(2)
    shutil.rmtree(crew.folder / "cache-0" / "burnish" / "features", ignore_errors=True)
    crew.run(trip, "vljepa", write_data("vljepa", tmp_path), tmp_path / "run", {"x_encoder.lr_multiplier": 0})
    stored = [path.read_bytes() for path in (crew.folder / "cache-0").glob("burnish/features/*/keys.bin")]
    assert stored and all(
        len({keys[at : at + 16] for at in range(0, len(keys), 24)}) * 24 == len(keys) for keys in stored
    )


@pytest.mark.parametrize(("recipe", "kind"), [("dino", "selective"), ("seq2seq", "full")])
def test_recomputing_sharded_blocks_changes_nothing(crews, alone, tmp_path, recipe, kind):
    data, reference = alone(recipe)
    settings = FSDP | {"parallel.activation_checkpointing": kind}
    settings |= {"train.group_by_length": False} if recipe == "seq2seq" else {}
    assert_same_training(crews(2).run(trip, recipe, data, tmp_path, settings)[0], reference)


def traced_trip(*arguments):
    """Generating the code would take minutes, and `test_strategy` does that."""
    with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
        return trip(*arguments)


def test_sharded_blocks_compile(crews, alone, tmp_path):
    (data, reference), settings = alone("vljepa"), FSDP | {"parallel.compile": True}
    assert_same_training(crews(2).run(traced_trip, "vljepa", data, tmp_path, settings)[0], reference)


@pytest.mark.parametrize("strategy", [DDP, FSDP], ids=["ddp", "fsdp"])
def test_a_signal_to_one_rank_saves_on_all_and_resumes_bit_for_bit(crews, alone, tmp_path, strategy):
    data, crew, settings = alone("dino")[0], crews(2), strategy | NOISY
    whole = crew.run(trip, "dino", data, tmp_path / "whole", settings)[0]
    stops = crew.attempt(trip, "dino", data, tmp_path / "run", settings, fault=stop_on(1, 2))
    assert [(type(stop), stop.exit_code) for stop in stops] == [(Interrupted, 143)] * 2
    summary = burnish.Run(tmp_path / "run").summary
    assert (summary["status"], summary["steps"]) == ("interrupted", 3)
    assert_identical(crew.run(trip, "dino", data, tmp_path / "run", settings | {"train.workers": 1})[0], whole)


@pytest.fixture(scope="module")
def stopped(crews, alone, tmp_path_factory):
    """A dino run that two sharded ranks left after three steps."""
    out = tmp_path_factory.mktemp("stopped")
    crews(2).attempt(trip, "dino", alone("dino")[0], out, FSDP, fault=stop_on(0, 2))
    return out


@pytest.mark.parametrize("size", [1, 3])
def test_two_ranks_checkpoint_resumes_on_another_number(crews, alone, stopped, tmp_path, capsys, size):
    (data, reference), out = alone("dino"), shutil.copytree(stopped, tmp_path / "moved")
    run = trip("dino", data, out) if size == 1 else crews(size).run(trip, "dino", data, out)[0]
    assert f"goes from 2 to {size} ranks" in (run.path / "run.log").read_text()
    assert_same_training(run, reference)


def test_one_ranks_checkpoint_is_sharded_as_it_resumes(crews, alone, tmp_path):
    data, reference = alone("seq2seq")
    with pytest.raises(Interrupted):
        trip("seq2seq", data, tmp_path, fault=stop_on(0, 2))
    run = crews(2).run(trip, "seq2seq", data, tmp_path, FSDP)[0]
    assert_same_training(run, reference)
    assert burnish.evaluate(checkpoint(run), data) == pytest.approx(burnish.evaluate(checkpoint(reference), data))


def test_one_process_evaluates_and_releases_from_shards(alone, stopped, tmp_path):
    folder = stopped / "checkpoints" / "step-000003"
    assert not [path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".json", ".safetensors")]
    assert burnish.export(folder, tmp_path / "release").passed
    assert burnish.evaluate(folder, alone("dino")[0]) == burnish.evaluate(tmp_path / "release", alone("dino")[0])
    released = load_file(tmp_path / "release" / "model.safetensors")["embeddings.cls_token"]
    assert torch.equal(released, read_weights(folder)["teacher.backbone.cls_token"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_own_reader_finds_the_same_weights(stopped):
    from torch.distributed.checkpoint import HuggingFaceStorageReader, load

    folder = stopped / "checkpoints" / "step-000003"
    ours = {name: tensor for name, tensor in read_weights(folder).items() if name.startswith("student.")}
    theirs = {name: torch.full_like(tensor, torch.nan) for name, tensor in ours.items()}
    load(theirs, storage_reader=HuggingFaceStorageReader(str(folder / "model")))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("fault", ["flipped", "missing", "unlisted"])
def test_a_damaged_shard_is_noticed(stopped, tmp_path, fault):
    folder = shutil.copytree(stopped / "checkpoints" / "step-000003", tmp_path / "step")
    shard, manifest = max((folder / "model").iterdir()), json.loads((folder / "checksums.json").read_text())
    content = shard.read_bytes()
    shard.unlink()
    if fault == "flipped":
        shard.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    if fault == "unlisted":
        del manifest["sha256"][f"model/{shard.name}"]
        (folder / "checksums.json").write_text(json.dumps(manifest))
    with pytest.raises(DamagedCheckpoint):
        read_weights(folder)


def test_ranks_pass_over_a_damaged_checkpoint_together(crews, alone, stopped, tmp_path):
    (data, reference), out = alone("dino"), shutil.copytree(stopped, tmp_path / "run")
    max((out / "checkpoints" / "step-000003" / "training").iterdir()).unlink()
    run = crews(2).run(trip, "dino", data, out)[0]
    assert crews(2).said().count("is damaged") == 1
    assert_same_training(run, reference)


def sharded_teacher(weights):
    from burnish import distributed

    with distributed.joined(), torch.no_grad():
        teacher = load_teacher(weights=weights, shard=True)
        output = teacher(torch.ones(2, 3, 32, 32).cumsum(2) / 32).cls.numpy()
        return output, sum(param.to_local().numel() for param in teacher.blocks.parameters())


def test_a_consolidated_file_is_sharded_as_it_loads(crews, stopped, tmp_path):
    teacher = load_teacher(weights=stopped / "checkpoints" / "step-000003")
    torch.save({"teacher": teacher.state_dict(prefix="backbone.")}, tmp_path / "teacher.pth")
    whole = load_teacher(weights=tmp_path / "teacher.pth")
    for output, held in crews(2).run(sharded_teacher, tmp_path / "teacher.pth"):
        torch.testing.assert_close(torch.from_numpy(output), whole(torch.ones(2, 3, 32, 32).cumsum(2) / 32).cls)
        assert 2 * held == sum(param.numel() for param in whole.blocks.parameters())


def test_a_refusal_reaches_every_rank_and_one_tells_it(crews, alone, stopped):
    errors = crews(2).attempt(trip, "dino", alone("dino")[0], stopped, {"train.lr": 0.5})
    assert all(isinstance(error, InputError) and "train.lr: was 0.001" in str(error) for error in errors)
    assert [error.is_told_elsewhere for error in errors] == [False, True]


def test_a_killed_rank_ends_the_others_and_leaves_a_whole_checkpoint(crews, alone, tmp_path):
    (data, reference), settings = alone("dino"), FSDP | {"checkpoint.every_steps": 1}
    crew = crews(3)
    first, killed, last = crew.attempt(trip, "dino", data, tmp_path, settings, fault=(1, 4, signal.SIGKILL))
    assert killed is None and isinstance(first, MachineError) and "rank ended" in str(first)
    assert burnish.Run(tmp_path).summary["status"] == "failed"
    assert str(last) == str(first)
    run = crews(2).run(trip, "dino", data, tmp_path, settings)[0]
    assert "damaged" not in crews(2).said() and len(logged(run)) == 6
    assert_same_training(run, reference)


def save_as_metas_trainer(weights, folder):
    from torch.distributed.checkpoint import save

    from burnish import distributed

    with distributed.joined():
        teacher = load_teacher(weights=weights, shard=True)
        save({"iteration": 3, "model": teacher.state_dict(prefix="teacher.backbone.")}, checkpoint_id=folder)


def test_a_plain_distributed_checkpoint_of_three_ranks_is_released(crews, stopped, tmp_path):
    weights = stopped / "checkpoints" / "step-000003"
    crews(3).run(save_as_metas_trainer, weights, tmp_path / "dcp")
    found, expected = (load_teacher(weights=source).state_dict() for source in (tmp_path / "dcp", weights))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert burnish.export(tmp_path / "dcp", tmp_path / "release", image_size=32).passed


@needs_torchao
def test_fp8_works_on_sharded_blocks(crews, alone, tmp_path):
    settings = {"parallel.fp8": True, "parallel.fp8_emulate": True}
    data, reference = alone("dino", **settings)
    run = crews(2).run(trip, "dino", data, tmp_path, FSDP | settings)[0]
    assert logged(run)[:2] == pytest.approx(logged(reference)[:2], rel=2e-3)
    assert logged(run)[0] != pytest.approx(logged(alone("dino")[1])[0], rel=1e-4)


@pytest.mark.parametrize("recipe", ["dino", "seq2seq"])
def test_a_stream_goes_from_two_ranks_with_workers_to_one(crews, tmp_path, recipe):
    data = write_stream(recipe, tmp_path / "data")
    crews(2).attempt(trip, recipe, data, tmp_path / "run", SMALL | {"train.workers": 2}, fault=stop_on(1, 2))
    run = trip(recipe, data, tmp_path / "run", SMALL | {"train.workers": 0})
    assert "Resuming from step 3" in (run.path / "run.log").read_text()
    assert_same_training(run, trip(recipe, data, tmp_path / "alone", SMALL))
