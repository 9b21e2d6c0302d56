import math

import pytest
import torch
from torch.nn import functional

from burnish.losses import info_nce, same_key


def test_it_is_the_formula_written_out():
    torch.manual_seed(0)
    predictions, targets = torch.randn(2, 5, 8)
    images, texts = [0, 0, 1, 2, 3], [0, 1, 2, 2, 3]
    scores = [[10 * functional.cosine_similarity(p, y, dim=0).item() for y in targets] for p in predictions]
    expected = []
    for i in range(5):
        right = [j for j in range(5) if images[i] == images[j] or texts[i] == texts[j]]
        directions = scores[i], [row[i] for row in scores]
        terms = [math.log(sum(map(math.exp, side))) - side[j] for side in directions for j in right]
        expected.append(sum(terms) / len(terms))
    found = info_nce(predictions, targets, 10.0, same_key(torch.tensor(images), torch.tensor(texts)))
    assert found.tolist() == pytest.approx(expected, rel=1e-5)
