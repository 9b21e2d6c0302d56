"""What embeddings say of single examples: which nearly repeat another, which stand apart, and whose label is odd."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

NEIGHBOURS = 10
_NEAR_OF_USUAL, _NEAR_OF_LOCAL, _SAME = 0.13, 0.3, 1e-5
_FENCE = 2.0  # in interquartile ranges
_COLOUR_WEIGHT, _WHITENING_RIDGE, _KERNEL_RIDGE = 0.5, 2.0, 0.5
_LANDMARKS, _ROWS_AT_A_TIME = 2048, 4096
_WRONG_SHARE = 0.05  # assumed, so that mistakes do not blunt the calibration


def near_duplicates(distances: Tensor) -> Tensor:
    """From each image's cosine distances to its neighbours: whether the nearest is far nearer than is usual.

    It must be so for that neighbourhood too, or all tiles of open water would repeat one another.
    """
    nearest = distances[:, 0]
    is_near = (nearest < _NEAR_OF_USUAL * nearest.median()) & (nearest < _NEAR_OF_LOCAL * distances[:, -1])
    return is_near | (nearest < _SAME)


def outliers(distances: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's mean distance to its neighbours as a multiple of the usual one, and whether it is past the fence."""
    means = distances.mean(dim=1).clamp_min(_SAME)
    low, usual, high = means.quantile(torch.tensor([0.25, 0.5, 0.75]))
    return means / usual, means > high + _FENCE * (high - low)


def joined(vectors: Tensor, colours: Tensor) -> Tensor:
    """Partly whitened embeddings beside colour statistics, which self-supervised models have learned to ignore."""
    centred = (vectors - vectors.mean(dim=0)).double()
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    whitened = centred @ axes * (variances.clamp_min(0) + _WHITENING_RIDGE * variances.mean() + 1e-12).rsqrt()
    colours = (colours - colours.mean(dim=0)) / colours.std(dim=0).clamp_min(0.01) / math.sqrt(colours.shape[1])
    both = torch.cat([functional.normalize(whitened.float(), dim=1), _COLOUR_WEIGHT * colours], dim=1)
    return both / math.hypot(1, _COLOUR_WEIGHT)


def left_out_scores(features: Tensor, targets: Tensor) -> Tensor:
    """What kernel ridge regression on all the other rows predicts for each row's targets, in closed form.

    The kernel is Gaussian, and spanned by a sample of the rows (Nyström), so the cost grows in step with them.
    """
    landmarks = features[torch.randperm(len(features), generator=torch.Generator().manual_seed(0))[:_LANDMARKS]]

    def kernel(rows: Tensor) -> Tensor:
        return torch.exp(-torch.cdist(rows.double(), landmarks.double()).square() / 2)

    parts = list(zip(features.split(_ROWS_AT_A_TIME), targets.split(_ROWS_AT_A_TIME)))
    gram = _KERNEL_RIDGE * kernel(landmarks) + 1e-6 * torch.eye(len(landmarks))
    moments = gram.new_zeros(len(landmarks), targets.shape[1])
    for rows, wanted in parts:
        similarities = kernel(rows)
        gram += similarities.T @ similarities
        moments += similarities.T @ wanted.double()
    factor = torch.linalg.cholesky(gram)
    weights, scores = torch.cholesky_solve(moments, factor), []
    for rows, wanted in parts:
        similarities = kernel(rows)
        leverage = torch.linalg.solve_triangular(factor, similarities.T, upper=False).square().sum(dim=0)[:, None]
        scores.append(((similarities @ weights - leverage * wanted) / (1 - leverage)).float())
    return torch.cat(scores)


def label_probabilities(features: Tensor, labels: Tensor, *, several: bool) -> Tensor:
    """Each row's chance of each class, judged without its own labels. `labels` is (rows, classes), of 0 and 1."""
    scores = left_out_scores(features, labels - labels.mean(dim=0))
    scale = torch.full((labels.shape[1] if several else 1,), 5.0, requires_grad=True)
    bias = torch.zeros(labels.shape[1], requires_grad=True)

    def probabilities() -> Tensor:
        logits = scores * scale.clamp_min(0) + bias
        return logits.sigmoid() if several else logits.softmax(dim=1)

    def loss() -> Tensor:
        chances = probabilities()
        given = torch.where(labels > 0, chances, 1 - chances) if several else (chances * labels).sum(dim=1)
        by_mistake = _WRONG_SHARE / max(2, labels.shape[1])
        return -((1 - _WRONG_SHARE) * given + by_mistake).log().sum() + 0.005 * (scale.square().sum() + bias @ bias)

    _minimise(loss, [scale, bias])
    return probabilities().detach()


@torch.enable_grad()
def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    optimiser = torch.optim.LBFGS(parameters, max_iter=60, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimiser.zero_grad()
        value = loss()
        value.backward()
        return value

    optimiser.step(step)


def standard_scores(queries: Tensor, partners: Tensor, others: Tensor) -> Tensor:
    """Each query's cosine with its partner, in standard deviations of its cosines with `others`."""
    queries, partners, others = (functional.normalize(each, dim=1) for each in (queries, partners, others))
    spread = ((queries @ others.T.cov()) * queries).sum(dim=1).clamp_min(1e-12).sqrt()
    return (queries * (partners - others.mean(dim=0))).sum(dim=1) / spread


def mismatch_chances(scores: Tensor) -> Tensor:
    """From `standard_scores`: a wrong partner scores about 0, and a right one about as most do."""
    low, usual = scores.quantile(torch.tensor([0.25, 0.5])).tolist()
    variance = max(1.0, (usual - low) / 0.675) ** 2
    return torch.sigmoid(math.log(_WRONG_SHARE / (1 - _WRONG_SHARE)) + max(0, usual) * (usual / 2 - scores) / variance)
