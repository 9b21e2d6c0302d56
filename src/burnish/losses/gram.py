"""Gram anchoring, which holds the similarities between an image's patches and leaves the features free to turn."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def gram_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Each image's mean squared difference between two matrices of patch-to-patch cosines.

    Both are (images, patches of a square grid, width). A larger grid of the teacher's is resized to the student's.
    """
    with torch.autocast(student.device.type, enabled=False):
        side, teacher_side, teacher = math.isqrt(student.shape[1]), math.isqrt(teacher.shape[1]), teacher.float()
        if teacher_side != side:
            grid = teacher.transpose(1, 2).unflatten(2, (teacher_side, teacher_side))
            teacher = functional.interpolate(grid, size=(side, side), mode="bicubic").flatten(2).transpose(1, 2)
        return (_cosines(student.float()) - _cosines(teacher)).square().mean((1, 2))


def _cosines(patches: Tensor) -> Tensor:
    unit = functional.normalize(patches, dim=2)
    return unit @ unit.transpose(1, 2)
