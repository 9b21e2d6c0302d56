"""Setting a model's linear `start` layers from the training data, so that step 0 already means something.

Images and texts are joined by regularised canonical correlation, and questions and answers by ridge regression.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.order import generator
from burnish.metrics.retrieval import retrieve
from burnish.models.vljepa.modeling_vljepa import Predictor
from burnish.recipes.vljepa.build import set_start
from burnish.recipes.vljepa.encoding import Rows
from burnish.recipes.vljepa.features import Features

# Ridges are shares of the mean variance. Each direction is weighted by a power of its correlation.
_RIDGES = (0.003, 0.03, 0.2, 1.0, 4.0)
_ANSWER_RIDGES = (0.01, 0.1, 1.0, 10.0)
_POWERS = (1.0, 2.0)
_WITHOUT_A_TRIAL = (1.0, 1.0)
_FEWEST_IMAGES_FOR_A_TRIAL = 50
_MOST_IMAGES_HELD_OUT = 500
_ROWS_SUMMED, _ROWS_POOLED = 4096, 256


def pooled(images: Rows) -> Tensor:
    return _vectors(images, Predictor.pooled)


def _vectors(rows: Rows, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """One for each row of tokens. They are copied out as they come, since a view would hold on to all its tokens."""
    vectors = torch.empty(len(rows), reduce(rows[:1]).shape[1])
    for at in range(0, len(rows), _ROWS_POOLED):
        vectors[at : at + _ROWS_POOLED] = reduce(rows[at : at + _ROWS_POOLED])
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


@dataclass
class LinearMap:
    weight: Tensor
    centre: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        return (vectors - self.centre) @ self.weight.T

    def at_unit_size(self, vectors: Tensor) -> "LinearMap":
        """Cosines stay as they are, and one learning rate then suits the corrections of any encoder."""
        return LinearMap(self.weight / self(vectors).square().mean().sqrt().clamp(min=1e-12), self.centre)


class Moments:
    def __init__(self, images: Tensor, texts: Tensor, rows: np.ndarray) -> None:
        """The means and covariances over `rows`, each of which names an image and a text."""
        self.split = images.shape[1]
        width = self.split + texts.shape[1]
        self.mean = torch.cat([_weighted_mean(images, rows[:, 0]), _weighted_mean(texts, rows[:, 1])])
        self.covariance = torch.zeros(width, width, dtype=torch.float64)
        for part in np.split(rows, range(_ROWS_SUMMED, len(rows), _ROWS_SUMMED)):
            centred = torch.cat([images[part[:, 0]], texts[part[:, 1]]], dim=1) - self.mean
            self.covariance += (centred.T @ centred).double() / len(rows)
        self._image_axes = torch.linalg.eigh(self.covariance[: self.split, : self.split])
        self._text_axes = torch.linalg.eigh(self.covariance[self.split :, self.split :])

    def canonical(self, ridge: float, power: float) -> tuple[LinearMap, LinearMap]:
        images, texts = _whitening(self._image_axes, ridge), _whitening(self._text_axes, ridge)
        cross = images.T @ self.covariance[: self.split, self.split :] @ texts
        left, correlations, right = torch.linalg.svd(cross, full_matrices=False)
        weights = (correlations + 1e-6) ** power
        return (
            LinearMap((images @ left * weights).T.float(), self.mean[: self.split]),
            LinearMap((texts @ right.T * weights).T.float(), self.mean[self.split :]),
        )

    def regression(self, ridge: float) -> tuple[LinearMap, Tensor]:
        whitening = _whitening(self._image_axes, ridge)
        weight = (whitening @ whitening.T @ self.covariance[: self.split, self.split :]).T
        return LinearMap(weight.float(), self.mean[: self.split]), self.mean[self.split :]


def _weighted_mean(vectors: Tensor, chosen: np.ndarray) -> Tensor:
    return torch.from_numpy(np.bincount(chosen, minlength=len(vectors)) / len(chosen)).float() @ vectors


def _whitening(eigh: Any, ridge: float) -> Tensor:
    variances, axes = eigh.eigenvalues.clamp(min=0), eigh.eigenvectors
    return axes * (variances + ridge * variances.mean() + 1e-12).rsqrt()


def closed_form_start(images: Tensor, texts: Tensor, rows: np.ndarray, seed: int) -> tuple[LinearMap, LinearMap]:
    """Maps from both sides into one space. A part of the training images chooses the ridge; validation has no say."""
    choice = _WITHOUT_A_TRIAL
    if len(images) >= _FEWEST_IMAGES_FOR_A_TRIAL:
        held = generator(seed, "start").permutation(len(images))[: min(len(images) // 5, _MOST_IMAGES_HELD_OUT)]
        is_held = np.isin(rows[:, 0], held)
        trial = Moments(images, texts, rows[~is_held])
        (held_images, image_rows), (held_texts, text_rows) = (
            np.unique(c, return_inverse=True) for c in rows[is_held].T
        )

        def recall(candidate: tuple[float, float]) -> float:
            for_images, for_texts = trial.canonical(*candidate)
            pairs = np.stack([image_rows, text_rows], axis=1)
            found = retrieve(for_images(images[held_images]), for_texts(texts[held_texts]), pairs)
            return found.metrics()["mean_recall"]

        choice = max(product(reversed(_RIDGES), _POWERS), key=recall)
    return Moments(images, texts, rows).canonical(*choice)


def spread_apart(texts: Tensor, width: int) -> LinearMap:
    """A space for answers alone. Whitening parts those that an encoder holds close, such as "yes" and "no"."""
    centred = (texts - texts.mean(dim=0)).double()
    whitening = _whitening(torch.linalg.eigh(centred.T @ centred / len(texts)), ridge=_RIDGES[1])
    return LinearMap(whitening.T[-width:].float(), texts.mean(dim=0))


def answer_start(
    inputs: Tensor, answers: Tensor, rows: np.ndarray, images: np.ndarray, seed: int
) -> tuple[LinearMap, Tensor]:
    """Ridge regression from each question's vector to its answer's: the map, and the mean answer to add to it.

    `rows` pairs an input with an answer, and `images` gives each row's image, by which some are held out for the ridge.
    """
    is_held = np.isin(images, generator(seed, "start").permutation(np.unique(images))[4::5])
    ridge = _ANSWER_RIDGES[1]
    if is_held.sum() >= _FEWEST_IMAGES_FOR_A_TRIAL:
        trial, (held_inputs, held_answers) = Moments(inputs, answers, rows[~is_held]), rows[is_held].T

        def error(candidate: float) -> float:
            regression, mean = trial.regression(candidate)
            return float((regression(inputs[held_inputs]) + mean - answers[held_answers]).square().sum())

        ridge = min(_ANSWER_RIDGES, key=error)
    return Moments(inputs, answers, rows).regression(ridge)
