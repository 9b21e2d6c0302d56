"""`fit` and `Trainer` on several ranks, against a plain loop in one process."""

import copy
import os
import resource
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import burnish
from burnish import distributed
from burnish.errors import Diverged, MachineError
from burnish.hardware.collectives import gather_rows, sum_over_ranks

pytestmark = pytest.mark.slow

EPOCHS = 3


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(5, 16)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.last = nn.Linear(16, 3)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.last(x)


def samples(count=22, poisoned=()):
    x = torch.randn(count, 5, generator=torch.Generator().manual_seed(count))
    y = x[:, :3].sin()
    x[list(poisoned)] = torch.nan
    return TensorDataset(x, y)


def pieces(kind="shuffled", dropout=0.0, **data):
    """Only the first rank has the reference's seed. The last batch has one sample."""
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = Net(dropout)
    loader = DataLoader(samples(**data), 7, shuffle=kind != "list", num_workers=int(kind == "workers"))
    return model, list(loader) if kind == "list" else loader, torch.optim.AdamW(model.parameters(), 0.01)


def plain_loop(kind, accumulate=1):
    model, loader, optimizer = pieces(kind)
    losses, val = [], list(DataLoader(samples(9), 4))
    torch.manual_seed(1)
    for _ in range(EPOCHS):
        batches = list(loader)
        for start in range(0, len(batches), accumulate):
            x, y = (torch.cat(column) for column in zip(*batches[start : start + accumulate]))
            loss = functional.mse_loss(model(x), y)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    x, y = (torch.cat(column) for column in zip(*val))
    return arrays(model), losses, functional.mse_loss(model(x), y).item()


def arrays(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def fitted(out, strategy, kind="shuffled", stop_at=None, made=None, data=None, settings=None, **options):
    model, loader, optimizer = made or pieces(kind, **data or {})
    calls = []

    def loss(y_hat, y):
        calls.append(None)
        if (distributed.world().rank, len(calls)) == stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return functional.mse_loss(y_hat, y)

    settings = {"parallel.strategy": strategy, "train.log_every": 1, **(settings or {})}
    options = {"epochs": EPOCHS, "clip": 0.5, "seed": 1, "val": list(DataLoader(samples(9), 4)), **options}
    run = burnish.fit(model, loader, loss, optimizer, out=out, resume=True, device="cpu", settings=settings, **options)
    assert type(model.layers[0]) is nn.Sequential and copy.deepcopy(model)(torch.ones(1, 5)).shape == (1, 3)
    assert [id(param) for param in optimizer.param_groups[0]["params"]] == list(map(id, model.parameters()))
    return run, arrays(model)


def losses_of(run):
    return [line["loss"] for line in run.history if "loss" in line]


@pytest.mark.parametrize(
    ("size", "strategy", "kind", "accumulate"),
    [(2, "ddp", "shuffled", 1), (2, "fsdp", "workers", 1), (3, "ddp", "list", 3), (3, "fsdp", "shuffled", 2)],
)
def test_ranks_give_a_plain_loops_result(crews, tmp_path, size, strategy, kind, accumulate):
    expected, losses, val_loss = plain_loop(kind, accumulate)
    for run, weights in crews(size).run(fitted, tmp_path, strategy, kind, accumulate=accumulate):
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)
        assert losses_of(run) == pytest.approx(losses, rel=1e-4)
        assert run.summary["last"]["loss"] == pytest.approx(val_loss, rel=1e-4)
    assert crews(size).said(1) == ""


def stopped_and_resumed(out, strategy):
    made = pieces(dropout=0.3)
    with pytest.raises(KeyboardInterrupt):
        fitted(out, strategy, made=made, stop_at=(1, 9))
    return fitted(out, strategy, made=made)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_same_objects_resume_inside_an_epoch_bit_for_bit(crews, tmp_path, strategy):
    whole, expected = crews(2).run(fitted, tmp_path / "whole", strategy, data={"dropout": 0.3})[0]
    run, weights = crews(2).run(stopped_and_resumed, tmp_path / "run", strategy)[1]
    assert "Resuming from step 6" in crews(2).said()
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    assert losses_of(run) == losses_of(whole)


def test_an_epoch_goes_on_with_another_number_of_ranks(crews, tmp_path):
    crews(2).attempt(fitted, tmp_path, "fsdp", stop_at=(0, 9))
    run, weights = crews(3).run(fitted, tmp_path, "ddp")[0]
    expected, losses, _ = plain_loop("shuffled")
    torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)
    assert losses_of(run) == pytest.approx(losses, rel=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_one_ranks_bad_sample_makes_all_skip_the_step(crews, tmp_path, strategy):
    _, expected = fitted(tmp_path / "alone", strategy, "list", data={"poisoned": [13]})
    for run, weights in crews(2).run(fitted, tmp_path / "run", strategy, "list", data={"poisoned": [13]}):
        assert run.summary["skipped_steps"] == EPOCHS
        assert "The batch itself holds NaN" in run.summary["findings"][0]["message"]
        torch.testing.assert_close(weights, expected, atol=2e-5, rtol=0)


def test_all_ranks_diverge_together(crews, tmp_path):
    errors = crews(2).attempt(fitted, tmp_path, "fsdp", data={"poisoned": range(22)})
    assert [type(error) for error in errors] == [Diverged] * 2
    assert burnish.Run(tmp_path).summary["status"] == "diverged"


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_scale_an_fp16_loss_alike(crews, tmp_path, strategy):
    (run, first), (_, second) = crews(2).run(fitted, tmp_path, strategy, precision="fp16")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert losses_of(run)[-1] < losses_of(run)[0] and run.summary["skipped_steps"] < 6


def with_own_shares(out, kind):
    """Returns the first feature of each sample that this rank trained on."""
    model, _, optimizer = pieces()
    rank, dataset, seen = int(os.environ["RANK"]), samples(), []
    loader = DataLoader(dataset, 4, sampler=DistributedSampler(dataset, 2, rank))
    if kind == "uneven":
        loader = list(DataLoader(TensorDataset(*dataset[:16] if rank else dataset[16:]), 4))
    model.register_forward_hook(lambda _, x, y: seen.append(x[0][:, 0].tolist()) if y.requires_grad else None)
    run = burnish.fit(model, loader, nn.MSELoss(), optimizer, out=out, epochs=2, device="cpu")
    return run, seen, arrays(model)


@pytest.mark.parametrize(("kind", "steps"), [("sampler", 3), ("uneven", 4)])
def test_a_loader_that_knows_its_rank_is_not_divided_again(crews, tmp_path, kind, steps):
    (run, first, weights), (_, second, others) = crews(2).run(with_own_shares, tmp_path, kind)
    assert run.summary["steps"] == 2 * steps
    assert {x for batch in first[:steps] + second[:steps] for x in batch} == set(samples().tensors[0][:, 0].tolist())
    assert kind == "uneven" or first[:steps] != first[steps:]
    torch.testing.assert_close(weights, others, rtol=0, atol=0)


def with_a_trainer(out):
    model, loader, optimizer = pieces()
    options = {"clip": 0.5, "seed": 1, "device": "cpu", "settings": {"parallel.strategy": "fsdp"}}
    with burnish.Trainer(model, nn.MSELoss(), optimizer, out=out, **options) as trainer:
        for _ in range(EPOCHS):
            trainer.train_epoch(loader)
            if os.environ["RANK"] == "0":
                model(torch.ones(1, 5))
        weights = arrays(model)
        nn.init.zeros_(model.last.weight), nn.init.zeros_(model.last.bias)
        return weights, trainer.validate(DataLoader(samples(9), 4))


def test_between_a_trainers_calls_the_model_is_the_users(crews, tmp_path):
    for weights, metrics in crews(2).run(with_a_trainer, tmp_path):
        torch.testing.assert_close(weights, plain_loop("shuffled")[0], atol=2e-5, rtol=0)
        assert metrics["loss"] == pytest.approx(samples(9).tensors[1].square().mean().item())


def with_a_full_disk(out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if os.environ["RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        return fitted(out, "fsdp", epochs=2 * EPOCHS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_fails_on_one_rank_keeps_the_last_checkpoint(crews, tmp_path):
    run, _ = crews(2).run(fitted, tmp_path, "fsdp")[0]
    before = sorted((tmp_path / "checkpoints").iterdir())
    errors = crews(2).attempt(with_a_full_disk, tmp_path)
    crews(2).close()  # they failed at different steps
    assert all(isinstance(error, MachineError) and "File too large" in str(error) for error in errors)
    assert sorted((tmp_path / "checkpoints").iterdir()) == before and run.summary["status"] == "failed"


def contrast(own, everyone):
    return (own @ everyone.T).logsumexp(1).sum()


def gathered_contrast():
    whole = torch.randn(5, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
    expected = contrast(whole, whole)
    expected.backward()
    with distributed.joined():
        share = [slice(0, 2), slice(2, 2), slice(2, 5)][distributed.world().rank]
        own = whole.detach()[share].requires_grad_()
        loss = contrast(own, gather_rows(own))
        loss.backward()
        torch.testing.assert_close(sum_over_ranks(loss), expected.detach())
    torch.testing.assert_close(own.grad, whole.grad[share])


def test_gathered_rows_get_the_gradient_of_every_rank(crews):
    crews(3).run(gathered_contrast)
