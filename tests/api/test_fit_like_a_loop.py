"""Modes and schedulers, against the loops that their users would write."""

from functools import partial

import pytest
import torch
import transformers
import yaml
from torch import nn
from torch.optim import lr_scheduler

import burnish
from burnish.api.fit.modes import Modes
from burnish.errors import InputError
from tests.api.fitting import X, Y, fit, network

BATCHES = list(zip(X.split(25), Y.split(25)))
QUIET = {"monitor.enabled": False}


def modes_in_training(model):
    Modes(model).train()
    return {name: module.training for name, module in model.named_modules()}


def test_a_trainer_keeps_a_frozen_batch_norm_across_the_users_own_evaluation(tmp_path):
    model = network()
    model[1].eval()
    optimizer = torch.optim.SGD(model.parameters())
    with burnish.Trainer(model, nn.CrossEntropyLoss(), optimizer, out=tmp_path, device="cpu") as trainer:
        for _ in range(2):
            trainer.train_epoch(BATCHES)
            assert model[3].training and model[1].num_batches_tracked == 0
            trainer.validate(BATCHES)
            model.eval()
        model.train()
        trainer.train_epoch(BATCHES)
    assert model[1].num_batches_tracked == 4


def test_what_from_pretrained_left_in_eval_mode_trains_unless_it_is_frozen():
    def loaded():
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        return transformers.BertModel(transformers.BertConfig(vocab_size=4, **sizes)).eval()

    with_new_head, with_frozen_part = loaded(), loaded().train()
    with_new_head.pooler = nn.Linear(4, 2)
    for model in (network().eval(), loaded(), with_new_head, nn.Sequential(loaded(), nn.Linear(4, 2))):
        assert all(modes_in_training(model).values())
    frozen = modes_in_training(nn.Sequential(loaded().requires_grad_(False), nn.Linear(4, 2)))
    assert [name for name, trains in frozen.items() if trains] == ["", "1"]
    with_frozen_part.embeddings.eval()
    assert all(trains != name.startswith("embeddings") for name, trains in modes_in_training(with_frozen_part).items())


def test_a_frozen_backbone_within_a_loaded_classifier_keeps_its_batch_norms_still():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config).eval()
    model.resnet.requires_grad_(False)
    model.classifier.train()
    assert all(trains != name.startswith("resnet") for name, trains in modes_in_training(model).items())


def timms(name, **options):
    return lambda optimizer: getattr(pytest.importorskip("timm.scheduler"), name)(optimizer, **options)


def pieces(make_scheduler):
    model, rates = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    optimizer.register_step_post_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    return model, optimizer, make_scheduler(optimizer), rates


def plain_rates(make_scheduler, every):
    _, optimizer, scheduler, rates = pieces(make_scheduler)
    for step in range(1, 13):
        optimizer.step()
        if every == "timm":
            scheduler.step_update(step)
            if step % 4 == 0:
                scheduler.step(step // 4)
        elif every == "step" or step % 4 == 0:
            scheduler.step()
    return rates


ONE_CYCLE = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=12)
SCHEDULERS = [
    (ONE_CYCLE, "step"),
    (partial(ONE_CYCLE, total_steps=3), "epoch"),
    (partial(lr_scheduler.CyclicLR, base_lr=0.01, max_lr=0.1, step_size_up=4), "step"),
    (partial(lr_scheduler.CosineAnnealingLR, T_max=3), "epoch"),
    (lambda optimizer: transformers.get_linear_schedule_with_warmup(optimizer, 2, 12), "step"),
    (timms("CosineLRScheduler", t_initial=3), "timm"),
    (timms("CosineLRScheduler", t_initial=12, warmup_t=2, t_in_epochs=False), "timm"),
]


@pytest.mark.parametrize(("make_scheduler", "every"), SCHEDULERS)
def test_the_rates_are_those_of_a_plain_loop_also_across_a_resume(tmp_path, make_scheduler, every):
    used = []
    for epochs in (1, 2):
        model, optimizer, scheduler, rates = pieces(make_scheduler)
        options = {"scheduler": scheduler, "out": tmp_path, "resume": True, "settings": QUIET, "device": "cpu"}
        trainer = burnish.Trainer(model, nn.CrossEntropyLoss(), optimizer, **options)
        for _ in range(epochs):
            trainer.train_epoch(BATCHES)
        used += rates
    model, optimizer, scheduler, rates = pieces(make_scheduler)
    options = {"scheduler": scheduler, "out": tmp_path / "fit", "settings": QUIET}
    fit(model, BATCHES, nn.CrossEntropyLoss(), optimizer, epochs=3, **options)
    assert used == rates == plain_rates(make_scheduler, every)


def test_a_scheduler_that_follows_a_metric_gets_it(tmp_path):
    model, optimizer, scheduler, _ = pieces(lambda optimizer: transformers.optimization.GreedyLR(optimizer))
    run = fit(model, BATCHES, nn.CrossEntropyLoss(), optimizer, val=BATCHES, scheduler=scheduler, out=tmp_path)
    assert scheduler.best == run.summary["last"]["loss"]


class NeedsMore:
    def __init__(self, optimizer): ...

    def step(self, tokens): ...


@pytest.mark.parametrize(
    ("make_scheduler", "cure"), [(partial(ONE_CYCLE, total_steps=10), "total_steps=12"), (NeedsMore, "needs tokens")]
)
def test_a_scheduler_that_would_fail_is_refused_before_training(tmp_path, make_scheduler, cure):
    model, optimizer, scheduler, rates = pieces(make_scheduler)
    with pytest.raises(InputError, match=cure):
        fit(model, BATCHES, nn.CrossEntropyLoss(), optimizer, scheduler=scheduler, epochs=3, out=tmp_path)
    assert not rates


def test_a_run_from_before_these_choices_goes_on_as_it_began(tmp_path):
    def train(frozen, **options):
        model, optimizer, scheduler, rates = pieces(ONE_CYCLE)
        model[1].train(not frozen)
        options |= {"scheduler": scheduler, "out": tmp_path, "resume": True, "settings": QUIET}
        fit(model, BATCHES, nn.CrossEntropyLoss(), optimizer, **options)
        return model, rates

    _, first = train(frozen=False, scheduler_step="epoch")
    config = burnish.Run(tmp_path).config
    del config["train"]["keep_modes"]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    model, rest = train(frozen=True, epochs=3)
    assert first + rest == plain_rates(ONE_CYCLE, "epoch") and model[1].num_batches_tracked == 12
