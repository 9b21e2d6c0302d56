"""Fine-tune a backbone on labelled images, and release it without its classifier."""

from dataclasses import replace
from typing import Literal

from burnish.data.order import EpochOrder
from burnish.data.preprocessing import Preprocessing, preprocessing_of
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder, Picture
from burnish.metrics.classification import knn_evaluation, numbered
from burnish.metrics.evaluation import Evaluation
from burnish.models import load_teacher
from burnish.models.pretrained import local_folder
from burnish.readers import CheckedData
from burnish.recipes.base import Recipe
from burnish.release.package import Package, SpotCheck
from burnish.release.spot_check import EXAMPLES, class_token_check
from burnish.release.vit.formats import vit_package
from burnish.release.vit.source import trained_source
from burnish_supervised.settings import SupervisedSettings
from burnish_supervised.task import Classification, LabelledBatches


class SupervisedRecipe(Recipe[SupervisedSettings]):
    def __init__(self, settings: SupervisedSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        if unlabelled := next((record for record in data.rows if record.label is None), None):
            raise InputError(f"{unlabelled.where} has no label. Sort the images into a folder for each class.")
        side, model = settings.classifier.image_size, settings.model
        own = preprocessing_of(local_folder(model)) if model else None
        self.preprocessing = replace(own or Preprocessing(side), resize=side, crop=side)
        self.network = load_teacher(settings.vit, model).requires_grad_(True)
        classes, labels = numbered([record.label for record in data.train])
        self.task = Classification(self.network, len(classes), settings.classifier.smoothing).to(machine.device)
        order = EpochOrder(len(labels), settings.train.batch_size, settings.seed)
        self.batches = LabelledBatches([str(record.image) for record in data.train], labels, self.preprocessing, order)

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        encoder = Encoder(self.network.eval(), self.preprocessing, self.machine)
        queries, bank = getattr(self.data, split), self.data.train
        asked, known = (encoder.class_tokens([Picture.of(str(row.image)) for row in rows]) for rows in (queries, bank))
        return knn_evaluation(queries, asked, bank, known)

    def spot_check(self) -> SpotCheck:
        files = [str(record.image) for record in self.data.val[:EXAMPLES]]
        encoder = Encoder(self.network.eval(), self.preprocessing, self.machine)
        return class_token_check(files, encoder.class_tokens([Picture.of(file) for file in files]))

    def package(self) -> Package:
        bases = [self.settings.model] if self.settings.model else []
        source = trained_source(self.network.eval(), None, self.preprocessing, bases)
        return vit_package(source, "transformers", "It was fine-tuned on labelled images.")
