"""Fine-tune a backbone on labelled images, and release it without its classifier."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from burnish.config.supervised import SupervisedSettings
from burnish.recipes.supervised.task import Classification, LabelledBatches

from burnish.data.order import EpochOrder
from burnish.data.preprocessing import Preprocessing, preprocessing_of
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.hardware import Machine, matrix_rate
from burnish.inference.encoder import Encoder, Picture
from burnish.metrics.evaluation import Evaluation, percent_of
from burnish.metrics.neighbours import knn_predictions, nearest
from burnish.models import load_teacher
from burnish.models.pretrained import local_folder
from burnish.planning.footprint import Footprint
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Plan, Recipe
from burnish.release.package import Package
from burnish.release.vit.formats import vit_package
from burnish.release.vit.source import trained_source


class SupervisedRecipe(Recipe[SupervisedSettings]):
    metric = "knn_top1"

    def __init__(self, settings: SupervisedSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        if unlabelled := next((record for record in data.rows if record.label is None), None):
            raise InputError(f"{unlabelled.where} has no label. Sort the images into a folder for each class.")
        side, model = settings.classifier.image_size, settings.model
        own = preprocessing_of(local_folder(model)) if model else None
        self.preprocessing = replace(own or Preprocessing(side), resize=side, crop=side)
        network = load_teacher(settings, model).requires_grad_(True)
        classes, self.labels = _numbered(data.train)
        self.task = Classification(network, len(classes), settings.classifier.smoothing).to(machine.device)

    def plan(self, seconds_left: float | None) -> Plan:
        train, files = self.settings.train, [str(record.image) for record in self.data.train]
        order = EpochOrder(len(files), train.batch_size, self.settings.seed)
        self.batches = LabelledBatches(files, self.labels, self.preprocessing, order)
        size = self.footprint()
        each_step = 2 * size.step_flops / matrix_rate(self.machine)
        wanted = math.ceil((train.epochs or 1) * order.steps_per_epoch)
        affordable = wanted if seconds_left is None else max(1, int(seconds_left / 2 / each_step))
        self.steps = train.max_steps = train.max_steps or min(wanted, affordable)  # stored, so that resuming keeps it
        return Plan({"model": size.trained}, self.steps, self.steps * each_step)

    def footprint(self) -> Footprint:
        parameters = sum(map(torch.numel, self.task.parameters()))
        forward = self.task.network.architecture.flops(self.settings.classifier.image_size)
        return Footprint(parameters, 3 * self.settings.train.batch_size * forward, released=parameters)

    def stages(self) -> Iterator[Stage]:
        def validate() -> dict[str, float]:
            return self.evaluate("val").metrics

        yield Stage("finetune", self.task, self.batches, self.steps, self.settings.train, validate, self.metric)

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        encoder = Encoder(self.task.network.eval(), self.preprocessing, self.machine)
        return _by_neighbours(encoder, getattr(self.data, split), self.data.train)

    def package(self) -> Package:
        bases = [self.settings.model] if self.settings.model else []
        source = trained_source(self.task.network.eval(), None, self.preprocessing, bases)
        return vit_package(source, "transformers", "It was fine-tuned on labelled images.")

    def next_commands(self, run: str) -> list[list[str]]:
        return [["embed", run, self.settings.data.path, "--out", "embeddings.npz"]]


def _by_neighbours(encoder: Encoder, queries: list[Record], bank: list[Record]) -> Evaluation:
    asked, known = (encoder.class_tokens([Picture.of(str(row.image)) for row in rows]) for rows in (queries, bank))
    classes, labels = _numbered(bank)
    votes, neighbours = knn_predictions(asked, known, labels).tolist(), nearest(asked, known, 5)[1].tolist()
    examples = [
        {
            "file": query.image,
            "label": query.label,
            "target": query.label,
            "prediction": classes[vote],
            "correct": classes[vote] == query.label,
            "neighbours": [{"file": bank[row].image, "label": bank[row].label} for row in rows],
        }
        for query, vote, rows in zip(queries, votes, neighbours)
    ]
    counts = np.array([(example["correct"], 1) for example in examples])
    return Evaluation({"knn_top1": percent_of(counts.sum(0))}, counts, examples)


def _numbered(records: list[Record]) -> tuple[list[str], torch.Tensor]:
    classes, numbers = np.unique([str(record.label) for record in records], return_inverse=True)
    return classes.tolist(), torch.from_numpy(numbers)


RECIPE = SupervisedRecipe
