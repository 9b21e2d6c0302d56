"""The vljepa recipe: cache the frozen encoders, join them in closed form, and train the corrections."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from burnish.config.vljepa import RANDOM, VLJepaSettings
from burnish.console import format_seconds, warn
from burnish.data.cache import CachedRows
from burnish.data.order import EpochOrder
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.vljepa_encoding import Encoding, text_key
from burnish.metrics.evaluation import Evaluation
from burnish.metrics.retrieval import mean_recall
from burnish.models.vljepa.build import encoder_names, set_start
from burnish.readers import CheckedData, Record, image_digests
from burnish.recipes.recipe import Plan, Recipe
from burnish.recipes.vljepa.batches import PairBatches, TokenRows
from burnish.recipes.vljepa.costs import Costs
from burnish.recipes.vljepa.evaluation import evaluate_retrieval
from burnish.recipes.vljepa.package import package
from burnish.recipes.vljepa.pairs import Pairs, sample_of_images
from burnish.recipes.vljepa.start import LinearMap, closed_form_start
from burnish.recipes.vljepa.task import AlignTask
from burnish.release.package import Package

_EPOCHS = 6
_FEWEST_STEPS = 300
_MOST_EPOCHS = 60
_MOST_VALIDATIONS = 8
_MOST_IMAGES_IN_THE_START = 20_000
_MOST_IMAGES_VALIDATED_IN_TRAINING = 1000
# Of a time budget, once the fixed costs are paid. What encoding leaves goes to training.
_BUDGET_SHARES = {"measure": 0.2, "encode": 0.7, "all": 0.9}


class VLJepaRecipe(Recipe[VLJepaSettings]):
    metric = "mean_recall"

    def __init__(self, settings: VLJepaSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        if settings.train.batch_size < 2:
            raise InputError("train.batch_size is 1, which leaves InfoNCE nothing to compare with. Use 2 or more.")
        self.y_trains = settings.y_encoder.lr_multiplier > 0
        self.encoding = Encoding.from_settings(settings, machine, [str(record.caption) for record in data.train])
        self.pairs: dict[str, Pairs] = {}
        self.images: dict[str, CachedRows] = {}
        self.texts: dict[str, CachedRows] = {}
        self._noise: torch.Tensor | None = None

    def plan(self, seconds_left: float | None) -> Plan:
        train, model = self.settings.train, self.encoding.model
        whole = self.data
        self._index(whole)
        costs = Costs.measure(self.encoding, self.pairs["train"], y_trains=self.y_trains)
        room = math.inf if seconds_left is None else max(0.0, seconds_left - costs.fixed)
        is_open = train.max_steps is None  # it is filled in below, so a resumed run keeps its images
        if is_open and seconds_left is not None:
            self._fit_images(costs, room)
            self._index(whole)
        encoding_seconds = sum(self._encoding_seconds(split, costs) for split in self.pairs)

        rows = len(self.pairs["train"].rows)
        steps_per_epoch = EpochOrder(rows, train.batch_size, 0, even=True).steps_per_epoch
        step_seconds = costs.step(-(-rows // steps_per_epoch))
        validation_seconds = self.y_trains * costs.text * len(self.pairs["val"].texts)
        notes = self._notes(whole)
        if is_open:
            epochs = train.epochs or min(_MOST_EPOCHS, max(_EPOCHS, math.ceil(_FEWEST_STEPS / steps_per_epoch)))
            wanted = math.ceil(epochs * steps_per_epoch)
            spare = _BUDGET_SHARES["all"] * room - encoding_seconds - 3 * validation_seconds
            train.max_steps = int(max(1, min(wanted, spare / (step_seconds + validation_seconds / steps_per_epoch))))
            if train.max_steps < wanted:
                notes.append(f"To fit the time budget, training takes {train.max_steps:,} steps of {wanted:,}.")
        steps = train.max_steps or 1
        if self.settings.eval.every_steps is None:
            self.settings.eval.every_steps = steps_per_epoch * math.ceil(steps / steps_per_epoch / _MOST_VALIDATIONS)
        validations = 3 + steps // self.settings.eval.every_steps
        seconds = costs.fixed + encoding_seconds + steps * step_seconds + validations * validation_seconds
        if seconds_left is not None and seconds > seconds_left:
            notes.append(f"The time budget is too short: the least that this run needs is {format_seconds(seconds)}.")
        parameters = {
            "X-encoder (frozen)": _count(model.x_encoder),
            "predictor": _count(model.predictor),
            "Y-encoder" + " (frozen)" * (not self.y_trains): _count(model.y_encoder),
            "target head": _count(model.target_head),
        }
        return Plan(parameters, steps, seconds, notes)

    def _index(self, whole: CheckedData) -> None:
        settings = self.settings
        self.data = replace(
            whole,
            train=sample_of_images(whole.train, settings.train.max_images, settings.seed),
            val=sample_of_images(whole.val, settings.eval.max_images, settings.seed),
            test=sample_of_images(whole.test, settings.eval.max_images, settings.seed),
        )
        splits = {"train": self.data.train, "val": self.data.val, "test": self.data.test}
        self.pairs = {name: self._pairs(records) for name, records in splits.items() if records}

    def _pairs(self, records: list[Record]) -> Pairs:
        return Pairs.of(records, self.data.digests, self.encoding.processor)

    def _encoding_seconds(self, split: str, costs: Costs) -> float:
        pairs = self.pairs[split]
        images = self.encoding.image_cache.missing(pairs.digests)
        texts = self.encoding.text_cache.missing([text_key(ids) for ids in pairs.text_ids])
        return len(images) * costs.image + len(texts) * costs.text

    def _fit_images(self, costs: Costs, room: float) -> None:
        held_out = [split for split in self.pairs if split != "train"]
        needed = sum(self._encoding_seconds(split, costs) for split in held_out)
        for_training = self._encoding_seconds("train", costs)
        if needed + for_training <= _BUDGET_SHARES["encode"] * room:
            return
        granted = min(needed, _BUDGET_SHARES["measure"] * room)
        if granted < needed and self.settings.eval.max_images is None:
            most = max(len(self.pairs[split].paths) for split in held_out)
            self.settings.eval.max_images = max(20, int(most * granted / needed))
        left = _BUDGET_SHARES["encode"] * room - granted
        if left < for_training and self.settings.train.max_images is None:
            self.settings.train.max_images = max(20, int(len(self.pairs["train"].paths) * left / for_training))

    def _notes(self, whole: CheckedData) -> list[str]:
        notes = []
        for split, verb, key in (
            ("train", "Training", "train"),
            ("val", "Validating", "eval"),
            ("test", "Testing", "eval"),
        ):
            used, given = (len({record.image for record in getattr(data, split)}) for data in (self.data, whole))
            if used < given:
                notes.append(f"{verb} on {used:,} of the {given:,} images, to fit the time budget or {key}.max_images.")
        limit = self.encoding.processor.max_text_tokens
        if cut := sum(len(ids) >= limit for pairs in self.pairs.values() for ids in pairs.text_ids):
            warn(f"{cut:,} texts reach the Y-encoder's limit of {limit} tokens, and are cut there.")
        if len(self.pairs["train"].texts) < 2:
            raise InputError("Every training image has the same text, so there is nothing to learn. Check the column.")
        return notes

    def prepare(self) -> None:
        encoding, model = self.encoding, self.encoding.model
        for split, pairs in self.pairs.items():
            self.images[split] = encoding.cached_images(pairs.paths, pairs.digests)
            if split == "train" or not self.y_trains:
                self.texts[split] = encoding.cached_texts(pairs.text_ids)

        pairs = self._pairs(sample_of_images(self.data.train, _MOST_IMAGES_IN_THE_START, self.settings.seed))
        batches = encoding.cached_images(pairs.paths, pairs.digests).batches(1024)
        images = torch.cat([model.predictor.pooled(tokens) for tokens in batches])
        texts = encoding.cached_texts(pairs.text_ids)[:]
        if not encoding.is_aligned:
            maps = closed_form_start(images, texts, pairs.rows, self.settings.seed)
            for layer, found, inputs in zip((model.predictor.start, model.target_head.start), maps, (images, texts)):
                sized: LinearMap = found.at_unit_size(inputs)
                set_start(layer, sized.weight, sized.centre)
        if self.settings.loss.temperature is not None:
            model.logit_scale.data.fill_(-math.log(self.settings.loss.temperature))
        if self.settings.predictor.noise:
            self._noise = self.settings.predictor.noise * images[:, : model.config.image_width].std(dim=0, correction=0)

    def stages(self) -> Iterator[Stage]:
        settings = self.settings
        watched = self._pairs(sample_of_images(self.data.val, _MOST_IMAGES_VALIDATED_IN_TRAINING, settings.seed))
        images = self.encoding.cached_images(watched.paths, watched.digests)
        texts = None if self.y_trains else self.encoding.cached_texts(watched.text_ids)
        probes = self._batches("val", 32, None)
        yield Stage(
            name="align",
            task=AlignTask(self.encoding.model, settings, self.machine),
            batches=self._batches("train", settings.train.batch_size, self._noise),
            steps=settings.train.max_steps or 1,
            train=settings.train,
            validate=lambda: _measure(self.encoding, watched, images, texts).metrics,
            metric=self.metric,
            validate_every=settings.eval.every_steps,
            probe_batch=probes.load(0, 0, probes.size(0)),
        )

    def _batches(self, split: str, batch_size: int, noise: torch.Tensor | None) -> PairBatches:
        pairs, processor = self.pairs[split], self.encoding.processor
        length = processor.max_text_tokens if processor.fixed_length else None
        texts = (
            TokenRows(pairs.text_ids, processor.tokenizer.pad_token_id, length) if self.y_trains else self.texts[split]
        )
        order = EpochOrder(len(pairs.rows), batch_size, self.settings.seed, even=True)
        return PairBatches(pairs.rows, order, self.images[split], texts, noise)

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        return _measure(self.encoding, self.pairs[split], self.images[split], self.texts.get(split))

    def headline(self, totals: np.ndarray) -> float:
        return mean_recall(totals)

    def package(self) -> Package:
        return package(self.encoding, [name for name in encoder_names(self.settings) if name != RANDOM])

    def next_commands(self, run: str) -> list[list[str]]:
        data = _short(self.settings.data.val or self.settings.data.path)
        return [
            ["search", run, data, self.pairs["val"].texts[0]],
            ["classify", run, data, "--labels", "one label,another label"],
        ]

    @classmethod
    def evaluate_model(
        cls, model: Any, records: list[Record], train: list[Record] | None, settings: VLJepaSettings
    ) -> Evaluation:
        encoding: Encoding = model.encoding
        records = sample_of_images(records, settings.eval.max_images, settings.seed)
        paths = list(dict.fromkeys(str(record.image) for record in records))
        pairs = Pairs.of(records, dict(zip(paths, image_digests(paths))), encoding.processor)
        images = encoding.cached_images(pairs.paths, pairs.digests)
        return _measure(encoding, pairs, images, encoding.cached_texts(pairs.text_ids))


def _measure(encoding: Encoding, pairs: Pairs, images: CachedRows, texts: CachedRows | None) -> Evaluation:
    """Without cached `texts`, the Y-encoder runs as it now is."""
    targets = encoding.targets(encoding.text_vectors(pairs.text_ids) if texts is None else texts)
    return evaluate_retrieval(pairs, encoding.predictions(images), targets)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _short(path: str) -> str:
    return str(Path(path).relative_to(Path.cwd())) if Path(path).is_relative_to(Path.cwd()) else path
