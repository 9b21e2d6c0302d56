"""What a vljepa run costs: time from a short timing of each part, and memory from the parts' shapes."""

from dataclasses import dataclass
from statistics import mean

import torch
from torch import nn

from burnish.engine.task import layers_of
from burnish.planning.budget import Budget
from burnish.planning.footprint import Footprint, count_parameters
from burnish.recipes.vljepa.encoding import text_key
from burnish.recipes.vljepa.features import Features
from burnish.recipes.vljepa.tails import ImageTail, TextTail

_KEPT_IN_A_LAYER = 18  # values for each token, in widths
_FORWARD_AND_BACKWARD = 3.3
_SECONDS_FOR_ANY_STEP = 0.02


@dataclass(frozen=True)
class PassCosts:
    """Of one forward pass of each part, and of a step of any size."""

    image: float
    text: float
    prediction: float
    overhead: float
    image_tail: float = 0
    text_tail: float = 0
    """The share of each encoder that trains."""

    @classmethod
    def timed(cls, train: Features, budget: Budget) -> "PassCosts":
        encoding, config = train.encoding, train.encoding.model.config
        rows = 32 if encoding.machine.device.type == "cpu" else 256
        paths, ids = train.pairs.paths[: encoding.images_at_once], train.pairs.text_ids[: rows // 4]
        tokens = torch.ones(rows, 1 + config.grid**2, config.image_width)
        return cls(
            image=budget.cost_of(lambda: encoding.images(paths, lenient=True)) / len(paths),
            text=budget.cost_of(lambda: encoding.texts(ids)) / len(ids),
            prediction=budget.cost_of(lambda: encoding.predictions(tokens)) / rows,
            overhead=_SECONDS_FOR_ANY_STEP * budget.rate,
            image_tail=train.x_trains or _share(train.image_tail, encoding.model.x_encoder),
            text_tail=train.y_trains or _share(train.text_tail, encoding.model.y_encoder),
        )

    def encoding(self, split: Features) -> float:
        """What the cache lacks."""
        encoding, pairs = split.encoding, split.pairs
        images = pairs.digests if split.x_trains else encoding.image_cache.missing(pairs.digests)
        if split.image_tail and split.image_tail.split.cut:
            images = max(images, split.image_tail.front.cache().missing(pairs.digests), key=len)
        texts = sum(
            len(
                ids
                if split.y_trains or split.text_tail
                else encoding.text_cache(questions=questions).missing(list(map(text_key, ids)))
            )
            for ids, questions in ((pairs.text_ids, False), (pairs.question_ids, True))
        )
        return len(images) * self.image + texts * self.text

    def validation(self, split: Features) -> float:
        pairs = split.pairs
        texts = self.text_tail * (len(pairs.texts) + len(pairs.questions))
        return len(pairs.paths) * (self.image_tail * self.image + self.prediction) + texts * self.text

    def step(self, train: Features, batch_size: int, token_share: float) -> float:
        predictor = self.prediction * (2 if train.pairs.questions else 1)
        images, rows = _batch(train, batch_size)
        seen, uncached = 1.0, 0.0
        if tail := train.image_tail:
            seen, uncached = tail.seen_share(token_share), max(0.0, 1 - tail.most_cached / len(train.pairs.paths))
        cost = images * seen * self.image_tail * self.image + (rows if train.pairs.questions else images) * predictor
        cost += min(rows, len(train.pairs.texts)) * self.text_tail * self.text
        return self.overhead + _FORWARD_AND_BACKWARD * cost + uncached * images * self.image

    def decoder_step(self, batch_size: int) -> float:
        return self.overhead + 2 * _FORWARD_AND_BACKWARD * self.prediction * batch_size


def _share(tail: ImageTail | TextTail | None, encoder: nn.Module) -> float:
    return (
        min(1.0, count_parameters(tail.parts) / sum(map(count_parameters, layers_of(encoder) or [encoder])))
        if tail
        else 0.0
    )


def _batch(train: Features, batch_size: int) -> tuple[float, float]:
    """Its images, and its rows."""
    images, rows = len(train.pairs.paths), len(train.pairs.rows)
    return (
        (min(batch_size, images), min(batch_size, images) * rows / images)
        if train.image_tail
        else (min(batch_size, rows),) * 2
    )


def footprint(train: Features, batch_size: int, token_share: float) -> Footprint:
    model, pairs = train.encoding.model, train.pairs
    config, (batch, rows) = model.config, _batch(train, batch_size)
    height, width = train.encoding.preprocessing.size
    visual_tokens = 1 + config.grid**2 + bool(pairs.questions) * config.max_question_tokens
    parts: list[tuple[nn.Module, float, int]] = [(model.predictor, visual_tokens, config.predictor_width)]
    patches = height * width // getattr(config.vision_config, "patch_size", 16) ** 2
    if train.x_trains:
        parts.append((model.x_encoder, patches, config.image_width))
    if train.y_trains:
        parts.append((model.y_encoder, 1.5 * mean(map(len, pairs.text_ids)), config.text_width))  # with its padding
    layers = [(layer, tokens, wide) for module, tokens, wide in parts for layer in layers_of(module)]
    if images := train.image_tail:
        parts.append((images.parts, 0, 0))
        layers += [
            (layer, images.seen_share(token_share) * patches, config.image_width)
            for layer in images.split.tail_blocks()
        ]
    if texts := train.text_tail:
        parts.append((texts.parts, 0, 0))
        length = train.encoding.processor.max_text_tokens * train.encoding.processor.fixed_length
        tokens = (length or 1.5 * mean(map(len, pairs.text_ids))) * min(rows, len(pairs.texts)) / batch
        layers += [(layer, tokens, config.text_width) for layer in texts.blocks]
    trained = sum(count_parameters(module) for module, _, _ in parts) + count_parameters(model.target_head)
    blocks = [*(layers_of(model.x_encoder) if train.x_trains else []), *model.predictor.blocks]
    in_blocks = sum(map(count_parameters, model.predictor.blocks))
    heads = count_parameters(model.predictor) + count_parameters(model.target_head) - in_blocks
    return Footprint(
        trained=trained,
        step_flops=6 * batch * (heads + sum(count_parameters(layer) * tokens for layer, tokens, _ in layers)),
        frozen=count_parameters(model) - trained,
        released=count_parameters(model),
        evaluated=trained,
        blocks=len(layers),
        block=max(map(count_parameters, blocks), default=0),
        outside_blocks=trained - sum(map(count_parameters, blocks)),
        block_activations=4 * _KEPT_IN_A_LAYER * sum(tokens * wide for _, tokens, wide in layers),
        block_inputs=4
        * sum(tokens * wide * (1 if layer in blocks else _KEPT_IN_A_LAYER) for layer, tokens, wide in layers),
        other_activations=4 * 4 * (visual_tokens * config.image_width + config.predictor_mlp_width),
        pair_activations=4 * 8,
    )
