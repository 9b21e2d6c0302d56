"""Stock encoder-decoders and their tokenizers: loading, new tokens, dropout, generation settings and saving."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
    T5Config,
    T5ForConditionalGeneration,
)

from burnish import files
from burnish.errors import InputError
from burnish.models.lora import merged_state, own_weight
from burnish.models.pretrained import load_strictly, local_folder, quiet_transformers
from burnish.models.t5.tokenizer import Languages, load_tokenizer, marks_languages, with_languages
from burnish.models.tokenizer_files import make_portable

_DROPOUT_NAMES = ("dropout", "attention_dropout", "activation_dropout")
_T5_FAMILY = ("t5", "mt5", "umt5", "longt5", "switch_transformers")


def load_text_model(name_or_path: str | Path, languages: Languages = (None, None)) -> tuple[Any, Any]:
    """The model, with its start, end and pad ids filled in, and its tokenizer. A release knows its own languages."""
    folder = local_folder(name_or_path)
    stored = files.read_json(folder / "config.json")
    if not _is_text_to_text(stored):
        raise InputError(
            f'{name_or_path} is a "{stored.get("model_type")}" model, not a text-to-text encoder-decoder. '
            "Name one such as google-t5/t5-small or google/flan-t5-base."
        )
    source, target = (given or own for given, own in zip(languages, stored.get("languages") or (None, None)))
    tokenizer = with_languages(load_tokenizer(folder, name_or_path), folder, name_or_path, (source, target))
    model = load_strictly(AutoModelForSeq2SeqLM, folder)
    if len(tokenizer) > vocabulary_size(model):
        raise InputError(
            f"{name_or_path}: the tokenizer has {len(tokenizer)} tokens, and the model only {vocabulary_size(model)}. "
            "Put the model's own tokenizer in its folder."
        )
    if marks_languages(tokenizer):
        model.config.languages = [source, target]
        _open_with_the_language(model, tokenizer)
    _fill_in_special_ids(model, tokenizer, name_or_path)
    for name, param in model.named_parameters():
        if name in (model._keys_to_ignore_on_save or ()):  # Marian's positions: loading makes them trainable by mistake
            param.requires_grad_(False)
    return model, tokenizer


def require_generation(model: Any, name: str) -> None:
    """A model that transformers cannot run, such as a T5 whose decoder is the deeper stack, makes a useless release."""
    try:
        with quiet_transformers():
            model.generate(input_ids=torch.tensor([[model.config.eos_token_id]]), max_new_tokens=2, do_sample=False)
    except Exception as error:  # whatever it is, users of the release would meet it
        raise InputError(
            f"transformers itself cannot generate from text with {name} ({type(error).__name__}: {error}). "
            "Name another model, or try a newer transformers."
        ) from error


def random_t5(tokenizer: Any, width: int, layers: int, heads: int) -> Any:
    shape = {"d_model": width, "d_kv": width // heads, "d_ff": 4 * width, "num_layers": layers, "num_heads": heads}
    config = T5Config(vocab_size=len(tokenizer), dropout_rate=0.0, decoder_start_token_id=0, **shape)
    return T5ForConditionalGeneration(config).eval()


def is_t5_family(model: Any) -> bool:
    return model.config.model_type in _T5_FAMILY


def vocabulary_size(model: Any) -> int:
    return len(model.get_input_embeddings().weight)


def most_positions(model: Any) -> int | None:
    """The longest sequence that a model with a table of positions can take."""
    configs = [model.config, *(getattr(model.config, part) for part in model.config.sub_configs)]
    return min(filter(None, (getattr(config, "max_position_embeddings", None) for config in configs)), default=None)


def can_add_tokens(model: Any) -> bool:
    """A model joined from two has a vocabulary in each, and transformers resizes only one."""
    return not model.config.sub_configs


@torch.no_grad()
def add_token_rows(model: Any, nearest: dict[int, int], seed: int) -> None:
    """Give each new id a row that is half its nearest old token's and half noise: alike, yet told apart.

    Spare rows will not do as they are. Pretraining only ever pushed them down, so the model would never write them.
    """
    if max(nearest) >= vocabulary_size(model):
        _grow(model, max(nearest) + 1)
    generator = torch.Generator().manual_seed(seed)
    for table in dict.fromkeys([model.get_input_embeddings().weight, model.get_output_embeddings().weight]):
        spread, mean = torch.std_mean(table[: min(nearest)], 0)
        noise = torch.randn(len(nearest), table.shape[1], generator=generator) * spread
        table[list(nearest)] = mean + (table[list(nearest.values())] - mean + noise) * 0.5**0.5


def set_dropout(model: nn.Module, rate: float) -> None:
    """On the modules, so that the config, and with it the release, keeps the model's own rate."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = rate
        for name in (*_DROPOUT_NAMES, *(() if rate else ("layerdrop",))):
            if isinstance(getattr(module, name, None), float | int):
                setattr(module, name, rate)


def drop_no_layer(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(getattr(module, "layerdrop", None), float):
            vars(module)["layerdrop"] = 0.0


def generate_whole_answers(model: Any, max_new_tokens: int, beams: int, first_token: int | None) -> None:
    """Start the generation settings afresh: a summariser's least length or ban on repeats would spoil other answers.

    A forced first token stays only if it is `first_token`, with which every target starts.
    """
    old = model.generation_config
    model.generation_config = GenerationConfig(
        decoder_start_token_id=old.decoder_start_token_id,
        eos_token_id=old.eos_token_id,
        pad_token_id=old.pad_token_id,
        forced_bos_token_id=first_token if old.forced_bos_token_id == first_token else None,
        max_new_tokens=max_new_tokens,
        num_beams=beams,
        use_cache=True,
    )
    model.config.use_cache = True
    model.config.task_specific_params = None


def save_text_model(model: Any, tokenizer: Any, folder: Path) -> None:
    with quiet_transformers():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    make_portable(folder)
    _note_own_head(model, folder)


def save_without_weights(model: Any, tokenizer: Any, folder: Path) -> None:
    with quiet_transformers():
        for part in (model.config, model.generation_config, tokenizer):
            part.save_pretrained(folder)
    _note_own_head(model, folder)


def with_weights(folder: Path, weights: dict[str, torch.Tensor]) -> tuple[Any, Any]:
    """The model and the tokenizer, from what `save_without_weights` wrote and the model's `state_dict`."""
    weights = merged_state(weights)
    with quiet_transformers():
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        model = AutoModelForSeq2SeqLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
        model.generation_config = GenerationConfig.from_pretrained(folder)
    # transformers ties by the config alone, and Flan-T5's says to. The weights tell which tensors were one.
    owners: dict[int, str] = {}
    for name, param in list(model.named_parameters(remove_duplicate=False)):
        if not torch.equal(weights[owners.setdefault(id(param), name)], weights[name]):
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, nn.Parameter(torch.empty_like(param)))
    model.load_state_dict(weights)
    return model.eval(), load_tokenizer(folder, folder)


def _note_own_head(model: Any, folder: Path) -> None:
    if not getattr(model.config, "scale_decoder_outputs", True) and not _is_tied(model):
        # T5Config always writes true here, on which other readers would replace Flan-T5's head with its embeddings.
        config = {**files.read_json(folder / "config.json"), "tie_word_embeddings": False}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _is_text_to_text(config: dict[str, Any]) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES as known

    return config.get("model_type") in known and config.get("is_encoder_decoder", True)


def _open_with_the_language(model: Any, tokenizer: Any) -> None:
    """mBART starts its decoder with the target's code. The others start with the end token, and then write the code."""
    first, *_, last = tokenizer(text_target="a")["input_ids"]
    model.generation_config.decoder_start_token_id = last
    model.generation_config.forced_bos_token_id = first if last == tokenizer.eos_token_id else None


def _fill_in_special_ids(model: Any, tokenizer: Any, name: str | Path) -> None:
    generation = model.generation_config
    fallbacks = {
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id if tokenizer.eos_token_id is not None else tokenizer.sep_token_id,
        "decoder_start_token_id": tokenizer.pad_token_id if is_t5_family(model) else tokenizer.bos_token_id,
    }
    for key, fallback in fallbacks.items():
        stated = [getattr(generation, key, None), getattr(model.config, key, None)]
        # Texts are padded and ended by the tokenizer, so its ids overrule the configs'.
        candidates = [*stated, fallback] if key == "decoder_start_token_id" else [fallback, *stated]
        value = next((candidate for candidate in candidates if candidate is not None), None)
        if value is None:
            raise InputError(f"{name} does not say what its {key} is. Set it in its config.json.")
        setattr(generation, key, value)
        setattr(model.config, key, value)


def _is_tied(model: Any) -> bool:
    return own_weight(model.get_output_embeddings()) is own_weight(model.get_input_embeddings())


def _grow(model: Any, rows: int) -> None:
    own_head = None if _is_tied(model) else model.get_output_embeddings().weight.detach().clone()
    with quiet_transformers():
        model.resize_token_embeddings(rows, mean_resizing=False)
    if own_head is not None:  # resizing ties Flan-T5's head to its embeddings, and so loses it
        spare = own_head.new_zeros(rows - len(own_head), own_head.shape[1])
        model.get_output_embeddings().weight = nn.Parameter(torch.cat([own_head, spare]))
