"""Folders in torch's own distributed format, whose index is a pickle."""

import os
import pickle

import pytest
import torch
from torch.distributed import checkpoint

from burnish.checkpoints.foreign import read_foreign
from burnish.errors import InputError
from burnish.models import build_student_teacher, load_teacher

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

VIT = {"embed_dim": 64, "depth": 2, "num_heads": 1, "patch_size": 8}


@pytest.fixture
def saved(tmp_path):
    """A training state with the names of Meta's trainer, and its teacher."""
    student, teacher = build_student_teacher(VIT, "cpu")
    for param in teacher.parameters():
        param.add_(torch.randn_like(param))
    networks = {"student": student, "teacher": teacher, "model_ema": teacher, "gram_teacher": student}
    model = {key: t for name, net in networks.items() for key, t in net.state_dict(prefix=f"{name}.backbone.").items()}
    optimizer = {"state": {"student.backbone.cls_token": {"step": torch.tensor(3.0)}}, "param_groups": [{"lr": 0.1}]}
    checkpoint.save({"iteration": 3, "model": model, "optimizer": optimizer}, checkpoint_id=tmp_path / "3")
    return tmp_path / "3", teacher


def test_the_teacher_is_read(saved):
    folder, teacher = saved
    torch.testing.assert_close(load_teacher(weights=folder).state_dict(), teacher.state_dict(), rtol=0, atol=0)
    assert read_foreign(folder)["optimizer.state.student.backbone.cls_token.step"][:] == 3


class Mischief:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_code_in_the_index_does_not_run(saved, tmp_path):
    folder, _ = saved
    index = pickle.loads((folder / ".metadata").read_bytes())
    index.planner_data = Mischief(tmp_path / "ran")
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    load_teacher(weights=folder)
    assert not (tmp_path / "ran").exists()
    pickle.loads((folder / ".metadata").read_bytes())
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_file_that_is_cut_short_is_named(saved, name):
    os.truncate(saved[0] / name, 100)
    with pytest.raises(InputError, match=name):
        load_teacher(weights=saved[0])
