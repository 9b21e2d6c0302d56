"""The batches that `fit` takes, and the errors for what it cannot."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from burnish.engine.nested import tensors_in, to_device
from burnish.errors import InputError, MachineError
from tests.api.fitting import GENERATOR, X, Y, fit, loader, network
from tests.engine.toys import assert_same_weights


def accuracy(y_hat, y):
    return (y_hat.argmax(1) == y).float().mean()


class Recorder(nn.Linear):
    def forward(self, x, *others):
        self.others = others
        return super().forward(x)


@pytest.mark.parametrize(
    ("rest", "model_gets", "mask"),
    [
        ((), (), None),
        ((None,), (), None),
        (("x_mask",), ("x_mask",), None),
        ((None, "y_mask"), (), "y_mask"),
        (("x_mask", None), ("x_mask",), None),
        ((None, None, "extra"), (None, "extra"), None),
        (("x_mask", "y_mask", 1, 2), ("x_mask", 1, 2), "y_mask"),
    ],
)
def test_masks_and_extras_reach_their_places(tmp_path, rest, model_gets, mask):
    model, seen = Recorder(6, 2), []

    def loss(y_hat, y, *third):
        seen.append((model.others, third))
        return y_hat.square().mean()

    def metric(y_hat, y, y_mask):
        return float(y_mask == mask)

    batches = [(X, Y, *rest)]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = fit(model, batches, loss, optimizer, val=batches, metrics={"got_mask": metric}, out=tmp_path)
    assert seen == [(model_gets, (mask,) if mask else ())] * 2
    assert run.summary["last"]["got_mask"] == 1


def test_everything_nested_is_moved_and_keeps_its_type():
    pair = namedtuple("Pair", "left right")
    batch = [{"a": (X, [Y]), "text": "kept"}, pair(X, None)]
    moved = to_device(batch, torch.device("meta"))
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta"] * 3
    assert (type(moved[1]), moved[0]["text"], batch[0]["a"][0].device.type) == (pair, "kept", "cpu")


@pytest.mark.parametrize("own_loss", [False, True])
def test_dict_batches_train_a_hugging_face_model_with_tied_weights(tmp_path, own_loss):
    from transformers import BatchEncoding, T5Config, T5ForConditionalGeneration

    def token_loss(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def build():
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0))
        return model, torch.optim.AdamW(model.parameters(), 0.01)

    tokens = torch.randint(20, (4, 5), generator=GENERATOR)
    batches = [BatchEncoding({"input_ids": tokens, "labels": tokens.flip(1)})]
    expected, optimizer = build()
    for _ in range(2):
        expected.train()(**batches[0]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for epochs in (1, 2):
        model, optimizer = build()
        loss, metrics = token_loss if own_loss else None, {"tokens": token_loss}
        run = fit(
            model, batches, loss, optimizer, val=batches, metrics=metrics, epochs=epochs, out=tmp_path, resume=True
        )
    assert_same_weights(model, expected)
    assert run.summary["last"]["tokens"] == pytest.approx(run.summary["last"]["loss"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_loader": [X]}, "gave a Tensor. A batch must be"),
        ({"train_loader": [(X,)]}, "tuple of length 1"),
        ({"train_loader": [(X, Y, X)]}, "gives the model 2 arguments"),
        ({"train_loader": [(X, Y, None, Y)]}, "has a y_mask, and the loss takes none"),
        ({"train_loader": [{"pixels": X, "labels": Y}]}, r"has \['pixels', 'labels'\]"),
        ({"train_loader": [{"input": X}]}, "no target"),
        ({"train_loader": []}, "gave no batch"),
        ({"train_loader": TensorDataset(X, Y)}, "Wrap it"),
        ({"train_loader": iter([(X, Y)]), "epochs": 2}, "empty after the first epoch"),
        ({"val": []}, "validation loader gave no batch"),
        ({"loss": nn.CrossEntropyLoss}, "must be a function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, r"one number.*\(100,\)"),
        ({"loss": lambda y_hat, y: y_hat.detach().mean()}, "no gradient"),
        ({"loss": None}, 'no "loss"'),
        ({"metrics": {"loss": accuracy}}, "cannot be called"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of this model's parameters"),
        ({"patience": 2}, "Pass val"),
        ({"val": [(X, Y)], "best_by": "f1"}, "Choose one of: loss"),
        ({"accumulate": 0}, "accumulate"),
        ({"settings": {"checkpoint.kep": 1}}, r"checkpoint\.keep"),
    ],
)
def test_mistakes_get_a_clear_error(tmp_path, changes, message):
    model = network()
    arguments = {
        "train_loader": [(X, Y)],
        "loss": functional.cross_entropy,
        "optimizer": torch.optim.SGD(model.parameters()),
    }
    with pytest.raises(InputError, match=message):
        fit(model, out=tmp_path, **arguments | changes)


def test_running_out_of_memory_says_what_to_change(tmp_path):
    def loss(y_hat, y):
        return torch.empty(1 << 50)

    model = network()
    with pytest.raises(MachineError, match=r"batch of 41\. Give the loader a batch size of 21 and pass accumulate=2"):
        fit(model, loader(), loss, torch.optim.SGD(model.parameters()), out=tmp_path)
