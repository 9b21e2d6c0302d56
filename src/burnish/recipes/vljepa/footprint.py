"""The size of a vljepa run's main stage."""

from statistics import mean

from torch import nn

from burnish.engine.task import layers_of
from burnish.planning.footprint import Footprint
from burnish.recipes.vljepa.features import Features
from burnish.recipes.vljepa.settings import VLJepaSettings

_KEPT_IN_A_LAYER = 18  # values for each token, in widths


def footprint(settings: VLJepaSettings, train: Features) -> Footprint:
    model, pairs = train.encoding.model, train.pairs
    config, batch = model.config, min(settings.train.batch_size, len(pairs.rows))
    height, width = train.encoding.preprocessing.size
    visual_tokens = 1 + config.grid**2 + bool(pairs.questions) * config.max_question_tokens
    parts: list[tuple[nn.Module, float, int]] = [(model.predictor, visual_tokens, config.predictor_width)]
    if train.x_trains:
        patches = height * width // getattr(config.vision_config, "patch_size", 16) ** 2
        parts.append((model.x_encoder, patches, config.image_width))
    if train.y_trains:
        parts.append((model.y_encoder, 1.5 * mean(map(len, pairs.text_ids)), config.text_width))  # with its padding
    layers = [(layer, tokens, wide) for module, tokens, wide in parts for layer in layers_of(module)]
    trained = sum(_size(module) for module, _, _ in parts) + _size(model.target_head)
    blocks = [*(layers_of(model.x_encoder) if train.x_trains else []), *model.predictor.blocks]
    heads = _size(model.predictor) + _size(model.target_head) - sum(map(_size, model.predictor.blocks))
    return Footprint(
        trained=trained,
        step_flops=6 * batch * (heads + sum(_size(layer) * tokens for layer, tokens, _ in layers)),
        frozen=_size(model) - trained,
        released=_size(model),
        evaluated=trained,
        blocks=len(layers),
        block=max(map(_size, blocks), default=0),
        outside_blocks=trained - sum(map(_size, blocks)),
        block_activations=4 * _KEPT_IN_A_LAYER * sum(tokens * wide for _, tokens, wide in layers),
        block_inputs=4
        * sum(tokens * wide * (1 if layer in blocks else _KEPT_IN_A_LAYER) for layer, tokens, wide in layers),
        other_activations=4 * 4 * (visual_tokens * config.image_width + config.predictor_mlp_width),
        pair_activations=4 * 8,
    )


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
