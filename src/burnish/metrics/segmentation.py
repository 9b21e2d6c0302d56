"""IoU and Dice, from pixel counts that add up over images."""

from collections.abc import Sequence

import numpy as np

_PIXELS_AT_ONCE = 1 << 22


def overlaps(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Each class's intersection, and then each one's union. Pixels whose truth is no class are left out."""
    confusion = np.zeros(256 * classes, np.int64)
    for start in range(0, truth.size, _PIXELS_AT_ONCE):
        wanted, given = (side.ravel()[start : start + _PIXELS_AT_ONCE] for side in (truth, predicted))
        confusion += np.bincount(wanted.astype(np.int64) * classes + given, minlength=len(confusion))
    matrix = confusion.reshape(-1, classes)[:classes]
    return np.concatenate([matrix.diagonal(), matrix.sum(axis=0) + matrix.sum(axis=1) - matrix.diagonal()])


def mean_iou(totals: np.ndarray) -> float:
    """In percent, over the classes that are in some mask or some prediction."""
    shared, union = totals.reshape(2, -1)
    return float(100 * np.mean(shared[union > 0] / union[union > 0])) if union.any() else float("nan")


def segmentation_metrics(totals: np.ndarray) -> dict[str, float]:
    shared, union = totals.reshape(2, -1)[:, totals.reshape(2, -1)[1] > 0]
    return {
        "miou": mean_iou(totals),
        "mean_dice": float(np.mean(200 * shared / (shared + union))),
        "pixel_accuracy": float(200 * shared.sum() / (shared + union).sum()),
    }


def class_metrics(totals: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    """`iou/NAME` and `dice/NAME` for each class that is not absent."""
    present = [(name, shared, union) for name, shared, union in zip(names, *totals.reshape(2, -1).tolist()) if union]
    ious = {f"iou/{name}": 100 * shared / union for name, shared, union in present}
    return ious | {f"dice/{name}": 200 * shared / (shared + union) for name, shared, union in present}
