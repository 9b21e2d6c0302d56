import copy
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.engine.monitors.statistics import embedding_statistics, sample
from burnish.engine.monitors.symptoms import Symptoms
from burnish.engine.task import Probe
from burnish.errors import Diverged
from tests.engine.toys import assert_same_weights


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def classes(samples=256):
    x = torch.randn(samples, 8)
    return x, x[:, :4].argmax(1)


def batches_of(x, y, size=32):
    return list(zip(x.split(size), y.split(size)))


def mlp(activation=nn.ReLU, depth=2, width=32, outputs=4):
    hidden = [part for index in range(depth) for part in (nn.Linear(width if index else 8, width), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


@pytest.fixture
def fit(tmp_path):
    def fit(model, batches=None, loss=functional.cross_entropy, lr=0.01, optimizer=torch.optim.Adam, epochs=4, **more):
        batches = batches_of(*classes()) if batches is None else batches
        options = {"epochs": epochs, "out": tmp_path, "device": "cpu"} | more
        return burnish.fit(model, batches, loss, optimizer(model.parameters(), lr), **options)

    return fit


def found(run):
    return {finding["kind"]: finding for finding in run.summary["findings"]}


def looks(run):
    return {line["step"]: line for line in run.history if line["kind"] == "layers"}


def test_the_statistics_are_those_of_the_model(fit):
    model, (x, y) = mlp(), classes(32)
    model[0].bias.data[:8] = -100
    start = copy.deepcopy(model)
    run = fit(model, [(x, y)], optimizer=torch.optim.SGD, epochs=1)

    hidden = start[:2](x).detach()
    expected = {"mean": hidden.mean(), "std": hidden.std(correction=0), "min": 0, "max": hidden.max()}
    expected |= {"sparsity": (hidden == 0).float().mean(), "dead": 8 / 32}
    assert looks(run)[0]["activations"]["1"] == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-3)
    assert looks(run)[0]["replay"] == {"prediction": int(start(x)[0].argmax()), "target": int(y[0])}

    functional.cross_entropy(start(x), y).backward()
    metrics, weight = looks(run)[1]["parameters"]["2.weight"], start[2].weight
    assert metrics["grad_norm"] == pytest.approx(float(weight.grad.norm()), rel=1e-3)
    assert metrics["update_ratio"] == pytest.approx(
        ((model[2].weight - weight).norm() / weight.norm()).item(), rel=1e-3
    )
    assert metrics["histogram"]["counts"] == np.histogram(model[2].weight.detach().double().numpy(), 16)[0].tolist()


def test_a_sample_meets_every_column():
    columns = torch.arange(64.0).expand(8192, 64)
    assert set(sample(columns)) == set(range(64))


def test_spread_and_rank_of_known_embeddings():
    assert embedding_statistics(torch.cat([torch.eye(8), -torch.eye(8)])) == {"spread": 1, "rank": 8}
    assert embedding_statistics(torch.ones(16, 8)) == pytest.approx({"spread": 0, "rank": 1}, abs=1e-3)


def test_tensorboard_reads_what_the_log_holds(fit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    val = batches_of(*classes(32))
    run = fit(mlp(), val=val, epochs=2, settings={"monitor.every_steps": 8, "train.log_every": 4})
    events = EventAccumulator(str(run.path / "tensorboard"), {"histograms": 0}).Reload()
    for name in ("loss", "lr", "grad_norm", "samples_per_second", "peak_memory", "val_loss"):
        logged = {line["step"]: pytest.approx(line[name]) for line in run.history if name in line}
        assert {event.step: event.value for event in events.Scalars(name)} == logged
    assert [event.step for event in events.Scalars("activations_dead/3")] == [0, 8, 16]
    assert [event.value for event in events.Scalars("replay/target")] == [val[0][1][0]] * 3
    assert events.Histograms("parameters_histogram/0.weight")[-1].histogram_value.num == 8 * 32


def test_the_monitors_change_nothing_and_leave_no_hook(fit, tmp_path):
    class Restless(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x + torch.randn_like(x) / self.calls + np.random.rand()

    watched = nn.Sequential(Restless(), mlp(lambda: nn.ReLU(inplace=True)), nn.BatchNorm1d(4))
    unwatched, batches = copy.deepcopy(watched), batches_of(*classes())
    run = fit(watched, batches, epochs=1, seed=0, settings={"monitor.every_steps": 1})
    plain = fit(unwatched, batches, epochs=1, seed=0, out=tmp_path / "off", settings={"monitor.enabled": False})
    assert (list(looks(run)), looks(plain)) == (list(range(9)), {})
    assert_same_weights(watched, unwatched)
    assert not any(module._forward_hooks for module in watched.modules())


def test_a_model_that_fails_in_eval_mode_still_trains(fit, capsys):
    class TrainsOnly(nn.Linear):
        def forward(self, x):
            assert self.training
            return super().forward(x)

    model = TrainsOnly(8, 4)
    assert fit(model).summary["status"] == "done"
    assert capsys.readouterr().err.count("Activations are not monitored") == 1
    assert not model._forward_hooks


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("fault", "loss", "layer", "words"),
    [
        (torch.log, functional.cross_entropy, "1", r'first layer to go non-finite is "1" \(Apply\)'),
        (lambda x: (x - x).sqrt(), functional.cross_entropy, "0.bias", 'loss is finite, but the gradient of "0.bias"'),
        (torch.tanh, lambda y_hat, y: (-y_hat.abs()).log().mean(), None, "every layer's output is finite"),
    ],
    ids=["forward", "backward", "loss"],
)
def test_the_first_non_finite_place_is_named(fit, tmp_path, fault, loss, layer, words):
    model = nn.Sequential(nn.Linear(8, 8), Apply(fault), nn.Linear(8, 4))
    start = copy.deepcopy(model)
    with pytest.raises(Diverged, match=words):
        fit(model, loss=loss)
    finding = found(burnish.Run(tmp_path))["non_finite"]
    assert (finding["step"], finding["layer"]) == (1, layer)
    assert_same_weights(model, start)


def test_a_bad_batch_leaves_batch_norm_as_it_was(fit):
    model, batches = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4)), batches_of(*classes())
    batches[2][0][0, 0] = torch.inf
    run = fit(model, batches, epochs=1)
    assert (run.summary["skipped_steps"], found(run)["non_finite"]["step"]) == (1, 3)
    assert model[0].running_var.isfinite().all() and model[0].num_batches_tracked == 7


def test_weights_that_overflow_are_never_saved(fit, tmp_path):
    with pytest.raises(Diverged, match="no longer finite"):
        fit(nn.Linear(8, 4), [classes()], lambda y_hat, y: 1e9 * y_hat.mean(), 1e35, torch.optim.SGD, epochs=1)
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step-000000"]


class FunctionalReLU(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Conv1d(1, 16, 3), nn.Conv1d(16, 4, 6)

    def forward(self, x):
        return self.out(functional.relu(self.hidden(x[:, None]))).flatten(1)


@pytest.mark.parametrize(
    ("make", "bias", "layer"),
    [(mlp, "2.bias", "3"), (lambda: mlp(nn.GELU), "2.bias", "3"), (FunctionalReLU, "hidden.bias", "hidden")],
    ids=["ReLU", "GELU", "F.relu"],
)
def test_a_dead_layer_is_named(fit, make, bias, layer):
    model = make()
    model.get_parameter(bias).data.fill_(-10)
    assert found(fit(model, lr=1e-3))["dead_layer"]["layer"] == layer


@pytest.mark.parametrize(("optimizer", "depth"), [(torch.optim.SGD, 9), (torch.optim.Adam, 16)])
def test_vanishing_gradients_are_found(fit, optimizer, depth):
    run = fit(mlp(nn.Sigmoid, depth), lr=1e-3, optimizer=optimizer)
    assert found(run)["vanishing_gradients"]["layer"] == "0.weight"


def test_gradients_that_explode_with_the_learning_rate_are_found(fit):
    x = torch.randn(256, 8)
    run = fit(nn.Linear(8, 8), batches_of(x, x), functional.mse_loss, 25.0, torch.optim.SGD, epochs=1)
    assert list(found(run)) == ["exploding_gradients"]


def test_gradients_that_explode_with_depth_are_found_at_the_first_step(fit):
    model = mlp(depth=10)
    for layer in model[::2]:
        nn.init.normal_(layer.weight)
    assert found(fit(model, lr=1e-4, clip=1.0, epochs=1))["exploding_gradients"]["step"] == 1


def test_a_loss_spike_is_placed(fit):
    x = torch.randn(60 * 32, 8)
    batches = batches_of(x, x[:, :4].clone())
    batches[40][1].mul_(10)
    run = fit(mlp(), batches, functional.mse_loss, epochs=1)
    assert [(finding["kind"], finding["step"]) for finding in run.summary["findings"]] == [("loss_spike", 41)]


def test_embeddings_with_nothing_to_push_them_apart_collapse(fit):
    def only_attraction(embeddings, y):
        return -functional.cosine_similarity(embeddings, embeddings.roll(1, 0)).mean()

    assert "collapse" in found(fit(mlp(outputs=16), loss=only_attraction, epochs=8))


@pytest.mark.parametrize(("share", "collapsed"), [(0.0, False), (0.5, True)])
def test_a_task_can_ask_that_rank_be_kept(share, collapsed):
    symptoms, probe = Symptoms(), Probe(least_rank_share=share)
    assert symptoms.collapse({"spread": 0.8, "rank": 13.0}, probe) is None
    assert bool(symptoms.collapse({"spread": 0.4, "rank": 5.0}, probe)) == collapsed


def test_learning_random_labels_is_overfitting(fit):
    train, val = ([(torch.randn(64, 8), torch.randint(4, (64,)))] for _ in range(2))
    assert list(found(fit(mlp(width=64), train, val=val, epochs=25))) == ["overfitting"]


def test_overfitting_is_judged_by_the_headline_where_there_is_no_validation_loss():
    def kinds(scores):
        symptoms = Symptoms()
        return [bool(symptoms.overfitting({"chrf": s}, "chrf", 1 / (1 + i))) for i, s in enumerate(scores)]

    assert kinds([20, 60, 50, 48, 45]) == [False] * 4 + [True]
    assert not any(kinds([20, 60, 58, 57, 58, 57]))


def test_a_slow_loader_is_found(fit):
    class Slow(list):
        def __iter__(self):
            for batch in super().__iter__():
                time.sleep(0.05)
                yield batch

    run = fit(nn.Linear(8, 4), Slow(batches_of(*classes(), 16)), epochs=1)
    assert "num_workers" in found(run)["waiting_for_data"]["advice"]


class Encoder(nn.Module):
    """A small transformer, with a head that starts at zero and a branch that starts nearly closed."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 16), nn.Linear(16, 4)
        self.places, self.gate = nn.Parameter(torch.randn(4, 16)), nn.Parameter(torch.full((16,), 1e-5))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        tokens = self.embed(x.view(-1, 4, 2)) + self.places
        return self.head((tokens + self.gate * self.block(tokens)).mean(1))


HEALTHY = {
    "ReLU": (mlp, torch.optim.Adam, 3e-3),
    "deep": (lambda: mlp(depth=6), torch.optim.AdamW, 3e-3),
    "sigmoid": (lambda: mlp(nn.Sigmoid, 3), torch.optim.Adam, 3e-3),
    "SGD": (lambda: mlp(nn.GELU), torch.optim.SGD, 0.2),
    "convolution": (FunctionalReLU, torch.optim.Adam, 3e-3),
    "transformer": (Encoder, torch.optim.AdamW, 3e-3),
}


@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("task", ["classes", "rare classes", "offset targets"])
def test_a_healthy_run_raises_no_finding(fit, name, task):
    make, optimizer, lr = HEALTHY[name]
    x, y = classes(513 + 64)  # each epoch ends on a batch of one
    loss = functional.cross_entropy
    if task == "rare classes":
        y = y * (x[:, 4] > 1.3)
    if task == "offset targets":
        y, loss, lr = 3 + 0.3 * x[:, :4], functional.smooth_l1_loss, lr / 2
    train, val = DataLoader(TensorDataset(x[64:], y[64:]), 32, True), DataLoader(TensorDataset(x[:64], y[:64]), 32)
    run = fit(make(), train, loss, lr, optimizer, epochs=4, val=val, settings={"monitor.every_steps": 20})
    assert run.summary["findings"] == []
