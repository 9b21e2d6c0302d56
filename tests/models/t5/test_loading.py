import json

import pytest
import torch
import transformers

from burnish.errors import InputError
from burnish.models.t5 import loading
from tests.models.tiny_text import KINDS, SPARE_ROWS, bart_tokenizer, random_ids, save_tiny_model, tiny_model


def logits(model):
    inputs, decoder_ids = torch.tensor(random_ids([6, 6])).split(1)
    return model(input_ids=inputs, decoder_input_ids=decoder_ids).logits


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_put_together_again_from_its_weights(kind, tmp_path):
    model, tokenizer = loading.load_text_model(save_tiny_model(kind, tmp_path / "start"))
    loading.add_token_rows(model, dict.fromkeys(range(len(tokenizer), len(tokenizer) + 10), 5), seed=0)
    loading.save_without_weights(model, tokenizer, tmp_path / "kept")
    again, its_tokenizer = loading.with_weights(tmp_path / "kept", model.state_dict())
    loading.save_text_model(again, its_tokenizer, tmp_path / "saved")
    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(logits(saved), logits(model))
    assert its_tokenizer.get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize("kind", ["t5", "flan", "bart"])
@pytest.mark.parametrize("added", [SPARE_ROWS, 10])
def test_new_tokens_leave_the_old_logits_alone_even_after_saving(kind, added, tmp_path):
    model, tokenizer = loading.load_text_model(save_tiny_model(kind, tmp_path / "start"))
    known, before = len(tokenizer), logits(tiny_model(kind)[0])
    loading.add_token_rows(model, dict.fromkeys(range(known, known + added), 5), seed=0)
    loading.save_text_model(model, tokenizer, tmp_path / "saved")
    saved = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")

    torch.testing.assert_close(logits(saved)[..., :known], before[..., :known])
    torch.testing.assert_close(logits(saved), logits(model))
    assert len(saved.get_output_embeddings().weight[known:].unique(dim=0)) == added
    assert json.loads((tmp_path / "saved" / "config.json").read_text())["tie_word_embeddings"] == (kind != "flan")


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_without_its_tokenizer_is_refused(kind, tmp_path):
    tiny_model(kind)[0].save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"tokenizer\.save_pretrained"):
        loading.load_text_model(tmp_path)


def test_another_models_larger_tokenizer_is_refused(tmp_path):
    tiny_model("t5")[0].save_pretrained(tmp_path)
    bart_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="the tokenizer has 261 tokens"):
        loading.load_text_model(tmp_path)


def test_a_model_without_a_decoder_is_refused(tmp_path):
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match='"bert" model, not a text-to-text'):
        loading.load_text_model(tmp_path)


def test_a_t5_without_a_start_token_gets_the_pad_token(tmp_path):
    _, tokenizer = tiny_model("t5")
    config = transformers.T5Config(vocab_size=len(tokenizer), d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, _ = loading.load_text_model(tmp_path)
    assert model.config.decoder_start_token_id == model.generation_config.decoder_start_token_id == 0


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_dropout_can_be_turned_off_and_on(kind):
    model, _ = tiny_model(kind)
    expected = logits(model)
    loading.set_dropout(model.train(), 0.0)
    torch.testing.assert_close(logits(model), expected)
    loading.set_dropout(model, 0.2)
    assert not torch.allclose(logits(model), expected)


@pytest.mark.parametrize(("first_token", "forced"), [(0, 0), (7, None), (None, None)])
def test_a_summarisers_generation_settings_are_dropped(first_token, forced):
    model, _ = tiny_model("bart")
    model.generation_config.update(min_length=56, no_repeat_ngram_size=3, forced_bos_token_id=0, use_cache=False)
    loading.generate_whole_answers(model, 40, 2, first_token)
    config = model.generation_config
    assert not config.min_length and not config.no_repeat_ngram_size
    assert (config.max_new_tokens, config.num_beams, config.use_cache, config.forced_bos_token_id) == (
        40,
        2,
        True,
        forced,
    )


def test_a_model_that_transformers_cannot_generate_with_is_refused():
    model, _ = tiny_model("t5")
    loading.require_generation(model, "whole")
    model.decoder.block[0].layer[2].DenseReluDense.wo = torch.nn.Linear(3, 3)
    with pytest.raises(InputError, match="cannot generate from text with broken"):
        loading.require_generation(model, "broken")


def test_tensors_that_are_never_saved_are_not_trained(tmp_path):
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.MarianConfig(vocab_size=261, d_model=4, pad_token_id=1, decoder_start_token_id=1, **sizes)
    transformers.MarianMTModel(config).save_pretrained(tmp_path)
    bart_tokenizer().save_pretrained(tmp_path)
    model, _ = loading.load_text_model(tmp_path)
    frozen = [name for name, param in model.named_parameters() if not param.requires_grad]
    assert frozen == ["model.encoder.embed_positions.weight", "model.decoder.embed_positions.weight"]


def test_a_model_joined_from_two_has_the_positions_of_the_shorter():
    shape = {
        "vocab_size": 9,
        "hidden_size": 4,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 4,
    }
    parts = (transformers.BertConfig(max_position_embeddings=positions, **shape) for positions in (40, 30))
    model = transformers.EncoderDecoderModel(transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts))
    assert loading.most_positions(model) == 30
    assert not loading.can_add_tokens(model)
