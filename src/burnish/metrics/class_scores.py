"""A classifier's metrics, in percent, from its predictions or its scores."""

import numpy as np


def balanced_accuracy(predicted: np.ndarray, truths: np.ndarray) -> float:
    """The mean recall of the classes that occur. Both arguments are (examples, classes), true or false."""
    sizes = truths.sum(axis=0)
    return float(100 * np.mean((predicted & truths).sum(axis=0)[sizes > 0] / sizes[sizes > 0]))


def macro_f1(predicted: np.ndarray, truths: np.ndarray) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    both = predicted.sum(axis=0) + truths.sum(axis=0)
    return float(100 * np.mean(2 * (predicted & truths).sum(axis=0)[both > 0] / both[both > 0]))


def accuracy_of_surest(confidences: np.ndarray, correct: np.ndarray, share: float) -> float:
    kept = np.argsort(-confidences, kind="stable")[: max(1, round(share * len(correct)))]
    return float(100 * correct[kept].mean())


def mean_average_precision(counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Under each row of `weights`, over the labels that occur. `counts` holds scores and truths side by side."""
    scores, truths = np.split(counts, 2, axis=1)
    total, labels = np.zeros(len(weights)), np.zeros(len(weights))
    for score, truth in zip(scores.T, truths.T):
        order = np.argsort(-score, kind="stable")
        hits = np.flatnonzero(truth[order])
        last_of_tie = np.searchsorted(-score[order], -score[order][hits], side="right") - 1
        found = weights[:, order[hits]]
        true_positives = found.cumsum(axis=1)[:, np.searchsorted(hits, last_of_tie, side="right") - 1]
        precision = true_positives / weights[:, order].cumsum(axis=1)[:, last_of_tie].clip(min=1e-12)
        total += (found * precision).sum(axis=1) / found.sum(axis=1).clip(min=1e-12)
        labels += found.sum(axis=1) > 0
    return 100 * total / np.where(labels > 0, labels, np.nan)
