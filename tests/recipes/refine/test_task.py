import numpy as np
import torch
from torch.nn.functional import cosine_similarity

from burnish.data.order import EpochOrder
from burnish.models.refine.refine_head import RefineHead
from burnish.recipes.refine.settings import RefineLossSettings
from burnish.recipes.refine.task import RefineTask, TwinBatches
from tests.models.vit.small import perturbed

COUNTS = np.array([2, 4, 3, 2, 5, 3])


def batches():
    random = torch.Generator().manual_seed(0)
    views, anchors = torch.randn(COUNTS.sum(), 8, generator=random), torch.randn(6, 8, generator=random)
    return TwinBatches(views, COUNTS, anchors, EpochOrder(6, 6, 0, even=True))


def test_the_head_starts_as_the_identity_and_every_tensor_learns():
    head, embeddings = RefineHead(8, 3, 2, 4), torch.randn(5, 8)
    assert torch.equal(head(embeddings), embeddings)
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        head(embeddings).square().sum().backward()
        optimizer.step()
    assert all(tensor.grad.any() for tensor in head.parameters())


def test_the_head_has_the_published_size():
    assert sum(tensor.numel() for tensor in RefineHead(1536, 16, 8, 256).parameters()) == 1_579_024


def test_a_sample_is_two_different_views_of_one_thing():
    source, owners, seen = batches(), np.repeat(range(6), COUNTS), set()
    for step in range(30):
        for thing, (*pair, anchor) in zip(source.order.indices(step), source.load(step, 0, 6)["samples"]):
            rows = {int((source.views - view).norm(dim=1).argmin()) for view in pair}
            assert len(rows) == 2 and set(owners[list(rows)]) == {thing}
            assert torch.equal(anchor, source.anchors[thing])
            seen |= rows
    assert len(seen) == COUNTS.sum()


def test_the_loss_is_its_formula_however_the_batch_is_split():
    source, task = (
        batches(),
        RefineTask(perturbed(RefineHead(8, 3, 2, 4)), RefineLossSettings(temperature=0.2, anchor=3)),
    )
    one, other, anchors = source.load(0, 0, 6)["samples"].unbind(1)
    one, other = task.head(one), task.head(other)
    logits = cosine_similarity(one[:, None], other[None], dim=2) / 0.2
    contrast = -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal() / 2
    drift = 1 - (cosine_similarity(one, anchors) + cosine_similarity(other, anchors)) / 2
    expected = (contrast + 3 * drift).sum()

    parts = [source.load(0, start, stop) for start, stop in ((0, 1), (1, 4), (4, 6))]
    task.prepare(parts, 0)
    found = sum(task(part, 0).total for part in parts)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(loss, list(task.parameters())) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
