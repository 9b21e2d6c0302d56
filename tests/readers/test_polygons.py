import math
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from burnish.config.shared import DataSettings
from burnish.readers import DataReport, Record
from burnish.readers.masks import MaskSurvey
from burnish.readers.polygons import coco_masks, labelme_mask

ROWS, COLUMNS = np.mgrid[:20, :30]
RING = (np.hypot(ROWS - 10, COLUMNS - 20) < 7) & (np.hypot(ROWS - 10, COLUMNS - 20) > 3)
RING_AS_TEXT = "o87<2N2NKI06NN020N02O0001N020N022J0752N2Nf1"  # as pycocotools encodes it
CATEGORIES = [{"id": 90, "name": "ring"}, {"id": 1, "name": "pair"}, {"id": 5, "name": "dot"}]


def coco(*objects):
    annotations = [{"image_id": 3, "category_id": category, "segmentation": shape} for category, shape in objects]
    image = {"id": 3, "file_name": "a.jpg", "height": 20, "width": 30}
    return list(coco_masks({"images": [image], "annotations": annotations, "categories": CATEGORIES}, "coco.json"))


def labelme(*shapes):
    listed = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return labelme_mask({"imagePath": "a.jpg", "imageHeight": 20, "imageWidth": 30, "shapes": listed}, "a.json")


def legend_of(*paths):
    report = DataReport("masks", splits={"train": {}})
    return MaskSurvey(paths).legend(report, DataSettings(), {"train": [Record(mask=path) for path in paths]})


def box(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


@pytest.mark.parametrize("counts", [[len(list(run)) for _, run in groupby(RING.T.ravel())], RING_AS_TEXT])
def test_coco_keeps_ids_parts_holes_and_small_objects(counts):
    ring = {"size": [20, 30], "counts": counts}
    ((_, path, _),) = coco((5, [box(2, 2, 3, 4)]), (1, [box(1, 1, 5, 6), box(2, 12, 6, 15)]), (90, ring))
    expected = 90 * RING
    expected[1:6, 1:5] = expected[12:15, 2:6] = 1
    expected[2:4, 2:3] = 5
    legend = legend_of(path)
    assert dict(zip(legend.values, legend.names)) == {0: "background", 1: "pair", 5: "dot", 90: "ring"}
    assert (np.array(legend.picture(legend.read(path))) == expected).all()


@pytest.mark.parametrize(
    "broken",
    [(7, [box(1, 1, 5, 5)]), (1, []), (1, [[1, 1, 5, 5]]), (1, {"size": [20, 30], "counts": [5, 5]}), (1, [["x"] * 6])],
)
def test_an_annotation_that_cannot_be_drawn_never_becomes_background(broken):
    ((name, path, problem),) = coco((1, [box(1, 1, 9, 9)]), broken)
    assert (name, path) == ("a.jpg", None) and "cannot be drawn" in problem


@pytest.mark.parametrize("seed", range(5))
def test_a_polygon_holds_the_pixels_whose_centres_are_inside(seed):
    points = np.random.default_rng(seed).uniform(-5, 35, (7, 2)).tolist()
    inside = np.zeros((20, 30), bool)
    for (x0, y0), (x1, y1) in zip(points, points[1:] + points[:1]):
        inside ^= ((y0 > ROWS + 0.5) != (y1 > ROWS + 0.5)) & (
            x0 + (ROWS + 0.5 - y0) * (x1 - x0) / (y1 - y0) > COLUMNS + 0.5
        )
    with Image.open(labelme(("a", "polygon", points))[1]) as mask:
        assert (np.array(mask) == inside).all()


def test_labelme_files_agree_on_their_classes_by_name():
    one = labelme(("weed", "rectangle", [[2, 3], [8, 7]]), ("__ignore__", "rectangle", [[0, 0], [2, 2]]))[1]
    other = labelme(("weed", "circle", [[15, 10], [15, 18]]), ("crop", "rectangle", [[4, 4], [0, 0]]))[1]
    legend = legend_of(one, other)
    assert legend.names == ("background", "crop", "weed")
    assert np.bincount(legend.read(one).ravel())[[1, 2, 255]].tolist() == [0, 24, 4]
    assert np.bincount(legend.read(other).ravel())[1:] == pytest.approx([16, math.pi * 64], rel=0.05)
    assert "has no area" in labelme(("weed", "line", [[0, 0], [5, 5]]))[2]
