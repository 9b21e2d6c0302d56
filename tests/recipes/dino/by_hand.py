"""The recipe without the pipeline around it."""

from itertools import pairwise

import torch

from burnish.config.resolve import resolve
from burnish.data.preprocessing import Preprocessing
from burnish.hardware import Machine
from burnish.models.vit.stock import write_stock
from burnish.readers import check_data
from burnish.recipes.dino.recipe import DinoRecipe
from tests.models.vit.small import small_vit


def planned(data, overrides=None, preset="tiny", seconds=None, machine=None):
    settings = resolve("dino", preset, overrides={"data.path": str(data), **(overrides or {})})
    recipe = DinoRecipe(settings, check_data(settings.data, settings.seed), machine or Machine(torch.device("cpu")))
    return recipe, recipe.plan(seconds)


def staged(data, overrides=None, **options):
    recipe, _ = planned(data, overrides, **options)
    recipe.prepare()
    (stage,) = recipe.stages()
    stage.task.train()
    return stage


def one_step(stage, cuts=None, step=0):
    """The loss and the gradients of a step, in micro-batches that end at `cuts`, without an update."""
    task, images = stage.task, stage.batches.size(step)
    cuts = cuts or [0, images]
    batches = [stage.batches.load(step, start, stop) for start, stop in pairwise(cuts)]
    task.zero_grad()
    task.prepare(batches, step)
    losses = [task(batch, step) for batch in batches]
    total = sum(loss.total for loss in losses) / images
    total.backward()
    gradients = {name: param.grad for name, param in task.named_parameters() if param.requires_grad}
    return total.detach(), gradients, losses[0].metrics


def pretrained(folder, preprocessing=None, **options):
    """A stock model's folder, as from the Hub."""
    model = small_vit(**{"patch_size": 8, "pos_embed_grid": 5} | options)
    folder.mkdir()
    write_stock(folder, model.architecture, model.state_dict())
    (preprocessing or Preprocessing(72, 64, mean=(0.5, 0.4, 0.3))).image_processor().save_pretrained(folder)
    return str(folder)
