import pytest
import torch

from burnish.errors import InputError
from burnish.models.vit.heads import PrototypeHead, stored_head


def clusters(count=4, width=12):
    torch.manual_seed(0)
    labels = torch.arange(200) % count
    return 20 + torch.eye(width)[labels] * 5 + 0.05 * torch.randn(200, width), labels


def test_the_papers_head_has_its_published_size_and_keys():
    with torch.device("meta"):
        head = PrototypeHead([384, 2048, 2048, 256], 65536)
    assert round(sum(tensor.numel() for tensor in head.parameters()) / 1e6, 1) == 22.3
    assert [name for name in head.state_dict() if "weight" in name] == [
        f"{layer}.weight" for layer in ("mlp.0", "mlp.2", "mlp.4", "last_layer")
    ]


def test_a_head_started_from_the_data_separates_its_clusters_at_once():
    tokens, labels = clusters()
    head = PrototypeHead([12, 3], 16)
    head.start_from(tokens)
    best, chosen = head.scores(head(tokens)).max(1)
    assert best.min() > 0.95
    assert all(len(labels[chosen == prototype].unique()) == 1 for prototype in chosen.unique())
    torch.testing.assert_close(head.last_layer.weight.norm(dim=1), torch.ones(16))


@pytest.mark.parametrize("tokens", [torch.ones(5, 12), torch.eye(12)[:2], torch.ones(1, 12)])
def test_too_few_or_equal_tokens_leave_a_usable_head(tokens):
    head = PrototypeHead([12, 16], 8)
    head.start_from(tokens)
    assert all(tensor.isfinite().all() for tensor in head.parameters())
    assert len(head.last_layer.weight.unique(dim=0)) > 1


def test_a_students_head_starts_by_agreeing_with_its_teachers():
    teacher_tokens, _ = clusters()
    tokens = teacher_tokens @ torch.randn(12, 7)
    teacher, student = PrototypeHead([12, 3], 8), PrototypeHead([7, 3], 8)
    teacher.start_from(teacher_tokens)
    student.imitate(teacher, (tokens, teacher_tokens))
    assert (student.scores(student(tokens)) - teacher.scores(teacher(teacher_tokens))).abs().mean() < 0.05


def test_stored_heads_are_read_whole_or_refused():
    head, tokens = PrototypeHead([6, 5, 4], 9), torch.randn(3, 6)
    stored = dict(head.state_dict(prefix="dino_head."))
    weight = stored.pop("dino_head.last_layer.weight")
    stored |= {
        "dino_head.last_layer.weight_v": 3 * weight,
        "dino_head.last_layer.weight_g": weight.norm(dim=1)[:, None],
    }
    read = stored_head(stored, "dino_head", "file")
    torch.testing.assert_close(read.scores(read(tokens)), head.scores(head(tokens)))
    assert stored_head(stored, "ibot_head", "file") is None
    with pytest.raises(InputError, match="file: the tensors under dino_head"):
        stored_head(stored | {"dino_head.mlp.1.running_mean": torch.ones(5)}, "dino_head", "file")
