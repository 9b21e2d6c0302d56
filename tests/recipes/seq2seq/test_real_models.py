import json

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from burnish.errors import MachineError
from burnish.models.t5 import loading
from burnish.models.t5.generation import generate_ids
from burnish.recipes.seq2seq.data import TextCodec, pack
from burnish.recipes.seq2seq.start import missing_characters, with_characters
from burnish.recipes.seq2seq.task import TextTask

pytestmark = pytest.mark.slow

INPUTS = ["translate English to German: The boat is red.", "translate English to French: Where are my two keys now?"]


def loaded(name):
    try:
        return loading.load_text_model(name)
    except MachineError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_the_fast_path_is_the_stock_model_and_survives_new_characters(name, tmp_path):
    model, tokenizer = loaded(name)
    loading.generate_whole_answers(model, 30, 1, None)
    codec, batch = TextCodec(tokenizer, "", 1), tokenizer(INPUTS, padding=True, return_tensors="pt")
    inputs, targets = list(codec.inputs(INPUTS)), list(codec.targets(["Das Boot ist rot.", "Où ?"]))
    answers = tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True)
    assert [codec.text(ids) for ids in generate_ids(model, inputs * 4)] == answers * 4

    ours = TextTask(model, codec, packed=True, scale_lr=False)(pack(inputs, targets, 0), 0).total / sum(
        map(len, targets)
    )
    stock = model(**batch, labels=pad_sequence([*map(torch.tensor, targets)], True, -100)).loss
    torch.testing.assert_close(ours, stock, rtol=1e-4, atol=0)
    for one, other in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, stock))):
        assert (one - other).norm() <= 1e-3 * other.norm()

    characters = [chr(0x4E00 + index) for index in range(40)]  # more than the 28 spare rows
    extended = with_characters(tokenizer, missing_characters(tokenizer, characters))
    loading.add_token_rows(model, dict.fromkeys(range(32_100, 32_140), 2), seed=0)
    loading.save_text_model(model, extended, tmp_path)
    model, tokenizer = loading.load_text_model(tmp_path)
    assert len(tokenizer) == 32_140
    assert tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True) == answers


def test_every_spider_target_survives_the_extended_tokenizer(shared_data):
    lines = (line for split in ("train", "val") for line in (shared_data / "spider" / f"{split}.jsonl").open())
    targets = [json.loads(line)["target"] for line in lines]
    _, tokenizer = loaded("google-t5/t5-small")
    codec = TextCodec(with_characters(tokenizer, missing_characters(tokenizer, targets)), "", 1)
    assert [codec.text(ids) for ids in codec.targets(targets)] == targets
