import pytest
import torch
from transformers import T5Config, T5ForConditionalGeneration

from burnish.hardware import Machine
from burnish.models.t5.generation import generate_ids
from burnish.models.t5.loading import generate_whole_answers
from burnish.recipes.seq2seq.generator import CachingGenerator
from tests.models.tiny_text import t5_tokenizer

INPUTS = [[5, 6, 1], [4000, 8, 9, 10, 1], [5, 6, 1], [7, 1]]


def generator(limit=6):
    torch.manual_seed(0)
    config = T5Config(vocab_size=5000, d_model=16, d_kv=4, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model = T5ForConditionalGeneration(config).eval()
    with torch.no_grad():
        for param in model.parameters():
            param += torch.randn_like(param)
    generate_whole_answers(model, limit, 1, None)
    model.generation_config.eos_token_id = generate_ids(model, INPUTS[-1:])[0][1]  # so that some answers end early
    return CachingGenerator(model, t5_tokenizer(), Machine(torch.device("cpu")), "a model")


@pytest.fixture(autouse=True)
def generated(tmp_path, monkeypatch):
    def noted(model, inputs, *options):
        seen.extend(inputs)
        return generate_ids(model, inputs, *options)

    seen = []
    monkeypatch.setenv("BURNISH_CACHE", str(tmp_path))
    monkeypatch.setattr("burnish.recipes.seq2seq.generator.generate_ids", noted)
    return seen


def test_a_second_run_reads_the_starting_models_answers(generated):
    expected = generate_ids(generator().model, INPUTS)
    assert max(map(max, expected)) > 2048 and len(set(map(len, expected))) > 1
    assert generator().generate_ids(INPUTS[:2]) == expected[:2]
    assert generator().generate_ids(INPUTS) == expected
    assert sorted(generated) == sorted(INPUTS[1:])


def test_other_weights_beams_or_limits_are_answered_afresh():
    first, moved, longer = generator(), generator(), generator(limit=9)
    cached = first.generate_ids(INPUTS)
    with torch.no_grad():
        moved.model.lm_head.weight.neg_()
    for other, beams in ((moved, None), (longer, None), (first, 4)):
        assert other.generate_ids(INPUTS, beams) == generate_ids(other.model, INPUTS, beams) != cached
