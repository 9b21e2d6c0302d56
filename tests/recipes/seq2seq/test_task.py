import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from burnish.models.t5.loading import set_dropout
from burnish.recipes.seq2seq.data import TextCodec, pack
from burnish.recipes.seq2seq.task import TextTask
from tests.models.tiny_text import KINDS, PACKED_KINDS, random_ids, tiny_model

INPUTS, TARGETS = random_ids([30, 1, 7, 18]), random_ids([2, 25, 1, 9], seed=1)


def task_of(kind, *, packed, dropout=0.0, scale_lr=False):
    model, tokenizer = tiny_model(kind)
    set_dropout(model, dropout)
    return TextTask(model, TextCodec(tokenizer, "", tokenizer.eos_token_id), packed=packed, scale_lr=scale_lr).train()


def batch_for(task):
    return pack(INPUTS, TARGETS, task.model.config.decoder_start_token_id)


def stock_loss(model):
    def padded(rows, value):
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)

    pad = model.config.pad_token_id
    return model(
        input_ids=padded(INPUTS, pad), attention_mask=padded(INPUTS, -1) >= 0, labels=padded(TARGETS, -100)
    ).loss


def gradients(task, loss):
    task.zero_grad()
    loss.backward()
    return {name: param.grad for name, param in task.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "packed"), [*((kind, True) for kind in PACKED_KINDS), *((kind, False) for kind in KINDS)]
)
def test_loss_and_gradients_are_the_stock_models(kind, packed):
    task = task_of(kind, packed=packed)
    ours, stock = task(batch_for(task), 0).total / task.count(batch_for(task)), stock_loss(task.model)
    torch.testing.assert_close(ours, stock)
    torch.testing.assert_close(gradients(task, ours), gradients(task, stock), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["t5", "flan"])
def test_in_bf16_the_gradient_is_as_near_to_fp32s_as_the_stock_models_is(kind):
    task = task_of(kind, packed=True)
    with torch.autocast("cpu", torch.bfloat16):
        losses = task(batch_for(task), 0).total / task.count(batch_for(task)), stock_loss(task.model)
    ours, stock, exact = (
        torch.cat([grad.flatten() for grad in gradients(task, loss).values()])
        for loss in (*losses, stock_loss(task.model))
    )
    assert 0 < (ours - exact).norm() < 1.5 * (stock - exact).norm()


def test_dropout_falls_on_the_same_tensors_as_in_the_stock_model(monkeypatch):
    """With every mask replaced by a constant, a dropout that is missing or misplaced changes the loss."""
    task = task_of("t5", packed=True, dropout=0.25)
    task.model.set_attn_implementation("eager")
    for stack in (task.model.encoder, task.model.decoder):
        stack.config._attn_implementation = "eager"
    monkeypatch.setattr("torch.nn.functional.dropout", lambda values, p, *_, **__: values * (1 - p))
    monkeypatch.setattr("burnish.models.t5.packed.dropout_mask", lambda like, p: torch.full_like(like, 1 - p))
    ours = task(batch_for(task), 0).total
    torch.testing.assert_close(ours / task.count(batch_for(task)), stock_loss(task.model))
    assert not torch.isclose(ours, task.eval()(batch_for(task), 0).total)


def test_larger_weights_learn_faster_but_token_tables_do_not():
    model, tokenizer = tiny_model("flan")
    attention = model.encoder.block[0].layer[0].SelfAttention
    layers = {attention.q: 0.03, attention.k: 0.5, attention.o: 40.0, model.shared: 20.0, model.lm_head: 1.0}
    for layer, size in layers.items():
        torch.nn.init.constant_(layer.weight, size)
    for scale_lr, expected in ((True, [1, 8, 16, 1, 1]), (False, [1] * 5)):
        groups = TextTask(model, TextCodec(tokenizer, "", 1), packed=True, scale_lr=scale_lr).param_groups()
        scales = {param: group.lr_scale for group in groups for param in group.params}
        assert [scales[layer.weight] for layer in layers] == expected
        assert sum(len(group.params) for group in groups) == len(list(model.parameters()))
