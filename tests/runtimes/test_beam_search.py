import pytest
import torch

from burnish.runtimes.beam_search import beam_search
from tests.models.tiny_text import random_ids, tiny_model


@pytest.mark.parametrize(("beams", "forced"), [(1, None), (2, None), (4, None), (3, 9)])
@torch.no_grad()
def test_the_answers_are_those_of_generate(beams, forced):
    model, inputs, limit = tiny_model("flan")[0], random_ids([5] * 12), 9
    greedy = model.generate(torch.tensor(inputs), max_new_tokens=limit)
    end = int(greedy[:, 2:].flatten().mode().values)  # so that some answers end early, and others never
    rows = [(ids, []) for ids in inputs]

    def step(parents, tokens, count):
        rows[:] = [(rows[parent][0], [*rows[parent][1], token]) for parent, token in zip(parents, tokens)]
        given, written = map(torch.tensor, zip(*rows))
        return model(given, decoder_input_ids=written).logits[:, -1].log_softmax(1).topk(count)

    found = beam_search(step, len(inputs), beams, [0] if forced is None else [0, forced], end, limit)
    options = {"num_beams": beams, "num_return_sequences": beams, "forced_bos_token_id": forced, "eos_token_id": end}
    for ids, ours in zip(inputs, found):
        theirs = model.generate(torch.tensor([ids]), max_new_tokens=limit, **options)[:, 1:].tolist()
        assert ours == [row[: row.index(end) + 1] if end in row else row for row in theirs]
    assert len({len(own[0]) for own in found}) > 1
