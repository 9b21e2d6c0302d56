"""A step of the preset `adapt` against the same step on transformers' Dinov2Model, and the cost of building ViT-7B.

    python benchmarks/dino_step.py [--batch-size 24] [--steps 5]

The images are drawn and the weights random, so nothing is downloaded. Both contenders run the same task, heads, losses
and optimizer in turn; only the backbone differs. The stock one takes each size of crop in a pass of its own.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch
from PIL import Image
from torch import nn

from burnish.config.resolve import resolve
from burnish.hardware import choose_machine, matrix_rate
from burnish.models import build_student_teacher
from burnish.models.vit.network import Tokens
from burnish.models.vit.stock import write_stock
from burnish.readers import check_data
from burnish.recipes.dino import RECIPE


class StockBackbone(nn.Module):
    def __init__(self, ours, folder):
        from transformers import AutoModel

        super().__init__()
        self.architecture = ours.architecture
        self.model = AutoModel.from_pretrained(folder).requires_grad_(ours.cls_token.requires_grad)
        self.to(ours.cls_token.device)

    def forward(self, pixels, mask=None, *, class_only=False):
        if isinstance(pixels, list):
            return [self(crops, None if position else mask) for position, crops in enumerate(pixels)]
        tokens = self.model(pixel_values=pixels, bool_masked_pos=mask).last_hidden_state
        return Tokens(tokens[:, 0], tokens[:, 1:1], tokens[:, 1:])


def build_7b():
    started = time.perf_counter()
    student, _ = build_student_teacher("dinov3_vit7b16")
    return {
        "parameters": sum(tensor.numel() for tensor in student.parameters()),
        "seconds": round(time.perf_counter() - started, 2),
        "process_gigabytes": round(psutil.Process().memory_info().rss / 1e9, 2),
    }


def stage_on_drawn_images(folder, batch_size):
    options = {"model": None, "vit.arch": "dinov2_vits14", "train.batch_size": batch_size, "data.path": str(folder)}
    settings = resolve("dino", "adapt", overrides=options | {"data.val_share": 0.01})
    machine = choose_machine(settings.train)
    recipe = RECIPE(settings, check_data(settings.data, 0), machine)
    recipe.plan(None)
    recipe.prepare()
    return next(recipe.stages()), machine


def timed_step(stage, optimizer, machine, step):
    started = time.perf_counter()
    images = stage.batches.size(step)
    batch = stage.batches.load(step, 0, images)
    batch = {name: held.to(machine.device) if torch.is_tensor(held) else held for name, held in batch.items()}
    with machine.autocast():
        stage.task.prepare([batch], step)
        loss = stage.task(batch, step).total / images
    with machine.products():
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    stage.task.after_step(step)
    return loss.item(), time.perf_counter() - started


def compare_steps(folder, batch_size, steps):
    random = np.random.default_rng(0)
    (folder / "images").mkdir()
    for number in range(batch_size + 1):  # one is held out
        picture = Image.fromarray(random.integers(256, size=(8, 8, 3), dtype=np.uint8))
        picture.resize((64, 64)).save(folder / "images" / f"{number}.jpg")
    (ours, machine), (stock, _) = (stage_on_drawn_images(folder / "images", batch_size) for _ in range(2))

    task, backbone = stock.task, stock.task.student.backbone
    write_stock(folder, backbone.architecture, backbone.state_dict())
    for network in (task.student, task.teacher):
        network.backbone = StockBackbone(network.backbone, folder)
    task.frozen.gram_teacher = StockBackbone(task.frozen.gram_teacher, folder)

    stages = {"burnish": ours, "stock": stock}
    optimizers = {
        name: torch.optim.AdamW(stage.task.train().student.parameters(), stage.train.lr, fused=True)
        for name, stage in stages.items()
    }
    rounds = [
        {name: timed_step(stage, optimizers[name], machine, step) for name, stage in stages.items()}
        for step in range(1 + steps)
    ]
    seconds = {name: median(each[name][1] for each in rounds[1:]) for name in stages}
    flops, crops = backbone.architecture.flops, ours.task.settings.crops
    student = 2 * flops(crops.global_size) + crops.local_count * flops(crops.local_size)
    a_step = batch_size * (3 * student + 3 * flops(crops.global_size))  # two crops for the teacher, one for the anchor
    return {
        "machine": machine.describe(),
        "first_loss": {name: round(rounds[0][name][0], 4) for name in stages},
        "seconds_a_step": {name: round(value, 3) for name, value in seconds.items()},
        "speed_over_stock": round(seconds["stock"] / seconds["burnish"], 2),
        "share_of_matrix_rate": round(a_step / seconds["burnish"] / matrix_rate(machine, fresh=True), 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=24)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one that is not")
    args = parser.parse_args()
    meta = build_7b()
    with tempfile.TemporaryDirectory() as scratch:
        step = compare_steps(Path(scratch), args.batch_size, args.steps)
    print(json.dumps({"vit_7b_on_meta": meta, "adapt_step": step}, indent=2))
