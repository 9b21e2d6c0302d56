"""Setting a model's linear `start` layers from the training data, so that step 0 already means something."""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.models.vljepa.modeling_vljepa import Predictor
from burnish.recipes.vljepa.build import set_start
from burnish.recipes.vljepa.closed_form import answer_start, closed_form_start, spread_apart
from burnish.recipes.vljepa.encoding import Rows
from burnish.recipes.vljepa.features import Features

_ROWS_AT_ONCE = 256


def pooled(images: Rows) -> Tensor:
    return _vectors(images, Predictor.pooled)


def _vectors(rows: Rows, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """One for each row of tokens. They are copied out as they come, since a view would hold on to all its tokens."""
    vectors = torch.empty(len(rows), reduce(rows[:1]).shape[1])
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        vectors[at : at + _ROWS_AT_ONCE] = reduce(rows[at : at + _ROWS_AT_ONCE])
    return vectors


def join_encoders(features: Features, images: Tensor, seed: int) -> None:
    """Make one space for images and texts: from the captions, or failing those from the answers alone."""
    model, texts = features.encoding.model, features.texts()[:]
    if len(captioned := features.pairs.captioned):
        for_images, for_texts = closed_form_start(images, texts, captioned, seed)
        for_images = for_images.at_unit_size(images)
        set_start(model.predictor.start, for_images.weight, for_images.centre)
    else:
        for_texts = spread_apart(texts, model.config.embedding_width)
    for_texts = for_texts.at_unit_size(texts)
    set_start(model.target_head.start, for_texts.weight, for_texts.centre)


@torch.no_grad()
def start_answering(features: Features, seed: int) -> None:
    model, asked, questions = features.encoding.model, features.pairs.asked, features.questions()
    wholes = _vectors(questions, lambda tokens: tokens[:, 0])
    answers = features.targets() * model.config.embedding_width**0.5
    regression, mean = answer_start(wholes, answers, asked[:, [2, 1]], asked[:, 0], seed)
    assert model.predictor.question is not None
    layer = model.predictor.question.start
    set_start(layer, regression.weight, regression.centre)
    layer.bias.add_(mean.to(layer.bias))
