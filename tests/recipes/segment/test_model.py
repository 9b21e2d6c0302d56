import numpy as np
import pytest
import torch
from torch.nn import functional

from burnish.readers.legend import IGNORED
from burnish.recipes.segment.batches import augmented
from burnish.recipes.segment.sliding_windows import CELLS, blended, classes_at, corners, cut
from burnish.recipes.segment.task import segmentation_losses
from burnish.recipes.segment.windows import choose_scale, choose_window


@pytest.mark.parametrize("grid", [(1, 1), (4, 6), (5, 6), (3, 19), (23, 17)])
def test_windows_that_agree_blend_to_the_whole(grid):
    whole = torch.randn(3, CELLS * grid[0], CELLS * grid[1], generator=torch.Generator().manual_seed(0))
    windows = (cut(whole, corner, (4, 6), CELLS, fill=9) for corner in corners(grid, (4, 6)))
    torch.testing.assert_close(blended(windows, grid, (4, 6)), whole)


def test_windows_that_disagree_leave_no_seam():
    grid, window = (50, 71), (16, 20)
    windows = (torch.full((1, CELLS * 16, CELLS * 20), float(number % 2)) for number in range(99))
    logits = blended(windows, grid, window)[0]
    assert logits.max() - logits.min() == pytest.approx(1)
    # The overlap is 32 positions or more. A plain mean of the windows would jump by a half at each edge.
    assert max(logits.diff(dim=axis).abs().max() for axis in (0, 1)) < 0.04


@pytest.mark.parametrize("band", [1, 4, 9])
@pytest.mark.parametrize("size", [(31, 22), (9, 13), (2, 40), (1, 1)])
def test_classes_are_the_argmax_of_the_enlarged_logits_in_whatever_bands_these_come(size, band):
    logits = torch.randn(5, 9, 13, generator=torch.Generator().manual_seed(0))
    expected = functional.interpolate(logits[None], size, mode="bilinear")[0].argmax(dim=0)
    assert torch.equal(classes_at(logits.split(band, dim=1), 9, size).long(), expected)


def test_the_losses_follow_their_formulas_and_pass_over_ignored_pixels():
    torch.manual_seed(0)
    logits, classes = torch.randn(1, 4, 6, 6), torch.randint(3, (1, 6, 6), dtype=torch.uint8)
    shares, truth = logits.softmax(dim=1)[0], functional.one_hot(classes[0].long(), 4).permute(2, 0, 1)
    dice = [1 - (2 * (p * t).sum() + 16) / (p.sum() + t.sum() + 16) for p, t in zip(shares[:3], truth)]
    expected = torch.stack([functional.cross_entropy(logits, classes.long()), sum(dice) / 3])
    torch.testing.assert_close(torch.cat(segmentation_losses(logits, classes)), expected)

    wider, padded = torch.cat([logits, 9 * logits], dim=3), functional.pad(classes, (0, 6), value=IGNORED)
    torch.testing.assert_close(torch.cat(segmentation_losses(wider, padded)), expected)
    assert torch.cat(segmentation_losses(logits, torch.full_like(classes, IGNORED))).tolist() == [0, 0]


@pytest.mark.parametrize("seed", range(6))
def test_augmentation_makes_up_no_class_and_keeps_image_and_mask_aligned(seed):
    rows, columns = np.mgrid[:48, :72]
    classes = torch.from_numpy((columns // 6 + rows // 12) % 3)
    window = torch.cat([200.0 * functional.one_hot(classes).permute(2, 0, 1), classes[None]])
    moved = augmented(window, np.random.default_rng(seed), torch.zeros(3), flip=True)
    assert not torch.equal(moved[3], window[3]) and {0, 1, 2} <= set(moved[3].unique().tolist()) <= {0, 1, 2, IGNORED}
    assert (moved[:3].argmax(dim=0) == moved[3])[moved[3] != IGNORED].float().mean() > 0.98


@pytest.mark.parametrize(
    ("size", "narrowest", "scale", "window"),
    [
        ((480, 360), 3, 1, (364, 476)),
        ((64, 64), 3, 3.5, (224, 224)),
        ((6000, 6000), 10, 1, (560, 560)),
        ((4000, 3000), 112, 0.25, (560, 560)),
        ((4000, 3000), 900, 0.14, (420, 560)),
    ],
)
def test_large_images_shrink_only_as_far_as_their_narrowest_class_allows(size, narrowest, scale, window):
    assert choose_scale([size], {"wide": 2000, "narrow": narrowest}, 14) == scale
    assert choose_window([size], scale, 14) == window
