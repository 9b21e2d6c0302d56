"""The dino recipe's side of the pipeline."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any, Literal

from burnish.config.vit import ViTSettings
from burnish.data.order import EpochOrder
from burnish.data.preprocessing import Preprocessing
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.files import read_json, write_json
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder, Picture
from burnish.metrics.evaluation import Evaluation
from burnish.planning.budget import Budget, SampleSize, StageCost
from burnish.planning.footprint import Footprint, count_parameters
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Plan, Recipe
from burnish.recipes.dino.data import CropBatches
from burnish.recipes.dino.evaluation import (
    BANK_IMAGES,
    PATCH_IMAGES,
    QUICK_IMAGES,
    VAL_IMAGES,
    EvalSet,
    has_classes,
    in_full,
    shuffled,
)
from burnish.recipes.dino.planning import DinoStep, are_upright, crop_sizes, start_size
from burnish.recipes.dino.settings import DinoEvalSettings, DinoSettings
from burnish.recipes.dino.start import StartingModel, build_task, check_teachers
from burnish.recipes.dino.task import DinoTask, Schedules, peak_lr
from burnish.release.package import Origin, Package, SpotCheck
from burnish.release.spot_check import EXAMPLES, class_token_check
from burnish.runs import Run

_AT_START = "preprocessing_at_start.json"
_PROBE_IMAGES = 32
_SMALL_BATCH = 16
_MOST_PROTOTYPES = 256
_HEAD_START_IMAGES = 1024
_FEWEST_QUERIES, _FEWEST_IN_BANK = 100, 200
_PROBE_SHARE, _EVALUATION_SHARE = 0.08, 0.4  # of a time budget
_RELEASE_FLOPS = 1e12  # starting a second process is slower where the machine is


class DinoRecipe(Recipe[DinoSettings]):
    task: DinoTask
    streams = True

    def __init__(self, settings: DinoSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        self.start = StartingModel.to_start(settings.model, settings.vit, settings.crops, settings.seed, machine)
        self.distilled, self.gram = (
            StartingModel.read(name, ViTSettings(), machine) if name else None
            for name in (settings.teacher.distil_from, settings.gram.teacher)
        )
        check_teachers(self.start, self.distilled, self.gram, refreshes_gram=bool(settings.gram.refresh_every))
        for source in filter(None, (self.start, self.distilled, self.gram)):
            source.preprocessing = replace(source.preprocessing, intensity=self.intensity)

        def picture_of(path: str) -> Picture:
            return Picture(path, data.digests[path])

        splits = {name: records for name, records in (("val", data.val), ("test", data.test)) if records}
        labelled = all(any(record.label is not None for record in records) for records in splits.values())
        has_bank = labelled and has_classes(data.train)
        by_label = has_bank or all(map(has_classes, splits.values()))
        self.metric = "knn_top1" if by_label else "twin_top1"
        self.samples = shuffled(data.train, picture_of, labelled=False)
        self.images = len(data.stream or self.samples)
        self.batch = min(settings.train.batch_size, self.images)
        bank = shuffled(data.train, picture_of, labelled=True) if has_bank else []
        self.eval_sets = {
            name: EvalSet(shuffled(records, picture_of, labelled=by_label), bank, by_label)
            for name, records in splits.items()
        }
        self._encoders: dict[int, Encoder] = {}
        self._best = (-1.0, 0)

    def plan(self, seconds_left: float | None) -> Plan:
        settings, start, samples, val = self.settings, self.start, self.samples, self.eval_sets["val"]
        crops, evaluation, notes = settings.crops, settings.eval, list[str]()
        # With the whole architecture in the run's settings, a checkpoint can be loaded without the base model.
        for name, value in asdict(start.architecture).items():
            if getattr(settings.vit, name) is None:
                setattr(settings.vit, name, value)
        for name in ("mean", "std"):
            setattr(crops, name, getattr(start.preprocessing, name))
        for head in (settings.dino, settings.ibot):
            head.prototypes = head.prototypes or min(_MOST_PROTOTYPES, max(2, len(samples) // 2))
        usual_side = int(median(min(self.data.sizes[sample.picture.path]) for sample in samples))
        side, crops.local_size = crop_sizes(crops, settings.gram.size, start.architecture.patch_size, usual_side)
        crops.global_size = side

        budget = Budget(self.machine, seconds_left, efficiency=0.6, fixed_seconds=10)
        budget.spend(_RELEASE_FLOPS)
        if seconds_left is not None:
            budget.calibrate(*self._step().one_block(side))
        if evaluation.start_size is None:
            for_probes = _PROBE_SHARE * budget.left()
            evaluation.start_size, notes = start_size(start, side, val.bank or samples, bool(val.bank), for_probes)
        if crops.upright is None:
            crops.upright = are_upright(start, samples)
        evaluation.val_images, evaluation.bank_images = self._fit_evaluation(budget, side)
        evaluation.quick_images = evaluation.quick_images or QUICK_IMAGES
        settings.train.max_steps, evaluation.every_steps = self._fit_training(budget, side)
        if settings.teacher.momentum is None:
            momentum = round(min(0.996, max(0.8, 1 - 6 / self._steps)), 4)
            settings.teacher.momentum = (momentum, momentum)

        turning = "stay upright" if crops.upright else "are turned every way, as the images have no top or bottom"
        notes.append(f"Crops of {side} and {crops.local_size} px {turning} (crops.upright).")
        if settings.train.batch_size < _SMALL_BATCH and not all(head.queue for head in settings.method.heads.values()):
            notes.append("So small a batch cannot balance the targets alone: set dino.queue and ibot.queue.")
        if val.by_label:
            notes.append("Labels serve to measure and to pick a checkpoint. The losses never see them.")
            notes.append(
                "This run gives a backbone. For a classifier, add --recipe classify. To start one from this run's "
                "folder RUN when it is done: burnish train DATA --recipe classify --model RUN"
            )
        parameters = {"backbone": count_parameters(start.network)}
        if self.distilled:
            parameters["teacher (frozen)"] = count_parameters(self.distilled.network)
        return budget.plan(parameters, self._steps, notes)

    def footprint(self) -> Footprint:
        return self._step().footprint(self.batch, self.settings.train.micro_batch_size)

    def prepare(self) -> None:
        settings = self.settings
        pictures = [sample.picture for sample in self.samples[: _head_start_images(settings.eval.bank_images)]]
        self.start.machine = self.machine  # by now it says whether to shard
        schedules = Schedules(settings.method, settings.train, self._steps)
        self.task = build_task(schedules, self.start, self.distilled, self.gram, pictures, settings.seed)

    def stages(self) -> Iterator[Stage]:
        settings, patch = self.settings, self.start.architecture.patch_size
        paths = [sample.picture.path for sample in self.samples]
        batches = CropBatches(
            self.data.stream or paths, settings.method, patch, settings.train.batch_size, settings.seed, self.intensity
        )
        held_out = [sample.picture.path for sample in self.eval_sets["val"].queries[:_PROBE_IMAGES]]
        held_out += paths[: _PROBE_IMAGES - len(held_out)]
        probes = CropBatches(held_out, settings.method, patch, len(held_out), settings.seed, self.intensity).load(
            0, 0, len(held_out)
        )
        train = settings.train.model_copy(update={"lr": peak_lr(settings.train, batches.size(0))})
        if self.machine.shards > 1:  # from here on the teacher, which starts as its copy, stands for the starting model
            self.start.let_go()
            self._encoders.clear()
        yield Stage("dino", self.task, batches, self._steps, train, self._validate, self.metric, probe_batch=probes)

    def keep(self, folder: Path) -> None:
        write_json(folder / _AT_START, self.start.at(self._start_side).as_json())

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        assert self.settings.crops.global_size
        eval_set = _bounded(self.eval_sets[split], self.settings.eval)
        return in_full(eval_set, self._encoder(), self.settings.crops.global_size)

    def spot_check(self) -> SpotCheck:
        queries = _bounded(self.eval_sets["val"], self.settings.eval).queries[:EXAMPLES]
        tokens = self._encoder().class_tokens([sample.picture for sample in queries])
        return class_token_check([sample.image for sample in queries], tokens)

    def package(self) -> Package:
        from burnish.release.vit.formats import vit_package
        from burnish.release.vit.source import trained_source

        encoder, settings = self._encoder(), self.settings
        sources = [settings.model, settings.teacher.distil_from, settings.gram.teacher]
        source = trained_source(encoder.network, None, encoder.preprocessing, list(filter(None, sources)))
        about = "It is the teacher, the moving average of the student, from a run of the DINOv3 method without labels."
        return vit_package(source, "transformers", about, ["dino"])

    @classmethod
    def evaluate_model(
        cls, model: Any, records: list[Record], train: list[Record] | None, settings: DinoSettings
    ) -> Evaluation:
        by_label = has_classes(train or records) and any(record.label is not None for record in records)
        queries = shuffled(records, Picture.of, labelled=by_label)
        if not queries:
            raise InputError("This model embeds images, and the data has none. Name a folder or a table of images.")
        if train and not by_label:
            raise InputError(
                "--train is for kNN and the linear probe, which need labels on both sides and two classes or more. "
                "Give class folders or a label column, or leave --train out."
            )
        eval_set = EvalSet(
            queries, shuffled(train or [], Picture.of, labelled=True), by_label and (bool(train) or len(queries) > 1)
        )
        eval_set, side = _bounded(eval_set, settings.eval), model.encoder.patch_side
        return in_full(eval_set, model.encoder, side) if side else eval_set.evaluate(model.encoder)

    @property
    def _steps(self) -> int:
        assert self.settings.train.max_steps
        return self.settings.train.max_steps

    @property
    def _start_side(self) -> int | None:
        """`None` stands for the starting model's own preprocessing."""
        size = self.settings.eval.start_size
        return size if isinstance(size, int) else None

    def _step(self) -> DinoStep:
        distilled, gram = (source.architecture if source else None for source in (self.distilled, self.gram))
        return DinoStep(self.settings.method, self.start.architecture, distilled, gram, self.machine)

    def _fit_evaluation(self, budget: Budget, side: int) -> list[int]:
        """The images to score, and the training images to classify them by and to start the heads from."""
        start, eval_sets, images = self.start, self.eval_sets.values(), len(self.samples)
        flops, teacher = start.architecture.flops, (self.distilled or start).architecture
        at_start = flops(self._start_side or max(start.preprocessing.size))

        def pictures(queries: int, bank: int) -> list[Picture]:
            return [picture for eval_set in eval_sets for picture in eval_set.bounded(queries, bank).pictures()]

        cached: set[str] = set()
        if start.name:
            most = pictures(VAL_IMAGES, BANK_IMAGES)
            cached = {picture.key for picture in most} - start.encoder(self._start_side).uncached(most)

        def cost(queries: int, bank: int) -> float:
            keys = {picture.key for picture in pictures(queries, bank)}
            for_heads = self.settings.method.starts_from_tokens * min(images, _head_start_images(bank))
            at_training_size = len(keys) + 4 * PATCH_IMAGES * len(eval_sets)  # two crops, before and after
            return len(keys - cached) * at_start + for_heads * teacher.flops(side) + at_training_size * flops(side)

        chosen, most_queries = self.settings.eval, min(VAL_IMAGES, max(len(each.queries) for each in eval_sets))
        most_in_bank = max(2, min(BANK_IMAGES, images))
        return budget.fit_examples(
            cost,
            SampleSize("images are measured", chosen.val_images, most_queries, _FEWEST_QUERIES, held_out=True),
            SampleSize(
                "training images serve kNN and the heads' start", chosen.bank_images, most_in_bank, _FEWEST_IN_BANK
            ),
            share=_EVALUATION_SHARE,
        )

    def _fit_training(self, budget: Budget, side: int) -> tuple[int, int]:
        """The steps, and the steps between two validations."""
        train, step = self.settings.train, self._step()
        usual_micro_batch = None if self.machine.device.type == "cuda" else step.cpu_micro_batch(self.batch)
        cost = StageCost(
            step.flops(self.batch, train.micro_batch_size or usual_micro_batch),
            len(self._quick_set().pictures()) * self.start.architecture.flops(side),
            self.settings.eval.every_steps,
            validation_share=0.1,
        )
        epoch = EpochOrder(self.images, train.batch_size, 0, even=True).steps_per_epoch
        wanted = math.ceil(train.epochs * epoch) if train.epochs else max(2 * epoch, min(200, 8 * epoch))
        steps = budget.fit_steps(cost, train.max_steps, wanted)
        return steps, cost.validate_every(steps)

    def _quick_set(self) -> EvalSet:
        evaluation = self.settings.eval
        return _bounded(self.eval_sets["val"], evaluation).bounded(evaluation.quick_images, evaluation.quick_images)

    def _encoder(self) -> Encoder:
        """The teacher as it is now. Before any update it is the starting model, at the size that suits that best."""
        updates = int(self.task.updates)
        if updates not in self._encoders:
            # Those of the best step are kept, so that its full evaluation repeats none of its validation's work.
            self._encoders = {step: kept for step, kept in self._encoders.items() if step in (0, self._best[1])}
            side = self.settings.crops.global_size if updates else self._start_side
            trained = Encoder(self.task.teacher.backbone, self.start.at(side), self.machine)
            has_let_go = self.start.network.cls_token.is_meta
            self._encoders[updates] = trained if updates or has_let_go else self.start.encoder(side)
        return self._encoders[updates]

    def _validate(self) -> dict[str, float]:
        metrics = self._quick_set().evaluate(self._encoder()).metrics
        if metrics[self.metric] > self._best[0]:
            self._best = (metrics[self.metric], int(self.task.updates))
        return metrics


def _bounded(eval_set: EvalSet, settings: DinoEvalSettings) -> EvalSet:
    return eval_set.bounded(settings.val_images or VAL_IMAGES, settings.bank_images or BANK_IMAGES)


def _head_start_images(bank_images: int | None) -> int:
    """A time budget that shrinks the bank shrinks these too."""
    return min(_HEAD_START_IMAGES, max(_FEWEST_IN_BANK, bank_images or _HEAD_START_IMAGES))


def origin(run: Run) -> Origin:
    """What releases a checkpoint without the run's data."""
    crops = run.config["crops"]
    side = crops["global_size"]
    kept = run.path / "stages" / "dino" / _AT_START
    at_start = Preprocessing.from_json(read_json(kept)) if kept.is_file() else None
    return Origin(Preprocessing(side, side, mean=tuple(crops["mean"]), std=tuple(crops["std"])), at_start=at_start)
