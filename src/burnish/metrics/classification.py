"""Classifying frozen embeddings: by their nearest neighbours, and by a linear probe."""

from collections.abc import Hashable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from burnish.metrics.evaluation import Evaluation, percent_of
from burnish.metrics.neighbours import knn_predictions
from burnish.metrics.views import LabelledImage, embedding_views

Label = TypeVar("Label", bound=Hashable)

_PENALTY = 10.0  # times half the squared weights, against the summed loss: scikit-learn's C = 0.1
_ITERATIONS = 100


def numbered(labels: Sequence[Label]) -> tuple[list[Label], Tensor]:
    """The classes, sorted as texts, and each label's place among them."""
    classes = sorted(dict.fromkeys(labels), key=str)
    numbers = {label: number for number, label in enumerate(classes)}
    return classes, torch.tensor([numbers[label] for label in labels])


def knn_evaluation(
    images: Sequence[LabelledImage],
    vectors: Tensor,
    bank: Sequence[LabelledImage] = (),
    bank_vectors: Tensor | None = None,
    *,
    with_views: bool = True,
) -> Evaluation:
    """`knn_top1`: each image is classified by its neighbours in the bank, or without one among the other images.

    There is an example for each image. `with_views` adds what the report draws: its neighbours and its place on a map.
    """
    classes, numbers = numbered([each.label for each in bank or images])
    votes = [classes[number] for number in knn_predictions(vectors, bank_vectors if bank else None, numbers).tolist()]
    examples = [
        {"image": each.name or each.image, "target": each.label, "prediction": vote, "correct": vote == each.label}
        for each, vote in zip(images, votes)
    ]
    if with_views:
        views = embedding_views(images, vectors, bank, bank_vectors)
        examples = [example | view for example, view in zip(examples, views)]
    counts = np.array([(example["correct"], 1) for example in examples])
    return Evaluation({"knn_top1": percent_of(counts.sum(0))}, counts, examples)


def linear_top1(
    images: Sequence[LabelledImage], vectors: Tensor, bank: Sequence[LabelledImage], bank_vectors: Tensor
) -> float:
    classes, numbers = numbered([each.label for each in bank])
    predicted = linear_predictions(vectors, bank_vectors, numbers).tolist()
    return 100 * sum(classes[number] == each.label for each, number in zip(images, predicted)) / len(images)


def linear_predictions(queries: Tensor, bank: Tensor, bank_labels: Tensor) -> Tensor:
    """Each query's class, by a logistic regression on the standardised bank. Nothing is tuned on the queries."""
    mean, spread = bank.mean(0), bank.std(0, correction=0).clamp_min(1e-6)
    bank, classes = (bank - mean) / spread, int(bank_labels.max()) + 1
    weight, bias = bank.new_zeros(classes, bank.shape[1]).requires_grad_(), bank.new_zeros(classes).requires_grad_()
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = functional.cross_entropy(functional.linear(bank, weight, bias), bank_labels)
        value = value + _PENALTY * weight.square().sum() / (2 * len(bank))
        value.backward()
        return value

    optimiser.step(loss)
    return functional.linear((queries - mean) / spread, weight.detach(), bias.detach()).argmax(1)
