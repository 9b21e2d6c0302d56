"""The automatic choices. Each is written into the settings, and one that is already there is kept."""

import math
import time
from dataclasses import asdict, dataclass, field
from statistics import median

from burnish.config.dino import DinoSettings
from burnish.console import format_seconds
from burnish.data.order import EpochOrder
from burnish.errors import InputError
from burnish.models.vit.architecture import Architecture
from burnish.recipes.dino import costs
from burnish.recipes.dino.evaluation import BANK_IMAGES, PATCH_IMAGES, QUICK_IMAGES, VAL_IMAGES, Exam, Sample
from burnish.recipes.dino.probes import common_shift, suitability
from burnish.recipes.dino.start import HEAD_START_IMAGES, Source, head_settings, needs_tokens

_FEWEST_PATCHES_A_SIDE, _LARGEST_SIDE = 8, 224
_SIZE_PROBE_IMAGES, _FEWEST_PROBE_IMAGES, _UPRIGHT_PROBE_IMAGES = 200, 40, 64
_UPRIGHT_SHIFT = 0.02  # for dinov2-small, satellite and tissue tiles are well below it, radiographs and photos above
_CLEAR_LEAD = 0.005
_PROBE_SHARE, _EVALUATION_SHARE = 0.08, 0.4  # of a time budget
_FEWEST_QUERIES, _FEWEST_IN_BANK = 100, 200
_RELEASE_SECONDS, _RELEASE_FLOPS = 10, 1e12  # starting a second process is slower where the machine is


@dataclass
class Planner:
    settings: DinoSettings
    sizes: dict[str, tuple[int, int]]
    start: Source
    teacher: Architecture
    gram_teacher: Architecture
    samples: list[Sample]
    """The training images."""
    exams: list[Exam]
    """The validation data's, and then the test data's, without bounds."""
    notes: list[str] = field(default_factory=list)

    def choose(self, seconds_left: float | None) -> float:
        """Make every choice. Returns the seconds that the rest of the run should take."""
        began, settings, machine = time.monotonic(), self.settings, self.start.machine
        self._choose_model_and_crops()
        assert settings.crops.global_size
        side, architecture = settings.crops.global_size, self.start.architecture
        rate = (
            costs.expected_rate(machine) if seconds_left is None else costs.measured_rate(architecture, side, machine)
        )

        def flops_left() -> float:
            if seconds_left is None:
                return math.inf
            return max(0, (seconds_left - (time.monotonic() - began) - _RELEASE_SECONDS) * rate - _RELEASE_FLOPS)

        self._choose_start_size(_PROBE_SHARE * flops_left())
        self._choose_turning()
        batch = min(settings.train.batch_size, len(self.samples))
        if (
            settings.train.micro_batch_size is None
            and (most := costs.images_that_fit(settings, architecture, machine)) < batch
        ):
            settings.train.micro_batch_size = most
        step = costs.step_flops(settings, batch, architecture, self.teacher, self.gram_teacher)
        fixed = self._bound_evaluation(_EVALUATION_SHARE * flops_left())
        training = self._choose_steps(step, flops_left() - fixed)

        seconds = (fixed + training + _RELEASE_FLOPS) / rate + _RELEASE_SECONDS
        if seconds_left is not None and seconds > 1.1 * seconds_left:
            self.notes.append(f"The time budget will be exceeded: this run needs about {format_seconds(seconds)}.")
        return seconds

    def _choose_model_and_crops(self) -> None:
        settings, crops, architecture = self.settings, self.settings.crops, self.start.architecture
        for name, value in asdict(architecture).items():  # so that a checkpoint can be loaded without the base model
            if getattr(settings.vit, name) is None:
                setattr(settings.vit, name, value)
        crops.mean, crops.std = tuple(self.start.preprocessing.mean), tuple(self.start.preprocessing.std)  # type: ignore[assignment]

        patch = architecture.patch_size
        if crops.global_size is None and crops.mixed:
            crops.global_size = max(crops.mixed, key=lambda entry: entry[3])[0]
        elif crops.global_size is None:
            usual = int(median(min(self.sizes[sample.picture.path]) for sample in self.samples))
            crops.global_size = patch * max(1, min(max(usual, _FEWEST_PATCHES_A_SIDE * patch), _LARGEST_SIDE) // patch)
        crops.local_size = crops.local_size or patch * max(1, crops.global_size // (2 * patch))
        sides = [
            crops.global_size,
            crops.local_size,
            settings.gram.size,
            *(side for entry in crops.mixed for side in entry[:3]),
        ]
        if uneven := next((side for side in sides if side and side % patch), None):
            raise InputError(
                f"A crop of {uneven} px is no whole number of this model's {patch} px patches. "
                f"Set crops.global_size, crops.local_size and gram.size to multiples of {patch}, such as "
                f"{patch * max(1, round(uneven / patch))}."
            )
        for head in (settings.dino, settings.ibot):
            head.prototypes = head.prototypes or min(256, max(2, len(self.samples) // 2))

    def _choose_start_size(self, flops: float) -> None:
        """So that no gain comes from measuring the starting model at a size that does not suit it."""
        evaluation, side, architecture = self.settings.eval, self.settings.crops.global_size, self.start.architecture
        assert side
        if evaluation.start_size is not None:
            return
        if self.start.name is None:
            evaluation.start_size = side
            return
        own, patch = max(self.start.preprocessing.size), architecture.patch_size
        sides = [side] if self.start.at(side) != self.start.at(None) else []
        if max(own, side) > 1.7 * min(own, side):
            sides.append(patch * round(math.sqrt(own * side) / patch))
        each = sum(map(architecture.flops, [own, *sides]))
        samples = self.exams[0].bank or self.samples
        images = int(min(_SIZE_PROBE_IMAGES, flops / each, len(samples)))
        evaluation.start_size = "own"
        if sides and images >= _FEWEST_PROBE_IMAGES:
            scores = [
                suitability(self.start.encoder(size), samples, images, self.exams[0].by_label)
                for size in (None, *sides)
            ]
            if max(scores) > scores[0] + _CLEAR_LEAD:
                evaluation.start_size = sides[scores.index(max(scores)) - 1]
            tried = ", ".join(f"{size} px {100 * score:.0f}" for size, score in zip((f"its own {own}", *sides), scores))
            self.notes.append(f"The starting model is measured at its best size. On {images} training images: {tried}.")
        elif sides:
            self.notes.append(
                f"The starting model is measured at its own {own} px: too little data or time to try others."
            )

    def _choose_turning(self) -> None:
        crops = self.settings.crops
        if crops.upright is None:
            crops.upright = True
            if self.start.name is not None and len(self.samples) >= _UPRIGHT_PROBE_IMAGES:
                side = _FEWEST_PATCHES_A_SIDE * self.start.architecture.patch_size
                shift = common_shift(self.start.encoder(side), self.samples[:_UPRIGHT_PROBE_IMAGES])
                crops.upright = shift > _UPRIGHT_SHIFT
        turning = "stay upright" if crops.upright else "are turned every way, as the images have no top or bottom"
        self.notes.append(f"Crops of {crops.global_size} and {crops.local_size} px {turning} (crops.upright).")

    def _bound_evaluation(self, allowed: float) -> float:
        """Returns the FLOPs of all but training and its validations."""
        settings, evaluation, flops = self.settings, self.settings.eval, self.start.architecture.flops
        side, start_side = settings.crops.global_size, start_side_of(settings)
        assert side
        pictures = [picture for exam in self.exams for picture in exam.bounded(VAL_IMAGES, BANK_IMAGES).pictures()]
        cached = (
            {picture.key for picture in pictures} - self.start.encoder(start_side).uncached(pictures)
            if self.start.name
            else set()
        )

        def cost(queries: int, bank: int) -> float:
            keys = {picture.key for exam in self.exams for picture in exam.bounded(queries, bank).pictures()}
            before = len(keys - cached) * flops(start_side or max(self.start.preprocessing.size))
            heads = needs_tokens(settings) * len(head_start_samples(self.samples, bank))
            return (
                before
                + heads * self.teacher.flops(side)
                + (len(keys) + 4 * PATCH_IMAGES * len(self.exams)) * flops(side)
            )

        most_queries = min(VAL_IMAGES, max(len(exam.queries) for exam in self.exams))
        most_in_bank, share = min(BANK_IMAGES, len(self.samples)), 1.0
        while True:  # the verdict rests on the queries, so the bank gives way faster
            queries = evaluation.val_images or min(most_queries, max(_FEWEST_QUERIES, int(most_queries * share**0.5)))
            bank = evaluation.bank_images or max(2, min(most_in_bank, max(_FEWEST_IN_BANK, int(most_in_bank * share))))
            if cost(queries, bank) <= allowed or share < 1e-4:
                break
            share *= 0.8
        if share < 1 and (queries, bank) < (most_queries, most_in_bank):
            bank_words = f", classified by {bank:,} training images" if self.exams[0].by_label else ""
            self.notes.append(f"To fit the time budget, evaluation uses {queries:,} images{bank_words}.")
        evaluation.val_images, evaluation.bank_images = queries, bank
        evaluation.quick_images = evaluation.quick_images or QUICK_IMAGES
        return cost(queries, bank)

    def _choose_steps(self, step: float, allowed: float) -> float:
        """Returns the FLOPs of training and its validations."""
        settings, train, evaluation = self.settings, self.settings.train, self.settings.eval
        assert settings.crops.global_size
        validation = len(quick_exam(self.exams[0], settings).pictures()) * self.start.architecture.flops(
            settings.crops.global_size
        )

        def every(steps: int) -> int:
            """Up to eight validations, where they cost under a tenth of training. The last serves the final figures."""
            return evaluation.every_steps or -(-steps // min(8, 1 + int(0.1 * steps * step / validation)))

        def cost(steps: int) -> float:
            return steps * step + ((steps - 1) // every(steps)) * validation

        if train.max_steps is None:
            epoch = EpochOrder(len(self.samples), train.batch_size, 0, even=True).steps_per_epoch
            wanted = steps = math.ceil(train.epochs * epoch) if train.epochs else max(2 * epoch, min(200, 8 * epoch))
            while steps > 1 and cost(steps) > allowed:
                steps = int(steps * 0.97)
            if steps < wanted:
                self.notes.append(f"To fit the time budget, training takes {steps:,} steps in place of {wanted:,}.")
            train.max_steps = steps
        evaluation.every_steps = every(train.max_steps)
        if settings.teacher.momentum is None:
            momentum = round(min(0.996, max(0.8, 1 - 6 / train.max_steps)), 4)
            settings.teacher.momentum = (momentum, momentum)
        if train.batch_size < 16 and not all(head.queue for head in head_settings(settings).values()):
            self.notes.append(
                f"A batch of {train.batch_size} is too small to balance targets over: set dino.queue and ibot.queue."
            )
        return cost(train.max_steps)


def start_side_of(settings: DinoSettings) -> int | None:
    """`None` stands for the starting model's own preprocessing."""
    return settings.eval.start_size if isinstance(settings.eval.start_size, int) else None


def quick_exam(exam: Exam, settings: DinoSettings) -> Exam:
    evaluation = settings.eval
    return exam.bounded(evaluation.val_images, evaluation.bank_images).bounded(
        evaluation.quick_images, evaluation.quick_images
    )


def head_start_samples(samples: list[Sample], bank_images: int | None) -> list[Sample]:
    """A time budget that shrinks the bank shrinks these too."""
    return samples[: min(HEAD_START_IMAGES, max(_FEWEST_IN_BANK, bank_images or HEAD_START_IMAGES))]
