"""The X- and Y-encoders: pretrained, or random with a tokenizer trained on the user's texts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from burnish.errors import InputError
from burnish.files import read_json
from burnish.models.pretrained import load_strictly, local_folder, quiet_transformers
from burnish.recipes.vljepa.settings import XEncoderSettings, YEncoderSettings
from burnish.runs.pins import check_pin

PAIRED_TYPES = {"siglip", "clip"}
_PAD, _START, _END = "<pad>", "<s>", "</s>"
_TOKENISED_TOGETHER = 1024


@dataclass
class BuiltEncoder:
    module: Any
    pooling: str
    projection: torch.Tensor | None = None
    """For a tower of a model that pairs images with text: from its vector to their shared space."""


def model_type(name: str) -> str:
    return str(read_json(local_folder(name) / "config.json").get("model_type"))


def load_whole(name: str) -> Any:
    return load_strictly(transformers.AutoModel, name, may_lack="pooler.")


def vision_tower(whole: Any, name: str) -> BuiltEncoder:
    if whole.config.model_type in PAIRED_TYPES:
        return BuiltEncoder(whole.vision_model, "pooler", _projection(whole, "visual_projection"))
    if whole.main_input_name != "pixel_values":
        raise InputError(f"{name} does not read images. Set x_encoder.name to a vision model.")
    return BuiltEncoder(whole, "cls" if hasattr(getattr(whole, "embeddings", None), "cls_token") else "pooler")


def text_tower(whole: Any, name: str) -> BuiltEncoder:
    if whole.config.model_type in PAIRED_TYPES:
        return BuiltEncoder(whole.text_model, "pooler", _projection(whole, "text_projection"))
    if whole.main_input_name != "input_ids" or whole.config.is_encoder_decoder:
        raise InputError(f"{name} is not a text encoder. Set y_encoder.name to a model such as BERT or MiniLM.")
    pooling = local_folder(name) / "1_Pooling" / "config.json"  # where sentence-transformers records it
    return BuiltEncoder(
        whole, "cls" if pooling.is_file() and read_json(pooling).get("pooling_mode_cls_token") else "mean"
    )


def _projection(whole: Any, attribute: str) -> torch.Tensor:
    layer = getattr(whole, attribute, None)
    return torch.eye(whole.config.vision_config.hidden_size) if layer is None else layer.weight.detach()


def random_vision_encoder(settings: XEncoderSettings, image_size: int) -> BuiltEncoder:
    config = transformers.ViTConfig(**_sizes(settings), image_size=image_size, patch_size=settings.patch_size)
    return BuiltEncoder(transformers.ViTModel(config).eval(), "cls")


def random_text_encoder(settings: YEncoderSettings, tokenizer: Any) -> BuiltEncoder:
    config = transformers.BertConfig(
        **_sizes(settings),
        vocab_size=len(tokenizer),
        max_position_embeddings=settings.max_tokens,
        pad_token_id=tokenizer.pad_token_id,
        type_vocab_size=1,
    )
    return BuiltEncoder(transformers.BertModel(config).eval(), "mean")


def _sizes(settings: XEncoderSettings | YEncoderSettings) -> dict[str, int]:
    return {
        "hidden_size": settings.width,
        "num_hidden_layers": settings.layers,
        "num_attention_heads": settings.heads,
        "intermediate_size": 4 * settings.width,
    }


def tokenised(tokenise: Callable[[list[str]], list[list[int]]], texts: Sequence[str]) -> Iterator[list[int]]:
    """A few at a time, since a tokenizer holds kilobytes for each text of one call."""
    for first in range(0, len(texts), _TOKENISED_TOGETHER):
        yield from tokenise(list(texts[first : first + _TOKENISED_TOGETHER]))


def pretrained_tokenizer(name: str, vocabulary_size: int) -> Any:
    try:
        with quiet_transformers():
            tokenizer = transformers.AutoTokenizer.from_pretrained(local_folder(name), trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError) as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {error} Save it into the model's folder.") from error
    # Without its files, transformers makes a tokenizer of a few special tokens and says nothing.
    if len(tokenizer) < vocabulary_size // 2:
        raise InputError(f"{name} has no tokenizer that fits the model. Save its tokenizer into the same folder.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def own_tokenizer(settings: YEncoderSettings, texts: Iterable[str]) -> Any:
    """Byte-level BPE, so that any text can be written, whatever the training texts held."""
    if settings.tokenizer:
        file = check_pin(settings.tokenizer, Path(settings.tokenizer).expanduser())
        try:
            core = Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{settings.tokenizer}: {error}. Set y_encoder.tokenizer to a tokenizer.json.") from error
        core.add_special_tokens([_PAD, _START, _END])
    else:
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
        core.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=settings.vocabulary_size,
            min_frequency=2,
            special_tokens=[_PAD, _START, _END],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        core.train_from_iterator((text.lower() for text in texts), trainer)
    marks = [(token, core.token_to_id(token)) for token in (_START, _END)]
    core.post_processor = processors.TemplateProcessing(single=f"{_START} $A {_END}", special_tokens=marks)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token=_PAD, bos_token=_START, eos_token=_END)
