"""Train your own model with `burnish.fit`: here, a small network that tells three spirals apart.

    python examples/fit_spirals.py [RUN]

Stop it with Ctrl-C and start it again, and it carries on to the same weights.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import burnish

EPOCHS = 15


def spirals(samples: int) -> TensorDataset:
    arm, radius = torch.randint(3, (samples,)), 0.2 + torch.rand(samples)
    angle = 2 * torch.pi * arm / 3 + 4 * radius + 0.2 * torch.randn(samples)
    return TensorDataset(radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)


def accuracy(y_hat: Tensor, y: Tensor) -> Tensor:
    return (y_hat.argmax(dim=1) == y).float().mean()


def main(out: str = "runs/spirals") -> None:
    torch.manual_seed(0)
    train_loader = DataLoader(spirals(1000), batch_size=50, shuffle=True)
    val_loader = DataLoader(spirals(300), batch_size=100)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    run = burnish.fit(
        model,
        train_loader,
        nn.CrossEntropyLoss(),
        optimizer,
        val=val_loader,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=EPOCHS),
        metrics={"accuracy": accuracy},
        epochs=EPOCHS,
        out=out,
        resume=True,
    )
    print(f"Validation accuracy: {run.summary['last']['accuracy']:.1%}")
    print(f"See the curves with: tensorboard --logdir {run.path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
