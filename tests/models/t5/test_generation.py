import pytest
import torch

from burnish.models.t5 import generation
from burnish.models.t5.generation import generate_ids
from burnish.models.t5.loading import generate_whole_answers
from tests.models.tiny_text import KINDS, random_ids, tiny_model

LIMIT = 14


def model_that_ends_at_times(kind, inputs):
    """A random model seldom writes its end token, so some tokens that it does write are made to end an answer."""
    model, _ = tiny_model(kind)
    with torch.no_grad():  # otherwise a tied model repeats its last token, whatever the input
        for name, param in model.named_parameters():
            param.mul_(4 if param.ndim > 1 and ("block" in name or "layers" in name) else 1)
    generate_whole_answers(model, LIMIT, 1, None)
    answers = [alone(model, ids, min_new_tokens=LIMIT) for ids in inputs[:3]]
    model.generation_config.eos_token_id = [answers[0][2], answers[1][6], answers[2][11]]
    return model


def alone(model, ids, **options):
    return model.generate(torch.tensor([ids]), **options)[0, 1:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_batches_give_what_a_bare_generate_gives_for_each_input(kind, monkeypatch):
    monkeypatch.setattr(generation, "_MOST_ROWS", 7)
    inputs = random_ids([9, 1, 30, 4, 17, 9, 2, 25, 12, 6, 20, 3])
    model = model_that_ends_at_times(kind, inputs)
    expected = [alone(model, ids) for ids in inputs]
    assert len({len(ids) for ids in expected}) >= 3, "rows must leave the batch at different steps"
    assert generate_ids(model, inputs) == expected
    assert generate_ids(model, inputs[:2]) == expected[:2]


def test_beams_and_other_options_are_left_to_transformers():
    inputs = random_ids([9, 3, 14])
    model = model_that_ends_at_times("t5", inputs)
    model.generation_config.eos_token_id = 1
    greedy = generate_ids(model, inputs)
    assert greedy != generate_ids(model, inputs, beams=3) == [alone(model, ids, num_beams=3) for ids in inputs]
    model.generation_config.suppress_tokens = greedy[0][:1]
    assert greedy != generate_ids(model, inputs) == [alone(model, ids) for ids in inputs]


def test_plain_greedy_t5_does_not_go_through_transformers(monkeypatch):
    model, _ = tiny_model("t5")
    generate_whole_answers(model, LIMIT, 1, None)
    monkeypatch.setattr(model, "generate", None)
    assert [len(ids) for ids in generate_ids(model, random_ids([5]))] == [LIMIT]
    assert generate_ids(model, []) == []
