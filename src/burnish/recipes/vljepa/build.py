"""Putting a VL-JEPA together from its encoders, and writing and reading its folder."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from burnish.console import warn
from burnish.errors import InputError
from burnish.files import read_json, write_json
from burnish.models.pretrained import load_strictly, local_folder, quiet_transformers
from burnish.models.tokenizer_files import make_portable
from burnish.models.vljepa import modeling_vljepa
from burnish.models.vljepa.hubs import Hubs
from burnish.models.vljepa.modeling_vljepa import (
    Predictor,
    QuestionReader,
    TargetHead,
    TextDecoder,
    VLJepaConfig,
    VLJepaModel,
    drop_unused_pooler,
)
from burnish.models.vljepa.processing_vljepa import VLJepaProcessor
from burnish.readers.intensity import FULL, Intensity
from burnish.recipes.vljepa import encoders
from burnish.recipes.vljepa.settings import RANDOM, DecoderSettings, ModelSettings
from burnish.release.shipped_code import ship

_USUAL_TEMPERATURE = 0.06
_MOST_WORDS = 16_384


@dataclass
class Assembled:
    model: VLJepaModel
    processor: VLJepaProcessor
    is_aligned: bool
    """Whether images and texts already share a space. If not, the two `start` layers are still to be set."""


def is_continued(model: str | None) -> bool:
    return model is not None and encoders.model_type(model) == "vljepa"


def encoder_names(settings: ModelSettings) -> tuple[str, str]:
    """`model` stands in for whichever encoders it holds."""
    x_name, y_name = settings.x_encoder.name, settings.y_encoder.name
    if not settings.model:
        return x_name, y_name
    if encoders.model_type(settings.model) in {*encoders.PAIRED_TYPES, "vljepa"}:
        return settings.model, settings.model
    reads_text = "vocab_size" in read_json(local_folder(settings.model) / "config.json")
    return (x_name, settings.model) if reads_text else (settings.model, y_name)


def assemble(settings: ModelSettings, image_processor: Any, texts: Sequence[str] = ()) -> Assembled:
    """`texts` give the words that get a correction, and train the tokenizer of a random Y-encoder."""
    x_name, y_name = encoder_names(settings)
    wholes = {name: encoders.load_whole(name) for name in dict.fromkeys((x_name, y_name)) if name != RANDOM}
    size = image_processor.size["height"]
    if x_name == RANDOM:
        x = encoders.random_vision_encoder(settings.x_encoder, size)
    else:
        x = encoders.vision_tower(wholes[x_name], x_name)
    if y_name == RANDOM:
        tokenizer = encoders.own_tokenizer(settings.y_encoder, texts)
        y = encoders.random_text_encoder(settings.y_encoder, tokenizer)
    else:
        y = encoders.text_tower(wholes[y_name], y_name)
        tokenizer = encoders.pretrained_tokenizer(y_name, y.module.config.vocab_size)

    is_siglip = y.module.config.model_type.startswith("siglip")
    positions = getattr(y.module.config, "max_position_embeddings", math.inf)
    limit = positions if is_siglip else min(settings.y_encoder.max_tokens, positions, tokenizer.model_max_length)
    processor = VLJepaProcessor(image_processor, tokenizer, is_siglip or y_name == RANDOM, int(limit), is_siglip)

    pair = wholes[x_name] if x_name == y_name != RANDOM else None
    model = _joined(
        x, y, settings, _image_width(x, size, x_name), _common_tokens(processor, texts), is_pair=pair is not None
    )
    model.config.base_models = [name for name in wholes if not Path(name).expanduser().exists()]
    with torch.no_grad():
        model.logit_scale.fill_(-math.log(_USUAL_TEMPERATURE))
        if pair is not None:
            assert x.projection is not None and y.projection is not None
            set_start(model.predictor.start, torch.cat([x.projection, torch.zeros_like(x.projection)], dim=1))
            set_start(model.target_head.start, y.projection)
            model.logit_scale.copy_(pair.logit_scale)
            model.logit_bias.copy_(getattr(pair, "logit_bias", torch.zeros(1)))

    return Assembled(model.eval(), processor, pair is not None)


def _common_tokens(processor: VLJepaProcessor, texts: Sequence[str]) -> list[int]:
    counts = Counter(token for ids in encoders.tokenised(processor.token_ids, texts) for token in ids)
    counts.pop(processor.tokenizer.pad_token_id, None)
    return [token for token, count in counts.most_common(_MOST_WORDS) if count > 1]


def _joined(
    x: encoders.BuiltEncoder,
    y: encoders.BuiltEncoder,
    settings: ModelSettings,
    image_width: int,
    words: list[int],
    *,
    is_pair: bool,
) -> VLJepaModel:
    text_width = y.module.config.hidden_size if y.projection is None else y.projection.shape[1]
    config = VLJepaConfig(
        vision_config=x.module.config,
        text_config=y.module.config,
        image_width=image_width,
        text_width=text_width,
        embedding_width=len(y.projection) if is_pair and y.projection is not None else min(text_width, 2 * image_width),
        image_pooling=x.pooling,
        text_pooling=y.pooling,
        known_words=len(words),
        grid=settings.x_encoder.grid,
        max_question_tokens=settings.questions.max_tokens,
        **{f"predictor_{name}": value for name, value in settings.predictor.model_dump(exclude={"noise"}).items()},
    )
    with torch.device("meta"):
        model = VLJepaModel(config)
    for encoder in (x, y):
        drop_unused_pooler(encoder.module, encoder.pooling)
        encoder.module.config.name_or_path = ""  # a path on this machine has no place in a release
    model.x_encoder, model.y_encoder = x.module, y.module
    model.predictor, model.target_head = Predictor(config), TargetHead(config)
    model.logit_scale, model.logit_bias = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    model.target_head.word_rows[words] = torch.arange(1, len(words) + 1, dtype=torch.int32)
    nn.init.normal_(model.predictor.positions.weight, std=0.02)
    for correction in (
        model.predictor.head,
        model.predictor.mlp[-1],
        model.target_head.mlp[-1],
        model.target_head.words,
    ):
        for parameter in correction.parameters():
            nn.init.zeros_(parameter)
    return model


def take_questions(model: VLJepaModel, answers: list[str]) -> bool:
    """Make these the model's answers. True if it could read no question before, so that its reader is fresh."""
    model.config.answers = answers
    is_fresh = model.predictor.question is None
    if is_fresh:
        model.predictor.question = QuestionReader(model.config).to(model.device)
        for parameter in model.predictor.question.out.parameters():
            nn.init.zeros_(parameter)
    return is_fresh


def add_hubs(model: VLJepaModel, centres: list[int] | None) -> None:
    """They correct nothing yet. A continued model keeps its own, until training ends."""
    if centres and model.hubs is None:
        model.config.hub_centres = centres
        model.hubs = Hubs(centres, model.config.embedding_width).to(model.device)


def add_decoder(model: VLJepaModel, settings: DecoderSettings, token_ids: list[int], length: int) -> TextDecoder:
    sizes = settings.model_dump(include={"width", "layers", "heads", "beams"})
    model.config.text_decoder = {**sizes, "words": len(token_ids), "length": length}
    decoder = TextDecoder(model.config.embedding_width, **model.config.text_decoder)
    decoder.token_ids.copy_(torch.tensor(token_ids))
    for table in (decoder.words, decoder.positions):
        nn.init.normal_(table.weight, std=0.5 / math.sqrt(settings.width))
    model.text_decoder = decoder.to(model.device).eval()
    return decoder


def forget_what_goes_stale(model: VLJepaModel, *, has_questions: bool, keeps_hubs: bool) -> None:
    """Training moves the shared space, so a part that is not trained along would give nonsense."""
    if model.text_decoder is not None:
        warn("The starting model's decoder is left out, since training outdates it. decoder.enabled trains a new one.")
        model.text_decoder = model.config.text_decoder = None
        model.config.writes_captions = False
    if not keeps_hubs:
        model.hubs = model.config.hub_centres = None
    if model.config.answers and not has_questions:
        warn(
            "The new model will not answer questions, since this data has none. To keep both, train on the questions "
            "and give the captions as --questions.captions."
        )
        model.predictor.question = model.config.answers = None


def _image_width(encoder: encoders.BuiltEncoder, size: int, name: str) -> int:
    config = encoder.module.config
    fixed = getattr(config, "image_size", size)
    if fixed != size and config.model_type in ("vit", "siglip_vision_model", "clip_vision_model"):
        raise InputError(f"{name} reads images of {fixed} pixels only. Leave x_encoder.image_size out.")
    return int(config.hidden_size if hasattr(config, "hidden_size") else config.hidden_sizes[-1])


@torch.no_grad()
def set_start(layer: nn.Linear, weight: torch.Tensor, centre: torch.Tensor | None = None) -> None:
    layer.weight.copy_(weight)
    layer.bias.copy_(torch.zeros(len(weight)) if centre is None else -weight @ centre)


def load_release(name_or_path: str | Path) -> Assembled:
    """With burnish's own classes: the folder's copies are not run."""
    model = load_strictly(VLJepaModel, name_or_path)
    folder = local_folder(name_or_path)
    try:
        with quiet_transformers():
            processor = VLJepaProcessor.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot load the processor of {folder}: {error} Check it with `burnish verify`.") from error
    return Assembled(model, processor, is_aligned=True)


def save_release(model: VLJepaModel, processor: VLJepaProcessor, folder: Path) -> None:
    model.save_pretrained(folder)
    own = "modeling_vljepa.VLJepaModel"
    auto_map = {"AutoConfig": "modeling_vljepa.VLJepaConfig", "AutoModel": own}
    auto_map["AutoModelForZeroShotImageClassification"] = own
    texts = {"text_length": processor.max_text_tokens, "text_pad_id": processor.tokenizer.pad_token_id}
    write_json(folder / "config.json", {**read_json(folder / "config.json"), **texts, "auto_map": auto_map})
    write_json(folder / "modules.json", [{"idx": 0, "name": "0", "path": "", "type": "sentence_module.VLJepaModule"}])
    ship([modeling_vljepa, "burnish.models.vljepa.sentence_module"], folder)
    save_processor(processor, folder)


def save_processor(processor: VLJepaProcessor, folder: Path) -> None:
    processor.save_pretrained(folder)
    make_portable(folder, lower_case=processor.lower_case, longest=processor.max_text_tokens)
    file, name = "processing_vljepa", "VLJepaProcessor"
    if Intensity.of(vars(processor.image_processor)) != FULL:
        file, name = f"{file}_intensity", f"Intensity{name}"
    auto_map = {"AutoProcessor": f"{file}.{name}"}
    write_json(folder / "processor_config.json", {**read_json(folder / "processor_config.json"), "auto_map": auto_map})
    ship([f"burnish.models.vljepa.{file}"], folder)
