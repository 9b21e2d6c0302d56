"""A small model and its data, for tests of `fit` and `Trainer`."""

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import burnish

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(100, 6, generator=GENERATOR)
Y = (X[:, 0] > X[:, 1]).long()


def fit(*args, **options):
    return burnish.fit(*args, device="cpu", **options)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 2))


def loader(dataset=TensorDataset, batch_size=41, **options):
    """41, because (1 / 41) * 41 is not 1 in fp32."""
    return DataLoader(dataset(X, Y), batch_size, shuffle=True, **options)


SCHEDULES = {
    "epoch": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5),
    "step": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9),
}
