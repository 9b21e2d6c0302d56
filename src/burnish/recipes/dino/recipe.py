"""The dino recipe's side of the pipeline."""

from collections.abc import Iterator
from statistics import median
from typing import Any, Literal

from torch import nn

from burnish.config.vit import ViTSettings
from burnish.engine.stage import Stage
from burnish.errors import InputError
from burnish.hardware import Machine
from burnish.inference.encoder import Encoder, Picture
from burnish.metrics.evaluation import Evaluation
from burnish.planning.footprint import Footprint
from burnish.readers import CheckedData, Record
from burnish.recipes.base import Plan, Recipe
from burnish.recipes.dino import choices
from burnish.recipes.dino.budget import Budget, full_eval_set, head_start_images, quick_eval_set, start_side_of
from burnish.recipes.dino.data import CropBatches
from burnish.recipes.dino.evaluation import EvalSet, has_classes, in_full, shuffled
from burnish.recipes.dino.footprint import footprint
from burnish.recipes.dino.schedules import Schedules, peak_lr
from burnish.recipes.dino.settings import DinoSettings
from burnish.recipes.dino.start import StartingModel, build_task, check_teachers, head_settings
from burnish.recipes.dino.task import DinoTask
from burnish.release.package import Package

_PROBE_IMAGES = 32
_SMALL_BATCH = 16


class DinoRecipe(Recipe[DinoSettings]):
    task: DinoTask
    streams = True

    def __init__(self, settings: DinoSettings, data: CheckedData, machine: Machine) -> None:
        super().__init__(settings, data, machine)
        self.start = StartingModel.to_start(settings, machine)
        self.distilled, self.gram = (
            StartingModel.read(name, ViTSettings(), machine) if name else None
            for name in (settings.teacher.distil_from, settings.gram.teacher)
        )
        check_teachers(settings, self.start, self.distilled, self.gram)

        def picture_of(path: str) -> Picture:
            return Picture(path, data.digests[path])

        splits = {name: records for name, records in (("val", data.val), ("test", data.test)) if records}
        labelled = all(any(record.label is not None for record in records) for records in splits.values())
        has_bank = labelled and has_classes(data.train)
        by_label = has_bank or all(map(has_classes, splits.values()))
        self.metric = "knn_top1" if by_label else "twin_top1"
        self.samples = shuffled(data.train, picture_of, labelled=False)
        self.images = len(data.stream or self.samples)
        bank = shuffled(data.train, picture_of, labelled=True) if has_bank else []
        self.eval_sets = {
            name: EvalSet(shuffled(records, picture_of, labelled=by_label), bank, by_label)
            for name, records in splits.items()
        }
        self._encoders: dict[int, Encoder] = {}
        self._best = (-1.0, 0)

    def plan(self, seconds_left: float | None) -> Plan:
        settings, start, samples, val = self.settings, self.start, self.samples, self.eval_sets["val"]
        choices.record_model(settings, start, len(samples))
        usual_side = median(min(self.data.sizes[sample.picture.path]) for sample in samples)
        side = choices.choose_crop_sizes(settings, start.architecture.patch_size, int(usual_side))
        budget = Budget(settings, start, side, seconds_left)
        notes = choices.choose_start_size(settings, start, val.bank or samples, bool(val.bank), budget.for_probes())
        notes += choices.choose_turning(settings, start, samples)
        teacher, gram_teacher = ((source or start).architecture for source in (self.distilled, self.gram))
        budget.bound_evaluation(list(self.eval_sets.values()), len(samples), teacher)
        budget.choose_steps(val, self.images, teacher, gram_teacher)

        if settings.train.batch_size < _SMALL_BATCH and not all(
            head.queue for head in head_settings(settings).values()
        ):
            notes.append("So small a batch cannot balance the targets alone: set dino.queue and ibot.queue.")
        if val.by_label:
            notes.append("Labels serve to measure and to pick a checkpoint. The losses never see them.")
        parameters = {"backbone": _parameters(self.start.network)}
        if self.distilled:
            parameters["teacher (frozen)"] = _parameters(self.distilled.network)
        return Plan(parameters, self._steps, budget.seconds(), notes + budget.notes)

    def footprint(self) -> Footprint:
        sources = (self.start, self.distilled, self.gram)
        return footprint(self.settings, self.images, self.machine.world_size, *sources)

    def prepare(self) -> None:
        pictures = [sample.picture for sample in self.samples[: head_start_images(self.settings.eval.bank_images)]]
        self.start.machine = self.machine  # by now it says whether to shard
        self.task = build_task(Schedules(self.settings, self._steps), self.start, self.distilled, self.gram, pictures)

    def stages(self) -> Iterator[Stage]:
        settings, patch_size = self.settings, self.start.architecture.patch_size
        batches = CropBatches(
            self.data.stream or [sample.picture.path for sample in self.samples], settings, patch_size
        )
        held_out = [sample.picture.path for sample in self.eval_sets["val"].queries[:_PROBE_IMAGES]]
        held_out += [sample.picture.path for sample in self.samples[: _PROBE_IMAGES - len(held_out)]]
        whole = settings.model_copy(update={"train": settings.train.model_copy(update={"batch_size": len(held_out)})})
        probe_batch = CropBatches(held_out, whole, patch_size).load(0, 0, len(held_out))
        train = settings.train.model_copy(update={"lr": peak_lr(settings.train, batches.size(0))})
        if self.machine.shards > 1:  # from here on the teacher, which starts as its copy, stands for the starting model
            self.start.let_go()
            self._encoders.clear()
        yield Stage(
            "dino", self.task, batches, self._steps, train, self._validate, self.metric, probe_batch=probe_batch
        )

    def evaluate(self, split: Literal["val", "test"]) -> Evaluation:
        assert self.settings.crops.global_size
        return in_full(
            full_eval_set(self.eval_sets[split], self.settings), self._encoder(), self.settings.crops.global_size
        )

    def package(self) -> Package:
        from burnish.release.vit.formats import vit_package
        from burnish.release.vit.source import trained_source

        encoder, settings = self._encoder(), self.settings
        sources = [settings.model, settings.teacher.distil_from, settings.gram.teacher]
        source = trained_source(encoder.network, None, encoder.preprocessing, list(filter(None, sources)))
        about = "It is the teacher, the moving average of the student, from a run of the DINOv3 method without labels."
        return vit_package(source, "transformers", about, ["dino"])

    def next_commands(self, run: str) -> list[list[str]]:
        data = self.settings.data.val or self.settings.data.path
        example = self.eval_sets["val"].queries[0].picture.path
        return [["search", run, data, example], ["embed", run, data, "--out", "embeddings.npz"]]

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
        patch = model.encoder.network.architecture.patch_size
        return in_full(
            full_eval_set(eval_set, settings), model.encoder, min(model.encoder.preprocessing.size) // patch * patch
        )

    @property
    def _steps(self) -> int:
        assert self.settings.train.max_steps
        return self.settings.train.max_steps

    def _encoder(self) -> Encoder:
        """The teacher as it is now. Before any update it is the starting model, at the size that suits that best."""
        updates = int(self.task.updates)
        if updates not in self._encoders:
            # Those of the best step are kept, so that its full evaluation repeats none of its validation's work.
            self._encoders = {step: kept for step, kept in self._encoders.items() if step in (0, self._best[1])}
            side = self.settings.crops.global_size if updates else start_side_of(self.settings)
            trained = Encoder(self.task.teacher.backbone, self.start.at(side), self.machine)
            has_let_go = self.start.network.cls_token.is_meta
            self._encoders[updates] = trained if updates or has_let_go else self.start.encoder(side)
        return self._encoders[updates]

    def _validate(self) -> dict[str, float]:
        metrics = quick_eval_set(self.eval_sets["val"], self.settings).evaluate(self._encoder()).metrics
        if metrics[self.metric] > self._best[0]:
            self._best = (metrics[self.metric], int(self.task.updates))
        return metrics


def _parameters(module: nn.Module) -> int:
    return sum(tensor.numel() for tensor in module.parameters())
