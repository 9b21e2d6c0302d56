import numpy as np
import pytest
import torch

from burnish.metrics.segmentation import class_metrics, overlaps, segmentation_metrics


@pytest.mark.slow  # torchmetrics takes seconds to import
def test_iou_and_dice_are_those_of_torchmetrics_over_the_whole_split():
    stock = pytest.importorskip("torchmetrics.functional.classification")
    random, names = np.random.default_rng(0), ["a", "b", "c", "only predicted", "absent"]
    truths = [random.choice([0, 1, 2, 255], size, p=[0.6, 0.25, 0.05, 0.1]) for size in [(7, 9), (40, 31), (1, 3)]]
    guesses = [
        np.where((random.random(t.shape) < 0.6) & (t < 255), t, random.integers(4, size=t.shape)) for t in truths
    ]
    totals = sum(overlaps(truth.astype(np.uint8), guess.astype(np.uint8), 5) for truth, guess in zip(truths, guesses))
    ours = segmentation_metrics(totals) | class_metrics(totals, names)

    sides = [torch.from_numpy(np.concatenate([each.ravel() for each in side])) for side in (guesses, truths)]

    def theirs(metric, average):
        return (100 * metric(*sides, 5, average=average, ignore_index=255)).tolist()

    iou, dice = stock.multiclass_jaccard_index, stock.multiclass_f1_score
    assert ours == pytest.approx(
        {
            "miou": theirs(iou, "macro"),
            "mean_dice": theirs(dice, "macro"),
            "pixel_accuracy": theirs(stock.multiclass_accuracy, "micro"),
            **{f"iou/{name}": value for name, value in zip(names[:4], theirs(iou, "none"))},
            **{f"dice/{name}": value for name, value in zip(names[:4], theirs(dice, "none"))},
        }
    )
