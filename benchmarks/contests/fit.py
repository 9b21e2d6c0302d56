"""A user's own small model, loader and AdamW. The clock runs from the first step's end to the last one's."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import burnish
from burnish.process import keep_freed_memory

from .contest import Contest, Result, step_times

BATCH = 64


def perceptron():
    layers = [nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(*layers), 1000


def convolutional():
    stages = [(nn.Conv2d(*widths, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for widths in ((1, 32), (32, 64))]
    return nn.Sequential(*stages[0], *stages[1], nn.Flatten(), nn.Linear(64 * 49, 10)), 100


def plain_loop(model, loader, optimizer, options):
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def plain_loop_keeping_memory(*pieces):
    keep_freed_memory()
    plain_loop(*pieces)


def with_burnish(model, loader, optimizer, options):
    burnish.fit(model, loader, nn.CrossEntropyLoss(), optimizer, device="cpu", out=options.scratch / "run")


def with_lightning(model, loader, optimizer, options):
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=options.scratch, enable_progress_bar=False
    )
    trainer.fit(module, loader)


def timed(build, train, options):
    torch.manual_seed(0)
    model, steps = build()
    images = torch.randn(steps * BATCH, 1, 28, 28)
    loader = DataLoader(TensorDataset(images, images[:, 0, :10].sum(2).argmax(1)), BATCH, shuffle=True)
    with step_times() as times:
        train(model, loader, torch.optim.AdamW(model.parameters(), 3e-4), options)
    return Result(times[-1] - times[0], len(times) - 1)


CONTESTS = {
    name: Contest(
        f"a small {build.__name__} network on 28 x 28 images, batch {BATCH}, fp32",
        "steps/s",
        {
            "burnish.fit, monitors at their defaults": partial(timed, build, with_burnish),
            "a plain loop": partial(timed, build, plain_loop),
            "a plain loop, with glibc set as burnish sets it": partial(timed, build, plain_loop_keeping_memory),
            "Lightning: no progress bar, the loss logged": partial(timed, build, with_lightning),
        },
        rounds=7,
    )
    for name, build in (("fit-mlp", perceptron), ("fit-cnn", convolutional))
}
