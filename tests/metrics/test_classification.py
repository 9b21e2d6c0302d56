import torch

from burnish.metrics.classification import knn_evaluation, linear_predictions, linear_top1
from burnish.metrics.neighbours import knn_predictions
from burnish.readers import Record


def records(prefix, labels):
    return [Record(f"/{prefix}{at}.png", label=label) for at, label in enumerate(labels)]


def test_images_are_classified_by_the_bank_and_an_unknown_label_is_a_miss():
    bank, bank_vectors = records("bank", ["north", "east"]), torch.eye(2).flip(0)
    images, vectors = records("image", ["east", "east", "west"]), torch.tensor([[1, 0.1], [0.1, 1], [1, 0]])
    evaluation = knn_evaluation(images, vectors, bank, bank_vectors)
    assert evaluation.metrics == {"knn_top1": 100 / 3} and evaluation.counts.tolist() == [[1, 1], [0, 1], [0, 1]]
    assert [example["prediction"] for example in evaluation.examples] == ["east", "north", "east"]
    assert evaluation.examples[1]["file"] == "/image1.png"
    assert evaluation.examples[1]["neighbours"][0] == {"file": "/bank0.png", "label": "north"}
    assert linear_top1(images, vectors, bank, bank_vectors) == 100 / 3


def test_without_a_bank_no_image_votes_for_itself():
    evaluation = knn_evaluation(records("image", "aab"), torch.tensor([[1, 0.1], [1, 0], [0, 1]]))
    assert [example["correct"] for example in evaluation.examples] == [True, True, False]


def test_a_linear_probe_finds_a_faint_direction_that_neighbours_miss():
    torch.manual_seed(0)
    labels = torch.arange(400) % 2
    vectors = 10 * torch.randn(400, 12)
    vectors[:, 0], vectors[:, 1] = 100 + 0.01 * labels, 7
    with torch.no_grad():
        assert torch.equal(linear_predictions(vectors[300:], vectors[:300], labels[:300]), labels[300:])
    assert (knn_predictions(vectors[300:], vectors[:300], labels[:300]) == labels[300:]).float().mean() < 0.7
