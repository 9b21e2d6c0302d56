import numpy as np
import pytest
import torch

from burnish.readers import Record
from burnish.recipes.classify.data import stratified
from burnish.recipes.classify.start import closed_form_head, discriminant


def clusters(sizes, width, spread=4.0):
    torch.manual_seed(0)
    targets = torch.repeat_interleave(torch.tensor(sizes))
    means, mixing = spread * torch.randn(len(sizes), width) + 3, torch.eye(width) + 0.1 * torch.randn(width, width)
    return lambda: (means[targets] + torch.randn(len(targets), width) @ mixing, targets)


def test_with_many_examples_it_is_the_textbook_discriminant():
    vectors, targets = clusters([9000, 3000, 600], 4, spread=0.5)()
    means = torch.stack([vectors[targets == each].mean(0) for each in range(3)])
    scaled = torch.linalg.solve(torch.cov((vectors - means[targets]).T), means.T)
    weight, _ = discriminant(vectors, targets, 3)
    torch.testing.assert_close(weight, scaled.T - scaled.T.mean(0), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("sizes", [[1, 1], [5] * 1000, [500, 5, 50]])
def test_few_examples_many_classes_and_rare_ones(sizes):
    draw = clusters(sizes, 32)
    (weight, bias), (vectors, targets) = closed_form_head(*draw(), len(sizes), 0.1), draw()
    assert torch.equal((vectors @ weight.T + bias).argmax(1), targets)


def test_the_first_images_have_every_class_in_its_share():
    labels = np.random.default_rng(0).permutation(["common"] * 300 + ["less"] * 100 + ["rare"] * 3)
    ordered = [record.label for record in stratified([Record(label=str(label)) for label in labels])]
    assert set(ordered[:3]) == set(labels) and ordered[:101].count("less") == 25
