"""How much to evaluate and how long to train, within a time budget if there is one. What is already set is kept."""

import math
import time

from burnish.console import format_seconds
from burnish.data.order import EpochOrder
from burnish.models.vit.architecture import Architecture
from burnish.recipes.dino import costs
from burnish.recipes.dino.evaluation import BANK_IMAGES, PATCH_IMAGES, QUICK_IMAGES, VAL_IMAGES, EvalSet
from burnish.recipes.dino.settings import DinoSettings
from burnish.recipes.dino.start import StartingModel, needs_tokens

_PROBE_SHARE, _EVALUATION_SHARE, _VALIDATION_SHARE = 0.08, 0.4, 0.1
_FEWEST_QUERIES, _FEWEST_IN_BANK = 100, 200
_MOST_VALIDATIONS = 8
_HEAD_START_IMAGES = 1024
_RELEASE_SECONDS, _RELEASE_FLOPS = 10, 1e12  # starting a second process is slower where the machine is


class Budget:
    """Work is counted in FLOPs, and turned into time by this machine's rate."""

    def __init__(self, settings: DinoSettings, start: StartingModel, side: int, seconds: float | None) -> None:
        self.settings, self.start, self.side, self.notes = settings, start, side, list[str]()
        self._deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        self._allowed_seconds, self._planned = seconds, _RELEASE_FLOPS
        if seconds is None:
            self._rate = costs.expected_rate(start.machine)
        else:
            self._rate = costs.measured_rate(start.architecture, side, start.machine)

    def for_probes(self) -> float:
        return _PROBE_SHARE * self._left()

    def bound_evaluation(self, eval_sets: list[EvalSet], images: int, teacher: Architecture) -> None:
        """`eval_sets` are the splits', without bounds. `images` counts the training images."""
        settings, evaluation, flops = self.settings, self.settings.eval, self.start.architecture.flops
        start_side, allowed = start_side_of(settings), _EVALUATION_SHARE * self._left()
        at_start = flops(start_side or max(self.start.preprocessing.size))
        pictures = [
            picture for eval_set in eval_sets for picture in eval_set.bounded(VAL_IMAGES, BANK_IMAGES).pictures()
        ]
        cached: set[str] = set()
        if self.start.name:
            cached = {picture.key for picture in pictures} - self.start.encoder(start_side).uncached(pictures)

        def cost(queries: int, bank: int) -> float:
            keys = {picture.key for eval_set in eval_sets for picture in eval_set.bounded(queries, bank).pictures()}
            heads = needs_tokens(settings) * min(images, head_start_images(bank)) * teacher.flops(self.side)
            at_training_size = len(keys) + 4 * PATCH_IMAGES * len(eval_sets)  # two crops, before and after
            return len(keys - cached) * at_start + heads + at_training_size * flops(self.side)

        most_queries, most_in_bank = (
            min(VAL_IMAGES, max(len(eval_set.queries) for eval_set in eval_sets)),
            min(BANK_IMAGES, images),
        )
        share = 1.0
        while True:  # the verdict rests on the queries, so the bank gives way faster
            queries = evaluation.val_images or min(most_queries, max(_FEWEST_QUERIES, int(most_queries * share**0.5)))
            bank = evaluation.bank_images or max(2, min(most_in_bank, max(_FEWEST_IN_BANK, int(most_in_bank * share))))
            if cost(queries, bank) <= allowed or share < 1e-4:
                break
            share *= 0.8
        bank_shrank = eval_sets[0].bank and evaluation.bank_images is None and bank < most_in_bank
        if bank_shrank or (evaluation.val_images is None and queries < most_queries):
            classified = f", classified by {bank:,} training images" if eval_sets[0].bank else ""
            self.notes.append(f"To fit the time budget, evaluation uses {queries:,} images{classified}.")
        evaluation.val_images, evaluation.bank_images = queries, bank
        evaluation.quick_images = evaluation.quick_images or QUICK_IMAGES
        self._planned += cost(queries, bank)

    def choose_steps(self, eval_set: EvalSet, images: int, teacher: Architecture, gram_teacher: Architecture) -> None:
        settings, train, student = self.settings, self.settings.train, self.start.architecture
        batch, most = min(train.batch_size, images), costs.images_that_fit(settings, student, self.start.machine)
        if train.micro_batch_size is None and most < batch:
            train.micro_batch_size = most
        step = costs.step_flops(settings, batch, student, teacher, gram_teacher)
        validation = len(quick_eval_set(eval_set, settings).pictures()) * student.flops(self.side)

        def every(steps: int) -> int:
            validations = min(_MOST_VALIDATIONS, 1 + int(_VALIDATION_SHARE * steps * step / validation))
            return settings.eval.every_steps or -(-steps // validations)

        def cost(steps: int) -> float:
            """The last validation is free: the final figures reuse its work."""
            return steps * step + (steps - 1) // every(steps) * validation

        if train.max_steps is None:
            epoch, allowed = EpochOrder(images, train.batch_size, 0, even=True).steps_per_epoch, self._left()
            wanted = steps = math.ceil(train.epochs * epoch) if train.epochs else max(2 * epoch, min(200, 8 * epoch))
            while steps > 1 and cost(steps) > allowed:
                steps = int(steps * 0.97)
            if steps < wanted:
                self.notes.append(f"To fit the time budget, training takes {steps:,} of its {wanted:,} steps.")
            train.max_steps = steps
        settings.eval.every_steps = every(train.max_steps)
        if settings.teacher.momentum is None:
            momentum = round(min(0.996, max(0.8, 1 - 6 / train.max_steps)), 4)
            settings.teacher.momentum = (momentum, momentum)
        self._planned += cost(train.max_steps)
        if self._allowed_seconds is not None and self.seconds() > 1.1 * self._allowed_seconds:
            self.notes.append(
                f"The time budget will be exceeded: this run needs about {format_seconds(self.seconds())}."
            )

    def seconds(self) -> float:
        """What the work that is planned should take."""
        return self._planned / self._rate + _RELEASE_SECONDS

    def _left(self) -> float:
        return max(0.0, (self._deadline - time.monotonic() - self.seconds()) * self._rate)


def start_side_of(settings: DinoSettings) -> int | None:
    """`None` stands for the starting model's own preprocessing."""
    return settings.eval.start_size if isinstance(settings.eval.start_size, int) else None


def full_eval_set(eval_set: EvalSet, settings: DinoSettings) -> EvalSet:
    return eval_set.bounded(settings.eval.val_images or VAL_IMAGES, settings.eval.bank_images or BANK_IMAGES)


def quick_eval_set(eval_set: EvalSet, settings: DinoSettings) -> EvalSet:
    return full_eval_set(eval_set, settings).bounded(settings.eval.quick_images, settings.eval.quick_images)


def head_start_images(bank_images: int | None) -> int:
    """A time budget that shrinks the bank shrinks these too."""
    return min(_HEAD_START_IMAGES, max(_FEWEST_IN_BANK, bank_images or _HEAD_START_IMAGES))
