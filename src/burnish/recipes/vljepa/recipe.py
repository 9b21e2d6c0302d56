"""The vljepa recipe: cache the frozen encoders, join them in closed form, train the corrections, then the decoder."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from burnish.data.order import EpochOrder
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.metrics.evaluation import Evaluation, percent_of
from burnish.metrics.retrieval import mean_recall
from burnish.planning.budget import Budget, SampleSize, StageCost, default_epochs
from burnish.planning.footprint import Footprint, count_parameters
from burnish.readers import CheckedData, Record, image_digests
from burnish.recipes.base import Plan, Recipe
from burnish.recipes.vljepa import kept, start
from burnish.recipes.vljepa.build import encoder_names, forget_what_goes_stale, is_continued, take_questions
from burnish.recipes.vljepa.data import ImageTextBatches, with_captions
from burnish.recipes.vljepa.decoding import decoder_stage
from burnish.recipes.vljepa.encoding import Encoding
from burnish.recipes.vljepa.evaluation import evaluate, recall
from burnish.recipes.vljepa.export import package
from burnish.recipes.vljepa.features import Features, check_readable, sample_of_images
from burnish.recipes.vljepa.footprint import PassCosts, footprint
from burnish.recipes.vljepa.settings import RANDOM, VLJepaSettings
from burnish.recipes.vljepa.task import AlignTask
from burnish.release.package import Package, SpotCheck

_USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS = 4, 60, 300
_ENCODING_SHARE, _FEWEST_IMAGES = 0.7, 20  # in a time budget
_IMAGES_VERIFIED = 12
_MOST_IMAGES_IN_THE_START = 20_000
_MOST_IMAGES_VALIDATED = 1000
_MOST_IMAGES_CAPTIONED_IN_TRAINING = 300
_PROBE_ROWS = 32
_NOISE_FOR_ONE_IMAGE = 25  # it falls as the error of a mean does
_MOST_NOISE = {"captions": 0.5, "questions": 1.0}


class VLJepaRecipe(Recipe[VLJepaSettings]):
    def __init__(self, settings: VLJepaSettings, data: CheckedData, machine: Machine) -> None:
        mixed, held_out_captions = with_captions(data, settings.questions.captions, settings.data, settings.seed)
        super().__init__(settings, mixed, machine)
        if settings.train.batch_size < 2:
            raise InputError("train.batch_size is 1, which leaves InfoNCE nothing to compare with. Use 2 or more.")
        self.metric = "answer_accuracy" if data.kind == "questions" else "mean_recall"
        texts = [
            text for record in self.data.train for text in (record.caption, record.question, record.answer) if text
        ]
        self.encoding = Encoding.from_settings(settings.of_model, machine, texts)
        self.encoding.show_images_by(self.intensity)
        self._continues = is_continued(settings.model)
        forget_what_goes_stale(self.encoding.model, has_questions=data.kind == "questions")
        self.x_trains, self.y_trains = settings.x_encoder.lr_multiplier > 0, settings.y_encoder.lr_multiplier > 0
        # A linear map fitted to random features would only hold back an encoder that has all to learn.
        self._from_scratch = self.x_trains and encoder_names(settings.of_model)[0] == RANDOM
        self._whole = self.data
        self._noise: torch.Tensor | None = None
        self._sample()
        searched = sample_of_images(held_out_captions, _MOST_IMAGES_VALIDATED, settings.seed)
        self._search = (
            Features(self.encoding, searched, mixed.digests, self.x_trains, self.y_trains) if searched else None
        )

    def _sample(self) -> None:
        settings, whole = self.settings, self._whole
        self.data = replace(
            whole,
            train=sample_of_images(whole.train, settings.train.max_images, settings.seed),
            val=sample_of_images(whole.val, settings.eval.max_images, settings.seed),
            test=sample_of_images(whole.test, settings.eval.max_images, settings.seed),
        )
        self.splits = {
            name: Features(self.encoding, records, whole.digests, self.x_trains, self.y_trains)
            for name in ("train", "val", "test")
            if (records := getattr(self.data, name))
        }

    def _at_most(self, images: int, split: str) -> Features:
        features = self.splits[split]
        if len(features.pairs.paths) <= images:
            return features
        return replace(features, records=sample_of_images(features.records, images, self.settings.seed))

    def plan(self, seconds_left: float | None) -> Plan:
        settings, model = self.settings, self.encoding.model
        if len(self.splits["train"].pairs.texts) < 2:
            raise InputError("Every training image has the same text, so there is nothing to learn. Check the column.")
        check_readable([split.pairs for split in self.splits.values()], self.encoding.processor)
        notes = []
        if self._continues:
            notes.append(f"The encoders and all sizes are those of {settings.model}, whatever the settings say.")
        for split, verb in (("train", "Training"), ("val", "Validating"), ("test", "Testing")):
            used, given = (_count_images(getattr(data, split)) for data in (self.data, self._whole))
            if used < given:
                notes.append(f"{verb} on {used:,} of the {given:,} images (max_images).")

        budget = Budget(self.machine, seconds_left, fixed_seconds=20 + 1e-7 * count_parameters(model))
        costs = PassCosts.timed(self.splits["train"], budget)
        budget.spend(_IMAGES_VERIFIED * costs.image)
        self._plan_images(budget, costs)
        self._plan_steps(budget, costs)
        if settings.predictor.noise is None:
            noise = _NOISE_FOR_ONE_IMAGE / len(self.splits["train"].pairs.paths) ** 0.5
            settings.predictor.noise = 0.0 if self.x_trains else round(min(_MOST_NOISE[self.data.kind], noise), 2)

        parts = {
            "X-encoder" + " (frozen)" * (not self.x_trains): model.x_encoder,
            "predictor": model.predictor,
            "Y-encoder" + " (frozen)" * (not self.y_trains): model.y_encoder,
            "target head": model.target_head,
        }
        steps = (settings.train.max_steps or 0) + settings.decoder.enabled * (settings.decoder.steps or 0)
        return budget.plan({name: count_parameters(part) for name, part in parts.items()}, steps, notes)

    def _plan_images(self, budget: Budget, costs: PassCosts) -> None:
        """All, unless encoding them would take too much of a time budget."""
        train, evaluation = self.settings.train, self.settings.eval
        images = {name: _count_images(split.records) for name, split in self.splits.items()}
        whole = {name: costs.encoding(split) for name, split in self.splits.items()}
        held_out = max(count for name, count in images.items() if name != "train")

        def cost(trained: int, measured: int) -> float:
            return sum(
                whole[name] * min(1, (trained if name == "train" else measured) / images[name]) for name in images
            )

        fewest = _FEWEST_IMAGES
        train.max_images, evaluation.max_images = trained, measured = budget.fit_examples(
            cost,
            SampleSize("images are trained on", train.max_images, max(fewest, images["train"]), fewest),
            SampleSize("images are measured", evaluation.max_images, max(fewest, held_out), fewest, held_out=True),
            share=_ENCODING_SHARE,
        )
        if trained < images["train"] or measured < held_out:
            self._sample()

    def _plan_steps(self, budget: Budget, costs: PassCosts) -> None:
        """A shortened main stage shortens the decoder's alike."""
        train, decoder, rows = self.settings.train, self.settings.decoder, len(self.splits["train"].pairs.rows)
        epoch = EpochOrder(rows, train.batch_size, 0, even=True).steps_per_epoch
        wanted = math.ceil(epoch * (train.epochs or default_epochs(epoch, _USUAL_EPOCHS, _MOST_EPOCHS, _FEWEST_STEPS)))
        decoder_epoch = -(-rows // decoder.batch_size)
        decoder_wanted = math.ceil(
            decoder_epoch * default_epochs(decoder_epoch, decoder.epochs, _MOST_EPOCHS, _FEWEST_STEPS)
        )

        step, validation = costs.step(self.splits["train"], train.batch_size), costs.validation(self.splits["val"])
        decoder_step = decoder.enabled * costs.decoder_step(decoder.batch_size)
        budget.spend(4 * validation + (decoder.steps or 0) * decoder_step)
        if decoder.steps is None:
            step += decoder_step * decoder_wanted / wanted
        cost = StageCost(step, validation, self.settings.eval.every_steps, multiple_of=epoch)
        train.max_steps = budget.fit_steps(cost, train.max_steps, wanted)
        self.settings.eval.every_steps = cost.validate_every(train.max_steps)
        if decoder.enabled and decoder.steps is None:
            decoder.steps = math.ceil(decoder_wanted * train.max_steps / wanted)

    def footprint(self) -> Footprint:
        return footprint(self.splits["train"], self.settings.train.batch_size)

    def prepare(self) -> None:
        settings, model, pairs = self.settings, self.encoding.model, self.splits["train"].pairs
        if self._continues:
            self.settings = self._described()
        if not self.x_trains:
            for split in self.splits.values():
                split.cached("images")
        if settings.loss.temperature is not None:
            model.logit_scale.data.fill_(-math.log(settings.loss.temperature))
        is_aligned = self.encoding.is_aligned and model.config.finds_captions
        needs_joining = not is_aligned and (len(pairs.captioned) > 0 or not self.encoding.is_aligned)
        needs_answers = len(pairs.asked) > 0 and take_questions(model, pairs.answers())
        model.config.finds_captions = is_aligned or len(pairs.captioned) > 0
        if self._from_scratch:
            return
        # The cache serves a Y-encoder that trains too, since it has not moved yet.
        sample = self._at_most(_MOST_IMAGES_VALIDATED if self.x_trains else _MOST_IMAGES_IN_THE_START, "train")
        sample = replace(sample, y_trains=False)
        images = start.pooled(sample.images())
        if needs_joining:
            start.join_encoders(sample, images, settings.seed)
        if len(sample.pairs.asked) and (needs_answers or needs_joining):
            start.start_answering(sample, settings.seed)
        if settings.predictor.noise:
            self._noise = settings.predictor.noise * images[:, : model.config.image_width].std(dim=0, correction=0)

    def stages(self) -> Iterator[Stage]:
        settings, watched = self.settings, self._at_most(_MOST_IMAGES_VALIDATED, "val")
        multipliers = {"x_encoder": settings.x_encoder.lr_multiplier, "y_encoder": settings.y_encoder.lr_multiplier}
        probes = ImageTextBatches(watched, min(_PROBE_ROWS, settings.train.batch_size), settings.seed)
        gallery = settings.eval.gallery_images
        yield Stage(
            name="answer" if self.data.kind == "questions" else "align",
            task=AlignTask(self.encoding.model, multipliers, self.machine, trains_starts=self._from_scratch),
            batches=ImageTextBatches(self.splits["train"], settings.train.batch_size, settings.seed, self._noise),
            steps=settings.train.max_steps or 1,
            train=settings.train,
            validate=lambda: {self.metric: evaluate(watched, gallery_size=gallery).metrics[self.metric]},
            metric=self.metric,
            validate_every=settings.eval.every_steps,
            probe_batch=probes.load(0, 0, probes.size(0)),
        )
        if settings.decoder.enabled:
            captioned = self._at_most(_MOST_IMAGES_CAPTIONED_IN_TRAINING, "val")
            yield decoder_stage(self.splits["train"], captioned, settings.decoder, settings.train, settings.seed)

    def keep(self, folder: Path) -> None:
        kept.keep(self.encoding, self.settings, folder)

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        evaluation = evaluate(self.splits[split], self.splits["train"], gallery_size=self.settings.eval.gallery_images)
        if self._search is not None:
            evaluation.metrics["mean_recall"] = recall(self._search)
            evaluation.notes.append(
                f"mean_recall is among {len(self._search.pairs.paths):,} held-out captioned images."
            )
        return evaluation

    def spot_check(self) -> SpotCheck:
        return kept.spot_check(self.splits["val"])

    def headline(self, totals: np.ndarray) -> float:
        return percent_of(totals) if self.data.kind == "questions" else mean_recall(totals)

    def package(self) -> Package:
        return package(self.encoding, kept.base_models(self.encoding, self.settings))

    def next_commands(self, run: str) -> list[list[str]]:
        data, pairs = self.settings.data.val or self.settings.data.path, self.splits["val"].pairs
        if pairs.questions:
            using, writing = ["ask", run, pairs.paths[0], pairs.questions[0]], None
        else:
            using, writing = ["search", run, data, pairs.texts[0]], ["caption", run, pairs.paths[0]]
        if not self.settings.decoder.enabled:
            return [using, ["resume", run, "--decoder.enabled", "true"]]
        return [using, writing or [*using, "--free"]]

    @classmethod
    def evaluate_model(
        cls, model: Any, records: list[Record], train: list[Record] | None, settings: VLJepaSettings
    ) -> Evaluation:
        records = sample_of_images(records, settings.eval.max_images, settings.seed)
        model.require("ask" if records[0].question else "search")
        paths = list(dict.fromkeys(str(record.image) for record in records))
        answers = list(dict.fromkeys(record.answer for record in train or [] if record.answer))
        features = Features(model.encoding, records, dict(zip(paths, image_digests(paths))))
        return evaluate(features, answers=answers, gallery_size=settings.eval.gallery_images)

    def _described(self) -> VLJepaSettings:
        """A copy of the settings that says what a continued model is, for its card. The run keeps what was asked."""
        settings, encoding, config = self.settings.model_copy(deep=True), self.encoding, self.encoding.model.config
        settings.x_encoder.name = settings.y_encoder.name = str(settings.model)
        settings.x_encoder.grid, settings.x_encoder.image_size = config.grid, encoding.preprocessing.size[0]
        settings.y_encoder.max_tokens = encoding.processor.max_text_tokens
        settings.questions.max_tokens = config.max_question_tokens
        for name in settings.predictor.model_dump(exclude={"noise"}):
            setattr(settings.predictor, name, getattr(config, f"predictor_{name}"))
        return settings


def _count_images(records: list[Record]) -> int:
    return len({record.image for record in records})
