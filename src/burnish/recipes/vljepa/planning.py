"""How long the work will take, from a short timing of each part, and how much of it fits a time budget."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from burnish.data.order import EpochOrder
from burnish.recipes.vljepa.encoding import text_key
from burnish.recipes.vljepa.features import Features
from burnish.recipes.vljepa.settings import VLJepaSettings

_EPOCHS = 4
_FEWEST_STEPS = 300
_MOST_EPOCHS = 60
_MOST_VALIDATIONS = 8
_FEWEST_IMAGES = 20

_FORWARD_AND_BACKWARD = 3.3
_SECONDS_FOR_A_STEP_OF_ANY_SIZE = 0.02
_SECONDS_TO_START_AND_VERIFY = 20
_BYTES_RELEASED_EACH_SECOND = 40e6

# Of a time budget, once the fixed costs are paid. What encoding leaves goes to training.
_SHARE_FOR_HELD_OUT_IMAGES = 0.2
_SHARE_FOR_ENCODING = 0.7
_SHARE_FOR_ALL = 0.9


@dataclass
class Costs:
    """In seconds: one forward pass of each part, and what every run pays."""

    image: float
    text: float
    prediction: float
    fixed: float

    @classmethod
    def measure(cls, train: Features) -> "Costs":
        encoding, config = train.encoding, train.encoding.model.config
        rows = 32 if encoding.machine.device.type == "cpu" else 256
        paths, ids = train.pairs.paths[: encoding.images_at_once], train.pairs.text_ids[: rows // 4]
        tokens = torch.ones(rows, 1 + config.grid**2, config.image_width)
        image = _seconds(lambda: encoding.images(paths, lenient=True)) / len(paths)
        release = 4 * encoding.model.num_parameters() / _BYTES_RELEASED_EACH_SECOND + 12 * image
        return cls(
            image=image,
            text=_seconds(lambda: encoding.texts(ids)) / len(ids),
            prediction=_seconds(lambda: encoding.predictions(tokens)) / rows,
            fixed=_SECONDS_TO_START_AND_VERIFY + release,
        )

    def encoding(self, split: Features) -> float:
        """What the cache lacks."""
        encoding, pairs = split.encoding, split.pairs
        images = pairs.digests if split.x_trains else encoding.image_cache.missing(pairs.digests)
        texts = sum(
            len(ids if split.y_trains else encoding.text_cache(questions=questions).missing(list(map(text_key, ids))))
            for ids, questions in ((pairs.text_ids, False), (pairs.question_ids, True))
        )
        return len(images) * self.image + texts * self.text

    def validation(self, split: Features) -> float:
        pairs = split.pairs
        texts = split.y_trains * (len(pairs.texts) + len(pairs.questions))
        return len(pairs.paths) * (split.x_trains * self.image + self.prediction) + texts * self.text

    def step(self, train: Features, batch_size: int) -> float:
        predictor = self.prediction * (2 if train.pairs.questions else 1)
        sample = predictor + train.x_trains * self.image + train.y_trains * self.text
        return _SECONDS_FOR_A_STEP_OF_ANY_SIZE + _FORWARD_AND_BACKWARD * sample * min(batch_size, len(train.pairs.rows))


def _seconds(work: Callable[[], object]) -> float:
    """The better of two tries, since the first also pays for setting up. One long try is enough."""
    times: list[float] = []
    while len(times) < 2 and sum(times) < 1:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def fit_images(settings: VLJepaSettings, splits: dict[str, Features], costs: Costs, room: float) -> bool:
    """Fill in the numbers of images: all, unless encoding them would take too much of `room`. True if that is fewer."""
    held_out = [split for name, split in splits.items() if name != "train"]
    for_measuring, for_training = sum(map(costs.encoding, held_out)), costs.encoding(splits["train"])
    measured = trained = 1.0
    if for_measuring + for_training > _SHARE_FOR_ENCODING * room:
        granted = min(for_measuring, _SHARE_FOR_HELD_OUT_IMAGES * room)
        measured = granted / for_measuring if for_measuring else 1.0
        trained = min(1.0, (_SHARE_FOR_ENCODING * room - granted) / for_training) if for_training else 1.0

    def images(split: Features, share: float) -> int:
        return max(_FEWEST_IMAGES, int(share * len({record.image for record in split.records})))

    settings.eval.max_images = settings.eval.max_images or max(images(split, measured) for split in held_out)
    settings.train.max_images = settings.train.max_images or images(splits["train"], trained)
    return min(measured, trained) < 1


def fit_steps(
    settings: VLJepaSettings, splits: dict[str, Features], costs: Costs, room: float
) -> tuple[float, list[str]]:
    """Fill in the lengths that are still open. Returns the estimated seconds, and what was shortened."""
    train, decoder, rows = settings.train, settings.decoder, len(splits["train"].pairs.rows)
    per_epoch = EpochOrder(rows, train.batch_size, 0, even=True).steps_per_epoch
    wanted = _steps(per_epoch, train.epochs, _EPOCHS)
    decoder_wanted = decoder.enabled * _steps(-(-rows // decoder.batch_size), None, decoder.epochs)
    encoding, validation = sum(map(costs.encoding, splits.values())), costs.validation(splits["val"])
    step = costs.step(splits["train"], train.batch_size)
    decoder_step = _SECONDS_FOR_A_STEP_OF_ANY_SIZE + 2 * _FORWARD_AND_BACKWARD * costs.prediction * decoder.batch_size

    notes = []
    if train.max_steps is None:
        spare = _SHARE_FOR_ALL * room - encoding - 3 * validation
        needed = wanted * step + min(_MOST_VALIDATIONS, wanted / per_epoch) * validation + decoder_wanted * decoder_step
        train.max_steps = max(1, int(wanted * min(1.0, spare / needed)))
        if train.max_steps < wanted:
            notes.append(f"To fit the time budget, training takes {train.max_steps:,} steps of {wanted:,}.")
    if decoder.enabled and decoder.steps is None:
        decoder.steps = math.ceil(decoder_wanted * train.max_steps / wanted)
    if settings.eval.every_steps is None:
        settings.eval.every_steps = per_epoch * math.ceil(train.max_steps / per_epoch / _MOST_VALIDATIONS)
    validations = 3 + train.max_steps // settings.eval.every_steps
    training = train.max_steps * step + decoder.enabled * (decoder.steps or 0) * decoder_step
    return costs.fixed + encoding + training + validations * validation, notes


def _steps(per_epoch: int, epochs: float | None, usual_epochs: float) -> int:
    """Small data gets more passes, since a few steps learn nothing whatever they see."""
    return math.ceil(per_epoch * (epochs or max(usual_epochs, min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS / per_epoch)))))
